import numpy as np
import pytest

import fluxlet as fl


class Link(fl.Module):
    def __init__(self, inner):
        self.inner = inner


def test_leaves_and_modules_by_path():
    p = fl.Param(1.0)
    inner = Link({"p": p, "n": 3})
    tree = Link([inner, inner, p, 3])
    assert fl.leaves(tree) == {"inner.0.inner.p": p, "inner.0.inner.n": 3, "inner.3": 3}
    assert fl.modules(tree) == {"": tree, "inner.0": inner}


@pytest.mark.parametrize(
    "use",
    [
        fl.params,
        fl.state,
        fl.leaves,
        fl.freeze,
        fl.f16,
        fl.cpu,
        lambda tree: fl.fmap(abs, tree),
        lambda tree: fl.gradient(lambda tree: 0.0, tree),
    ],
)
def test_a_cycle_is_refused_by_its_path(use):
    tree = Link([fl.Param(1.0)])
    tree.inner.append({"back": tree.inner})
    with pytest.raises(ValueError, match=r"'inner\.1\.back' leads back to 'inner'"):
        use(tree)


def test_a_cycle_neither_breaks_printing_nor_overflows_jit():
    tree = Link(None)
    tree.inner = [tree]
    assert "cycle" in repr(tree)
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="cycle"):
        fl.jit(len)(loop)


def test_depth_is_not_limited_by_recursion():
    tree = fl.Param(1.0)
    for _ in range(3000):
        tree = Link(tree)
    (param,) = fl.params(fl.fmap(lambda a: a + 1, tree))
    assert float(param) == 2
    assert "1 parameter" in repr(tree)


def test_sharing_is_never_unfolded():
    tree = [fl.Param(1.0)]
    for _ in range(100):  # 2**100 paths.
        tree = [tree, tree]
    copy = fl.fmap(lambda a: a, tree)
    assert copy[0] is copy[1]
    assert len(fl.state(copy)) == 1
    fl.load_state(copy, {".".join(["1"] * 100 + ["0"]): 5.0})
    assert float(fl.params(copy)[0]) == 5


def test_paths_must_be_distinct():
    with pytest.raises(ValueError, match=r"path 'a\.b'"):
        fl.state({"a.b": fl.Param(1.0), "a": {"b": fl.Param(2.0)}})


@pytest.mark.parametrize("seed", range(10))
def test_random_graphs_keep_their_shape(seed):
    rng = np.random.default_rng(seed)
    nodes = [fl.Param(np.float32(n)) for n in range(4)]
    for _ in range(12):
        picks = [nodes[i] for i in rng.integers(len(nodes), size=3)]
        nodes.append([list, tuple, Link, lambda p: dict(enumerate(p))][rng.integers(4)](picks))
    partners = {}

    def compare(old, new):
        assert type(old) is type(new)
        assert old is not new
        assert partners.setdefault(id(old), new) is new
        if isinstance(old, fl.Param):
            assert float(new) == float(old) + 1
        elif isinstance(old, Link):
            compare(old.inner, new.inner)
        else:
            for key in range(len(old)):
                compare(old[key], new[key])

    compare(nodes, fl.fmap(lambda a: a + 1, nodes))
    assert len(set(map(id, partners.values()))) == len(partners)
