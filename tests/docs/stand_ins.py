"""Tiny random models that take the place of those which the manual loads from Hugging Face.

Each has its original's family and head, so a page's code runs as written, quickly and offline.
"""

import json
import string

import numpy as np

from fluxlet.models import hub, weights
from fluxlet.models.config import Config
from fluxlet.models.loading import outlined
from fluxlet.models.pretrained import ARCHITECTURES

CHARACTERS = string.ascii_lowercase + string.punctuation
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *CHARACTERS, *(f"##{c}" for c in CHARACTERS)]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)
TEXT = {
    "vocab_size": len(TOKENS),
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 256,
}
CONFIGS = {
    "sentence-transformers/all-MiniLM-L6-v2": {
        "model_type": "bert",
        "architectures": ["BertModel"],
        **TEXT,
    },
    "HuggingFaceTB/SmolLM2-135M-Instruct": {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "tie_word_embeddings": True,
        **TEXT,
    },
    "microsoft/resnet-50": {
        "model_type": "resnet",
        "architectures": ["ResNetForImageClassification"],
        "embedding_size": 8,
        "hidden_sizes": [8],
        "depths": [1],
        "layer_type": "basic",
    },
}


class Unchecked(Config):
    """Settings for which there are no weights yet to check the sizes against."""

    def checked_size(self, size, key):
        return size

    def stored_depth(self, stack):
        return 1


def write(folder, name):
    """Writes the stand-in for the id `name` to a new folder."""
    settings, rng = CONFIGS[name], np.random.default_rng(0)
    model = outlined(ARCHITECTURES[settings["model_type"]], Unchecked(dict(settings), name))
    for slot in weights.slots_of(model):
        if slot.handle.ndim > 1 and not slot.tied:  # Biases and norms have their values already.
            weights.put(slot.handle, rng.normal(0, 0.1, slot.handle.shape).astype(np.float32))
    folder.mkdir(parents=True)
    with (folder / hub.WEIGHTS).open("wb") as file:
        weights.write(file, weights.by_stored_name(model))
    (folder / hub.CONFIG).write_text(json.dumps(settings))
    if "vocab_size" in settings:
        (folder / "vocab.txt").write_text("\n".join(TOKENS))
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
