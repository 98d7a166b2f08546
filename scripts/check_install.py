"""Install Fluxlet each way that a user might, in a new environment, and train with it there.

Usage: python scripts/check_install.py [ROUTE...]. It checks the last commit, not the work tree.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
ROUTES = ("wheel", "sdist", "git", "no-compiler")


def run(*command: str | Path, cwd: Path, **variables: str) -> None:
    """Run `command` without the variables through which it could see the checkout."""
    print("+", *command, flush=True)
    hidden = ("PYTHONPATH", "FLUXLET_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    subprocess.run(command, cwd=cwd, env=inherited | variables, check=True)


def new_environment(folder: Path, requirement: str | Path, **variables: str) -> Path:
    """The Python of a new environment in `folder` that has `requirement`."""
    run(sys.executable, "-m", "venv", folder, cwd=folder.parent)
    python = folder / "bin" / "python"
    install = ("install", "--quiet", "--no-compile", requirement)
    run(python, "-m", "pip", *install, cwd=folder, **variables)
    return python


def requirement_for(route: str, scratch: Path) -> str | Path:
    """What pip is given: the clone's URL, its sdist, or the wheel that is built from that sdist."""
    if route == "git":
        return f"git+{(scratch / 'clone').as_uri()}"
    if not (scratch / "builder").exists():
        new_environment(scratch / "builder", "build")
    options, pattern = ([], "*.whl") if route == "wheel" else (["--sdist"], "*.tar.gz")
    run(scratch / "builder/bin/python", "-m", "build", *options, "clone", cwd=scratch)
    return next((scratch / "clone/dist").glob(pattern))


def check(route: str, scratch: Path) -> None:
    requirement = requirement_for(route, scratch)
    compiles = route != "no-compiler"
    # Without its cache, or pip could reuse the wheel that the sdist gave with a compiler.
    broken = {"CC": "false", "CXX": "false", "PIP_NO_CACHE_DIR": "1"}
    python = new_environment(scratch / route, requirement, **({} if compiles else broken))
    trial = CHECKOUT / "scripts" / "train_installed.py"
    run(python, trial, "native" if compiles else "xla", cwd=scratch / route)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("routes", nargs="*", help=f"some of {', '.join(ROUTES)}; by default all")
    routes = parser.parse_args().routes or ROUTES
    if unknown := set(routes) - set(ROUTES):
        parser.error(f"unknown route: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory(prefix="fluxlet-") as folder:
        scratch = Path(folder)
        run("git", "clone", "--quiet", CHECKOUT, "clone", cwd=scratch)
        for route in routes:
            check(route, scratch)
    print(f"Installed and trained from: {', '.join(routes)}")


if __name__ == "__main__":
    main()
