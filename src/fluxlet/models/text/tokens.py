"""Turning text into a model's ids, as its own files prescribe."""

import functools
import io
import reprlib
import threading
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fluxlet._checks import checked_count
from fluxlet.models.hub import CONFIG, Files
from fluxlet.models.pretrained import Pretrained
from fluxlet.models.text import chat

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

_ENCODING = threading.Lock()  # Truncation is a setting of the tokeniser, which copies share.


class TextModel(Pretrained):
    """A model that reads text."""

    _takes_types: ClassVar[bool] = False
    _longest: int | None = None
    """The most tokens in a row, if the model has a table of positions."""

    @property
    def tokenizer(self) -> "Tokenizer":
        """The model's `tokenizers.Tokenizer`. It neither pads nor truncates."""
        if self._files is None:
            raise ValueError("Only a model from fl.models.load has a tokeniser.")
        return self._files.derived(_tokenizer)

    def preprocess(
        self, examples: Iterable[Any], *, max_length: int | None = None
    ) -> dict[str, np.ndarray]:
        """The model's arguments for a batch, padded to its longest example.

        Args:
            examples: Strings, pairs of strings, or chats. A chat is a list of messages such as
                `{"role": "user", "content": "Hello"}`; unless the assistant has the last word, the
                opening of its reply is added.
            max_length: Cuts each example to this many tokens.
        """
        tokenizer, files = self.tokenizer, self._files
        assert files
        texts, are_chats = _as_texts(examples, files)
        encodings = _encoded(tokenizer, texts, max_length, add_special_tokens=not are_chats)
        length = max(map(len, encodings))
        if length > (self._longest or length):
            raise ValueError(
                f"An example has {length} tokens, and the model reads at most {self._longest}. "
                f"To cut it, pass max_length={self._longest}."
            )
        for encoding in encodings:
            encoding.pad(length, **files.derived(_padding))
        arrays = {"ids": np.array([e.ids for e in encodings], np.int32)}
        arrays["mask"] = np.array([e.attention_mask for e in encodings], bool)
        if self._takes_types:
            arrays["types"] = np.array([e.type_ids for e in encodings], np.int32)
        return arrays


def _as_texts(examples: Iterable[Any], files: Files) -> tuple[list[Any], bool]:
    """The examples as a tokeniser takes them, and whether they were chats."""
    if isinstance(examples, str | Mapping) or not (examples := list(examples)):
        raise TypeError("preprocess expects a list of one or more examples; write [example].")
    if all(map(chat.is_chat, examples)):
        return [chat.rendered(messages, files) for messages in examples], True
    for index, example in enumerate(examples):
        is_pair = isinstance(example, tuple | list) and len(example) == 2
        if not all(isinstance(text, str) for text in (example if is_pair else [example])):
            raise TypeError(
                "preprocess expects strings, pairs of strings, or lists of messages; "
                f"example {index} is {reprlib.repr(example)}."
            )
    return [text if isinstance(text, str) else tuple(text) for text in examples], False


def _encoded(
    tokenizer: "Tokenizer", texts: list[Any], max_length: int | None, *, add_special_tokens: bool
) -> list["Encoding"]:
    with _ENCODING:
        if max_length is not None:
            tokenizer.enable_truncation(checked_count(max_length, "max_length", least=1))
        try:
            return tokenizer.encode_batch(texts, add_special_tokens=add_special_tokens)
        finally:
            tokenizer.no_truncation()


def _padding(files: Files) -> dict[str, Any]:
    token = files.derived(chat.special_tokens).get("pad_token")
    pad_id = files.settings(CONFIG).get("pad_token_id")
    pad_id = pad_id if token is None else files.derived(_tokenizer).token_to_id(token)
    side = files.settings("tokenizer_config.json").get("padding_side", "right")
    return {"pad_id": max(pad_id or 0, 0), "direction": side}


def _tokenizer(files: Files) -> "Tokenizer":
    try:
        import tokenizers
    except ImportError:
        raise ImportError(
            "Text needs the tokenizers package, which Fluxlet's `models` extra installs."
        ) from None
    if "tokenizer.json" in files.contents:
        name, build = "tokenizer.json", functools.partial(files.text, "tokenizer.json")
    elif "vocab.txt" in files.contents:
        name, build = "vocab.txt", functools.partial(_word_pieces, files)
    else:
        raise FileNotFoundError(
            f"{files.folder} has no tokenizer.json or vocab.txt. To convert another form, run "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
        )
    try:
        tokenizer = tokenizers.Tokenizer.from_str(build())
    except Exception as error:  # The library raises no narrower class.
        raise ValueError(f"Cannot read {files.folder / name}: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _word_pieces(files: Files) -> str:
    """BERT's tokeniser as JSON, for the older models that have only its vocabulary."""
    from tokenizers import BertWordPieceTokenizer

    settings, special = files.settings("tokenizer_config.json"), chat.special_tokens(files)
    words = io.StringIO(files.text("vocab.txt"), newline=None)
    tokenizer = BertWordPieceTokenizer(
        {word.rstrip("\n"): index for index, word in enumerate(words)},
        lowercase=settings.get("do_lower_case", True),
        strip_accents=settings.get("strip_accents"),
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        **{name: special[name] for name in special.keys() - {"bos_token", "eos_token"}},
    )
    added = files.settings("added_tokens.json")
    tokenizer.add_tokens(sorted(added, key=added.__getitem__))
    return tokenizer.to_str()
