"""What every family of text models does with a batch of any size."""

import numpy as np
import pytest

import fluxlet as fl
from tests.models.comparison import padded_batch
from tests.models.folders import save_bert, save_llama, save_t5
from tests.oracle import assert_close

pytestmark = pytest.mark.usefixtures("quick_compilation")
FAMILIES = pytest.mark.parametrize(
    ("save", "class_name"),
    [
        (save_llama, "LlamaForSequenceClassification"),
        (save_bert, "RobertaForSequenceClassification"),
        (save_t5, "T5ForConditionalGeneration"),
    ],
)


def arguments(class_name, ids, mask):
    return (ids.astype(np.int32),) * (1 + class_name.startswith("T5")) + (mask != 0,)


@FAMILIES
def test_a_model_that_takes_a_mask_exports_for_any_batch_size(tmp_path, save, class_name):
    save(tmp_path, class_name, pad_token_id=0)
    model, batch = fl.models.load(tmp_path), arguments(class_name, *padded_batch())
    exported = fl.export(model, *(array[:2] for array in batch))
    assert_close(exported.call(*batch), fl.jit(model)(*batch), 1e-4)


@FAMILIES
def test_texts_with_no_tokens_are_refused(tmp_path, save, class_name):
    save(tmp_path, class_name)
    with pytest.raises(ValueError, match="one token or more"):
        fl.models.load(tmp_path)(*arguments(class_name, np.zeros((2, 0)), np.zeros((2, 0))))
