"""Trees of Python objects: taking them apart, walking them and building them again."""

from fluxlet.tree.nodes import Key as Key
from fluxlet.tree.nodes import Predicate as Predicate
from fluxlet.tree.nodes import Tree as Tree
from fluxlet.tree.nodes import TreeT as TreeT
from fluxlet.tree.nodes import functor, isleaf, register, trainable
from fluxlet.tree.structure import Layout as Layout
from fluxlet.tree.structure import counterparts as counterparts
from fluxlet.tree.structure import first_leaves as first_leaves
from fluxlet.tree.traversal import Visit as Visit
from fluxlet.tree.traversal import leaves
from fluxlet.tree.traversal import walk as walk

__all__ = ["functor", "isleaf", "leaves", "register", "trainable"]
