"""The rows in the Fluxlet that `PYTHONPATH` names, whichever one is installed."""

import importlib
import sys
from importlib.machinery import PathFinder

# An editable install has a finder of its own, which would come before `PYTHONPATH`.
sys.meta_path.insert(0, PathFinder)
training = importlib.import_module("benchmarks.models.in_fluxlet").training
