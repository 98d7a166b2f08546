"""Choosing the stage that runs each rule."""

from collections.abc import Sequence

from fluxlet.core import Param
from fluxlet.optim.engine.fused_stages import (
    AccumulationStage,
    ClipStage,
    CorrectedStage,
    FusedAdamStage,
    GlobalClipStage,
)
from fluxlet.optim.engine.optax_stage import OptaxStage
from fluxlet.optim.engine.sparse import FusedSparseStage, SparseStage
from fluxlet.optim.engine.stage import Stage
from fluxlet.optim.rules.adam import BiasCorrected, SparseAdam, has_adams_formula
from fluxlet.optim.rules.base import Rule
from fluxlet.optim.rules.clip_decay_accumulate import AccumGrad, ClipGlobalNorm, ClipNorm
from fluxlet.optim.rules.composition import simple_rules
from fluxlet.optim.rules.optax import FromOptax


def stages_for(rule: Rule, owned: Sequence[tuple[str, Param]]) -> list[Stage]:
    """The stages of `rule` in running order."""
    rules = list(simple_rules(rule, owned, list(range(len(owned)))))
    stages: list[Stage] = []
    for number, (simple, members) in enumerate(rules):
        later, params = rules[number + 1 :], [owned[i][1] for i in members]
        sparse = {i for each, served in later if _is_sparse(each) for i in served}
        if _is_sparse(simple) and sparse.intersection(members):
            raise ValueError("a Param can pass through only one SparseAdam")
        last = all(set(members).isdisjoint(served) for _, served in later)
        if isinstance(simple, AccumGrad):
            stages.append(AccumulationStage(simple, members, params, sparse))
        elif isinstance(simple, FromOptax):
            earlier = [stage for stage in stages if set(members) & set(stage.members)]
            stages.append(OptaxStage(simple, members, owned, earlier, last))
        else:
            stages.append(_stage_class(simple, params, last)(simple, members, params))
    return stages


def _stage_class(rule: Rule, params: Sequence[Param], last: bool) -> type[Stage]:
    """`last` says that no other rule follows `rule` for these Params."""
    if isinstance(rule, ClipGlobalNorm):
        return GlobalClipStage
    if type(rule) is ClipNorm:
        return ClipStage
    fused = has_adams_formula(rule) and last and all(p.dtype.kind != "c" for p in params)
    if _is_sparse(rule):
        return FusedSparseStage if fused else SparseStage
    if fused:
        return FusedAdamStage
    return CorrectedStage if _keeps_methods(rule, BiasCorrected) else Stage


def _is_sparse(rule: Rule) -> bool:
    return isinstance(rule, SparseAdam) and _keeps_methods(rule, SparseAdam)


def _keeps_methods(rule: Rule, base: type[Rule]) -> bool:
    return type(rule).init is base.init and type(rule).apply is base.apply
