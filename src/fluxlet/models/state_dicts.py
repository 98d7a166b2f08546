"""For a pretrained model, `fl.to_torch` and `fl.load_torch` use transformers' names."""

import numpy as np

from fluxlet.io.torch.layouts import Arrays
from fluxlet.io.torch.load import from_stored
from fluxlet.io.torch.state_dict import as_stored
from fluxlet.models import weights
from fluxlet.models.pretrained import Pretrained
from fluxlet.models.wrappers import unwrapped


@as_stored.register
def _state_dict(model: Pretrained) -> Arrays:
    """Unlike a file, a state dict has each name of a tied weight."""
    groups = weights.by_stored_name(unwrapped(model), with_ties=True)
    arrays: Arrays = {}
    for name, slots in groups.items():
        array, names = weights.joined(slots), _in_module(model, name)
        arrays.update(
            zip(names, np.split(array, len(names)) if names[1:] else [array], strict=True)
        )
    arrays |= {alias: arrays[name] for alias, name in model._aliases(arrays).items()}
    return arrays | dict.fromkeys(weights.batch_counts(groups), np.zeros((), np.int64))


@from_stored.register
def _by_path(model: Pretrained, arrays: Arrays) -> Arrays | None:
    """`arrays` may be a state dict or the contents of a file."""
    groups, arrays = weights.by_stored_name(model, with_ties=True), dict(arrays)
    for name in groups.keys() - arrays.keys():
        if all(part in arrays for part in _in_module(model, name)):
            parts = list(map(arrays.pop, _in_module(model, name)))
            arrays[name] = np.concatenate(parts) if parts[1:] else parts[0]
    slots = [(name, slot) for name, group in groups.items() for slot in group]
    slots = [(name, slot) for name, slot in slots if name in arrays or not slot.tied]
    if not all(name in arrays and arrays[name].shape == s.stored_shape for name, s in slots):
        return None
    known = {*groups, *model._aliases(groups), *weights.batch_counts(groups)}
    others = {name: array for name, array in arrays.items() if name not in known}
    return others | {slot.path: slot.part_of(arrays[name]) for name, slot in slots}


def _in_module(model: Pretrained, stored: str) -> list[str]:
    """The names that the array of a file has once transformers has loaded it."""
    names = [f".{stored}."]
    for run, renamed in model._module_spellings.items():
        if f".{run}." in names[0]:
            names = [name.replace(f".{run}.", f".{new}.") for name in names for new in renamed]
    return [name[1:-1] for name in names]
