"""What a checkpoint says about an optimiser, beside the arrays of its `state`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fluxlet.optim.engine.pipeline import Pipeline
from fluxlet.optim.engine.state import Slot

Description = Sequence[Mapping[str, Any]]
Settings = dict[str, str]
Shapes = Mapping[str, tuple[int, ...]]


class PreparedLoad(NamedTuple):
    """A load that has changed nothing yet. Names are those of `Pipeline.state`."""

    shapes: Shapes
    """The shape that the file must have for each array."""
    unused: set[str]
    """The arrays not to read: they are empty in the file, because their Param had never trained."""
    finish: Callable[[], None]
    """To call once the other arrays have been read."""


def describe(pipeline: Pipeline) -> Description:
    """For each rule in running order, as JSON: its name, what its tables mean, its schedules."""
    return [
        {
            "rule": type(stage.rule).__name__,
            "columns": list(stage.hyperparameters.columns),
            "options": stage.options(),
            "rows": [pipeline.owned[i][0] for i in stage.members],
            "schedules": stage.hyperparameters.record(),
        }
        for stage in pipeline.stages
    ]


def settings(pipeline: Pipeline) -> Settings:
    """Every hyperparameter and schedule as text, under a title such as `Adam's lr`."""
    return {title: " and ".join(texts) for title, texts, _ in _titled(pipeline)}


def stated_settings(pipeline: Pipeline) -> Settings:
    """The `settings` that have one value for all Params, which `scale_lr` has not multiplied.

    If one has changed since a load, the user set it outright, whatever the file held.
    """
    titled = _titled(pipeline)
    return {title: texts[0] for title, texts, scaled in titled if len(texts) == 1 and not scaled}


def _titled(pipeline: Pipeline) -> Iterator[tuple[str, list[str], bool]]:
    """Each hyperparameter's title, its values, and whether `scale_lr` has changed it."""
    rules = [type(stage.rule).__name__ for stage in pipeline.stages]
    for number, (rule, stage) in enumerate(zip(rules, pipeline.stages, strict=True)):
        for name, texts in stage.hyperparameters.texts().items():
            title = f"{rule}'s {name}" + f" (rule {number})" * (rules.count(rule) > 1)
            yield title, texts, name == "lr" and stage.hyperparameters.was_scaled


def prepare_load(pipeline: Pipeline, saved: Description, saved_shapes: Shapes) -> PreparedLoad:
    """Check that `saved` describes these rules, and say how to take up the file's state."""
    _check_same_rules(describe(pipeline), saved)
    stages = zip(pipeline.stages, saved, strict=True)
    commits = [stage.hyperparameters.prepare_record(entry["schedules"]) for stage, entry in stages]
    unused = _unused_slots(pipeline, saved_shapes)
    commits += [slot.reset for slot in dict.fromkeys(unused.values()) if slot.in_use]

    def finish() -> None:
        for commit in commits:
            commit()
        pipeline.prepare()

    return PreparedLoad(_full_shapes(pipeline) | dict.fromkeys(unused, (0,)), set(unused), finish)


def _check_same_rules(ours: Description, saved: Description) -> None:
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


def _unused_slots(pipeline: Pipeline, saved: Shapes) -> dict[str, Slot]:
    unused: dict[str, Slot] = {}
    for name, slot in pipeline.slots().items():
        names = [f"{name}/{k}" for k in range(len(slot.shapes))]
        if all(saved.get(name) == (0,) for name in names):
            unused |= dict.fromkeys(names, slot)
    return unused


def _full_shapes(pipeline: Pipeline) -> dict[str, tuple[int, ...]]:
    """The shape of each array of the state, once it is in use."""
    return {name: buffer.shape for name, buffer in pipeline.state().items()} | {
        f"{name}/{k}": shape
        for name, slot in pipeline.slots().items()
        for k, shape in enumerate(slot.shapes)
    }
