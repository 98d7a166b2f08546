"""Optimisation rules, and the Optimizer that runs them."""

from fluxlet.optim import schedules
from fluxlet.optim.adam import AdaBelief, Adam, AdaMax, AdamW, NAdam, OAdam, RAdam
from fluxlet.optim.adaptive import AdaDelta, AdaGrad, AMSGrad, RMSProp
from fluxlet.optim.composition import Chain, Groups
from fluxlet.optim.descent import Descent, Lion, Momentum, Nesterov, Rprop
from fluxlet.optim.ema import EMA
from fluxlet.optim.modifiers import (
    AccumGrad,
    ClipGlobalNorm,
    ClipGrad,
    ClipNorm,
    SignDecay,
    WeightDecay,
)
from fluxlet.optim.muon import Muon
from fluxlet.optim.optimizer import Optimizer, setup
from fluxlet.optim.rule import Rule

__all__ = [
    "EMA",
    "AMSGrad",
    "AccumGrad",
    "AdaBelief",
    "AdaDelta",
    "AdaGrad",
    "AdaMax",
    "Adam",
    "AdamW",
    "Chain",
    "ClipGlobalNorm",
    "ClipGrad",
    "ClipNorm",
    "Descent",
    "Groups",
    "Lion",
    "Momentum",
    "Muon",
    "NAdam",
    "Nesterov",
    "OAdam",
    "Optimizer",
    "RAdam",
    "RMSProp",
    "Rprop",
    "Rule",
    "SignDecay",
    "WeightDecay",
    "schedules",
    "setup",
]
