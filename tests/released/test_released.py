"""Programs and pickles from every release still work. Each folder here is named for a release."""

import pickle
from pathlib import Path

import pytest

from tests.api.signatures import callers_broken_by, listing
from tests.oracle import assert_close
from tests.released import objects

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/signatures.txt"))
PICKLES = [
    pytest.param(kind, *entry, id=f"{release.name}-{kind}-{name}")
    for release in RELEASES
    for kind in objects.KINDS
    for name, entry in pickle.loads((release / f"{kind}.pickle").read_bytes()).items()
]
pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_every_released_call_is_still_valid(release):
    released = (release / "signatures.txt").read_text(encoding="utf-8").splitlines()
    assert callers_broken_by(released, listing()) == []


@pytest.mark.parametrize(
    ("now", "breaks"),
    [
        ("f(a, b=1, *, c=2)", False),
        ("f(a, b=1, d=0, *, e=None, c=2, **more)", False),
        ("f(a=0, b=1, c=2)", False),
        ("g(a, b=1, *, c=2)", True),
        ("f(a, d=0, b=1, *, c=2)", True),
        ("f(a, b=3, *, c=2)", True),
        ("f(a, *, b=1, c=2)", True),
        ("f(a, /, b=1, *, c=2)", True),
        ("f(a, b=1, *, c=2, d)", True),
        ("f(a, b=1)", True),
    ],
)
def test_a_signature_may_only_grow(now, breaks):
    assert bool(callers_broken_by(["f(a, b=1, *, c=2)"], [now])) == breaks


@pytest.mark.parametrize(("kind", "stored", "expected"), PICKLES)
def test_a_released_pickle_computes_what_it_did(kind, stored, expected):
    thing = pickle.loads(stored)
    repr(thing)
    half = b"bfloat16" in stored or b"LossScale" in stored
    for ours, released in zip(objects.results(kind, thing), expected, strict=True):
        assert_close(ours, released, 1e-2 if half else 2e-5)
