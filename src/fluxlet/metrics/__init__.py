"""Metrics that add up over batches and devices, and are finished at the end.

Put them in the dict that a Trainer's loss function returns, or add them with `+` and call
`result()`. `scores` are logits, `(..., classes)`, for integer `labels`, `(...)`. Scores of shape
`(N,)` or `(..., 1)`, with labels of the same shape, are one logit for each yes-or-no label, which
says "yes" above 0. Labels equal to `ignore_index` do not count. Any other label out of range
raises; under compilation it makes the result NaN, as does having nothing to count.
"""

from fluxlet.metrics.auroc import AUROC
from fluxlet.metrics.base import Mean, Metric
from fluxlet.metrics.classification import (
    F1,
    Accuracy,
    ConfusionMatrix,
    IoU,
    Perplexity,
    Precision,
    Recall,
)
from fluxlet.metrics.regression import R2, RMSE

__all__ = [
    "AUROC",
    "F1",
    "R2",
    "RMSE",
    "Accuracy",
    "ConfusionMatrix",
    "IoU",
    "Mean",
    "Metric",
    "Perplexity",
    "Precision",
    "Recall",
]
