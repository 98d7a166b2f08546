"""The programs of one compiled function, of which the least recently used are let go."""

import functools
import itertools
import weakref
from collections.abc import Hashable, Iterable
from typing import TypeAlias

from fluxlet._jax_internals import forget_traces
from fluxlet.core.compiler.program import Binding, Program
from fluxlet.core.handles.locking import LOCK
from fluxlet.core.model.module import Module
from fluxlet.core.tracing.tokens import Token

MAX_PROGRAMS = 128
"""Each takes megabytes and dozens of memory maps, of which Linux allows a process 65,530."""

_MAX_BINDINGS = 256
_DROPS_BETWEEN_SWEEPS = 16

CallKey: TypeAlias = tuple[Hashable, ...]
"""The settings and the skimmed arguments of a call."""

Tokens: TypeAlias = tuple[Token, ...]

Forms: TypeAlias = dict[Tokens, list[Program]]
"""The programs for some surroundings, by the tokens of their arguments."""

tick = itertools.count(1).__next__
"""The time, for `Program.last_used`."""


class ProgramCache:
    """Programs by the tokens of their surroundings and arguments, and bindings by quick key."""

    def __init__(self) -> None:
        self.bindings: dict[CallKey, Binding] = {}
        self._forms: dict[Tokens, Forms] = {}
        self._dropped = 0

    def forms(self, surroundings: Tokens) -> Forms:
        return self._forms.get(surroundings, {})

    def add(self, program: Program, surroundings: Tokens, forms: Forms, form: Tokens) -> None:
        """File `program` among `forms`, and those under `surroundings`."""
        with LOCK:
            program.last_used = tick()
            forms[form] = [*forms.get(form, []), program]
            self._forms[surroundings] = forms
            tables = self._forms.values()
            programs = {p for table in tables for variants in table.values() for p in variants}
            if len(programs) > MAX_PROGRAMS:
                self._drop(min(programs, key=lambda program: program.last_used))
            if len(self._forms) > MAX_PROGRAMS:  # Several surroundings can share their programs.
                del self._forms[next(iter(self._forms))]

    def bind(self, key: CallKey, binding: Binding, modules: Iterable[Module]) -> None:
        # The key knows a Module only by its id, so the binding must not outlive it.
        forget = functools.partial(_forget, weakref.ref(self), key)
        binding.guards = [weakref.ref(module, forget) for module in modules]
        with LOCK:
            self.bindings.pop(key, None)
            self.bindings[key] = binding
            if len(self.bindings) > _MAX_BINDINGS:
                del self.bindings[next(iter(self.bindings))]

    def _drop(self, program: Program) -> None:
        for key, binding in list(self.bindings.items()):
            if binding.program is program:
                self.bindings.pop(key, None)
        for forms in self._forms.values():
            for form, variants in list(forms.items()):
                forms[form] = [other for other in variants if other is not program]
                if not forms[form]:
                    del forms[form]
        self._forms = {tokens: forms for tokens, forms in self._forms.items() if forms}
        self._dropped += 1
        if self._dropped % _DROPS_BETWEEN_SWEEPS == 0:
            forget_traces()  # JAX would keep the parts of the programs, such as `jnp.tanh`'s.


def _forget(owner: "weakref.ref[ProgramCache]", key: CallKey, _: object) -> None:
    if cache := owner():
        cache.bindings.pop(key, None)
