"""What a function may not do while it is compiled, and what its author must be told."""

import warnings
from collections.abc import Iterable

from jax.errors import UnexpectedTracerError

from fluxlet._jax_internals import EAGER, current_trace, records_equations, trace_of
from fluxlet.core.tracing.dependencies import Watch
from fluxlet.core.tracing.leaks import leak_error
from fluxlet.core.tracing.staging import Pure


def refuse_new_leaks(before: Watch, after: Watch) -> None:
    """Raise if tracing left a traced array, or a handle made from one, in a Module."""
    for position, leak in after.traced.items():
        if not before.has(leak):
            raise leak_error(after.label(position))


def refuse_old_leaks(name: str, pure: Pure, watches: Iterable[Watch]) -> None:
    """Raise if the function used a traced value whose transform has ended."""
    for value in pure.captured():
        # Under an eager gradient or vmap, the function may close over that transform's values.
        if current_trace() is EAGER or records_equations(trace_of(value)):
            places = (w.label(place) for w in watches if (place := w.position(value)) is not None)
            raise UnexpectedTracerError(
                f"{name} uses {next(places, 'a value')}, a placeholder that was left behind when "
                "an earlier function was compiled or transformed, and that holds no numbers. Let "
                "that function return the value, or store it with the set_value of an fl.Buffer."
            )


def warn_of_unwatched(name: str, watches: Iterable[Watch], named: set[str]) -> None:
    """Name what can change without a new compilation, unless it is in `named`; and add it."""
    found = {label: why for watch in watches for label, why in watch.unwatched().items()}
    if lines := [f"\n  {label} is {why}" for label, why in found.items() if label not in named]:
        warnings.warn(
            f"Read once, when {name} is compiled, so that later edits go unnoticed:{''.join(lines)}"
            '\nIf none will be edited, use warnings.filterwarnings("ignore", "Read once").',
            RuntimeWarning,
            stacklevel=7,
        )
    named.update(found)
