import inspect
import subprocess
import sys

import fluxlet as fl
from tests.api.signatures import PIN, exported, listing


def test_the_public_names_and_signatures_are_the_pinned_ones():
    pinned, current = set(PIN.read_text(encoding="utf-8").splitlines()), set(listing())
    assert sorted(pinned - current) == [], "programs that use these would break"
    assert sorted(current - pinned) == [], "if these are to be kept for ever, run `make pin-api`"


def test_a_package_shows_nothing_but_its_exports_and_its_files():
    packages = [fl, *(value for value in exported().values() if hasattr(value, "__path__"))]
    stray = [
        f"{package.__name__}.{name}"
        for package in packages
        for name, value in vars(package).items()
        if not (name in package.__all__ or name.startswith("_") or inspect.ismodule(value))
    ]
    assert stray == []


def test_everything_public_is_ours_and_has_a_docstring():
    lacking = [
        name
        for name, value in exported().items()
        if callable(value) and not (value.__module__.startswith("fluxlet.") and value.__doc__)
    ]
    assert lacking == []


IMPORT_EVERYTHING = """
import sys
import jax
before = set(sys.modules)
import fluxlet as fl
from fluxlet import *
# JAX refuses this once a back end has started.
jax.config.update("jax_num_cpu_devices", 3)
assert len(jax.devices("cpu")) == 3
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""


def test_importing_starts_no_back_end_and_loads_no_other_library():
    loaded = subprocess.check_output([sys.executable, "-c", IMPORT_EVERYTHING], text=True).split()
    assert set(loaded) - {"jax", "jaxlib", "numpy"} == {"fluxlet"}


def test_every_public_namespace_imports_by_its_public_name():
    names = [name for name, value in exported(fl, "fluxlet").items() if inspect.ismodule(value)]
    assert {"fluxlet.callbacks", "fluxlet.distributed", "fluxlet.nn.init"} < set(names)
    # In a new process, where the first of these is also what imports the package.
    lines = ["from fluxlet.callbacks import EarlyStopping", "import sys"]
    for name in names:
        lines += [f"import {name}", f"from {name} import *"]
        lines += [f"assert sys.modules[{name!r}] is {name}"]
    subprocess.run([sys.executable, "-c", "\n".join(lines)], check=True)
