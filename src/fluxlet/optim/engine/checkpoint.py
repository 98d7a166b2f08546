"""What a checkpoint says about an optimiser, beside the arrays of its `state`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fluxlet.optim.engine.state import Slot
from fluxlet.optim.optimizer import Optimizer
from fluxlet.optim.rules.base import Rule


def describe(optimizer: Optimizer) -> list[dict[str, Any]]:
    """For each rule in running order, as JSON: its name, what its tables mean, its schedules."""
    return [
        {
            "rule": type(stage.rule).__name__,
            "columns": list(stage.hyperparameters.columns),
            "options": _options(stage.rule),
            "rows": [optimizer._owned[i][0] for i in stage.members],
            "schedules": stage.hyperparameters.record(),
        }
        for stage in optimizer._stages
    ]


def _options(rule: Rule) -> dict[str, bool | str]:
    """The settings that choose a formula, which a load cannot change."""
    return {name: value for name, value in vars(rule).items() if isinstance(value, bool | str)}


def unused_slots(optimizer: Optimizer, saved: Mapping[str, Any]) -> dict[str, Slot]:
    """By name, the arrays that are empty in `saved` because their Param had never trained."""
    unused: dict[str, Slot] = {}
    for name, slot in optimizer._slots().items():
        names = [f"{name}/{k}" for k in range(len(slot.shapes))]
        if all(name in saved and saved[name].shape == (0,) for name in names):
            unused |= dict.fromkeys(names, slot)
    return unused


def full_shapes(optimizer: Optimizer) -> dict[str, tuple[int, ...]]:
    """The shape of each array of `optimizer.state`, once it is in use."""
    return {name: buffer.shape for name, buffer in optimizer.state.items()} | {
        f"{name}/{k}": shape
        for name, slot in optimizer._slots().items()
        for k, shape in enumerate(slot.shapes)
    }


def prepare(optimizer: Optimizer, saved: Sequence[Mapping[str, Any]]) -> list[Callable[[], None]]:
    """Check that `saved` describes these rules; return the functions that restore its schedules."""
    ours = describe(optimizer)
    names, saved_names = (", ".join(entry["rule"] for entry in rules) for rules in (ours, saved))
    if names != saved_names:
        raise ValueError(f"its rules are {saved_names}, but this optimiser's are {names}")
    for own, entry in zip(ours, saved, strict=True):
        for key, noun in (("columns", "hyperparameters"), ("rows", "Params")):
            if own[key] != entry[key]:
                odd = ", ".join(sorted(set(own[key]) ^ set(entry[key]))) or "their order"
                raise ValueError(f"the {noun} of its {own['rule']} differ from ours in {odd}")
        if (options := entry.get("options", own["options"])) != own["options"]:
            raise ValueError(f"its {own['rule']} has {options}, but ours has {own['options']}")
    stages = zip(optimizer._stages, saved, strict=True)
    return [stage.hyperparameters.prepare_record(entry["schedules"]) for stage, entry in stages]
