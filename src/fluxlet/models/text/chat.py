"""Writing a chat as one text, by the model's own template in Jinja's sandbox."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from fluxlet.models.hub import Files

_SPECIAL = [f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
# transformers' tag around the assistant's words, which adds nothing to the text.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def is_chat(example: object) -> bool:
    is_list = isinstance(example, list | tuple) and len(example) > 0
    return is_list and all(isinstance(message, Mapping) for message in example)  # type: ignore[attr-defined]


def rendered(messages: Sequence[Mapping[str, Any]], files: Files) -> str:
    for index, message in enumerate(messages):
        has_words = isinstance(message.get("content"), str) or message.get("tool_calls")
        if not (isinstance(message.get("role"), str) and has_words):
            raise ValueError(f"A message needs a role and a content; number {index} is {message}.")
    return files.derived(_template).render(
        messages=messages,
        add_generation_prompt=messages[-1]["role"] != "assistant",
        tools=None,
        documents=None,
        **files.derived(special_tokens),
    )


def special_tokens(files: Files) -> dict[str, str]:
    """The text of `pad_token` and the like."""
    named = files.settings("special_tokens_map.json") | files.settings("tokenizer_config.json")
    tokens = {name: named[name] for name in _SPECIAL if named.get(name)}
    return {name: t["content"] if isinstance(t, dict) else t for name, t in tokens.items()}


def _template(files: Files) -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _as_json  # Jinja's own escapes HTML.
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": _now}
    source = _GENERATION_TAG.sub(
        lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", _source(files)
    )
    return sandbox.from_string(source)


def _source(files: Files) -> str:
    if "chat_template.jinja" in files.contents:
        return files.text("chat_template.jinja")
    source = files.settings("tokenizer_config.json").get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    if not isinstance(source, str):
        raise ValueError(f"{files.folder} has no chat template; give preprocess strings instead.")
    return source


def _as_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"The model's template refuses this chat: {reason}")


def _now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)
