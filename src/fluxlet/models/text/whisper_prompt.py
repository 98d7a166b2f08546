"""The tokens that tell Whisper's decoder the language and the task."""

from fluxlet.models.config import Config


def opening(config: Config) -> list[int | None]:
    """What follows the start token, by these generation settings. None is a language to detect."""
    if config.has("language") or config.has("task"):
        tokens = [_language(config), _task(config)]
    else:
        tokens = _forced(config)
    if not languages(config):
        tokens = [token for token in tokens if token is not None]
    else:
        tokens = [*(tokens[:1] or [None]), *(token for token in tokens[1:] if token is not None)]
    if not config.has("no_timestamps_token_id"):
        return tokens
    last = config.integer("no_timestamps_token_id", None)
    return tokens if tokens[-1:] == [last] else [*tokens, last]


def languages(config: Config) -> dict[str, int]:
    """Each language's token, by a code such as `"fr"`."""
    tokens = config.section("lang_to_id")
    return {name.strip("<|>"): tokens.integer(name, None) for name in tokens.settings}


def _language(config: Config) -> int | None:
    if not config.has("language"):
        return None
    known, name = languages(config), str(config.settings["language"]).lower().strip("<|>")
    if name not in known:
        config.refuse("language", f"a language's code among {sorted(known)}")
    return known[name]


def _task(config: Config) -> int:
    tasks = config.section("task_to_id").settings
    if not config.has("task") and "transcribe" in tasks:
        return tasks["transcribe"]
    return config.choice("task", "transcribe", tasks)


def _forced(config: Config) -> list[int | None]:
    pairs = config.settings.get("forced_decoder_ids") or []
    tokens = [pair[-1] for pair in pairs if isinstance(pair, list | tuple) and pair]
    in_order = [[place, token] for place, token in enumerate(tokens, 1)]
    if len(tokens) != len(pairs) or list(map(list, pairs)) != in_order:
        config.refuse("forced_decoder_ids", "forced_decoder_ids for the places 1, 2 and so on")
    return tokens
