import pickle
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from sklearn import metrics as sk

import fluxlet as fl
from fluxlet import metrics
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("quick_compilation")
RNG = np.random.default_rng(0)
LABELS = np.where(RNG.random((60, 5)) < 0.3, -100, RNG.integers(0, 4, (60, 5)))
LABELS[:20] = -100  # The first batch has none.
# Class 4 is predicted but never right, and class 5 never occurs.
SCORES = normal(60, 5, 6) + np.eye(6, dtype=np.float32)[LABELS % 6] - np.float32([0] * 5 + [50])
ANSWERS = np.where(LABELS < 0, -100, LABELS % 2)
LOGITS = normal(60, 5, seed=1) + (ANSWERS == 1) - np.float32(0.5)
KEPT = LABELS >= 0
BY_CLASS = {
    metrics.Precision: sk.precision_score,
    metrics.Recall: sk.recall_score,
    metrics.F1: sk.f1_score,
    metrics.IoU: sk.jaccard_score,
}


def in_batches(metric, *arrays):
    compiled = fl.jit(metric)
    return sum(compiled(*(x[i : i + 20] for x in arrays)) for i in range(0, 60, 20)).result()


@pytest.mark.parametrize("metric", BY_CLASS)
@pytest.mark.parametrize("average", ["macro", "micro", "weighted", None, "binary"])
def test_ratios_by_class_match_scikit_learn(metric, average):
    score = partial(BY_CLASS[metric], average=average, zero_division=0)
    ours = partial(metric, average=average)
    expected = score(ANSWERS[KEPT], LOGITS[KEPT] > 0)
    assert_close(in_batches(ours, LOGITS[..., None], ANSWERS[..., None]), expected, 1e-12)
    if average != "binary":
        expected = score(LABELS[KEPT], SCORES[KEPT].argmax(1), labels=None if average else range(6))
        assert_close(in_batches(ours, SCORES, LABELS), expected, 1e-12)


@pytest.mark.parametrize("k", [1, 3])
def test_accuracy_matches_scikit_learn(k):
    expected = sk.top_k_accuracy_score(LABELS[KEPT], SCORES[KEPT], k=k, labels=range(6))
    assert in_batches(partial(metrics.Accuracy, k=k), SCORES, LABELS) == expected


def test_accuracy_credits_only_the_first_of_equal_scores_and_no_nan():
    scores = np.float32([[1, 1], [1, 1], [np.nan, 0], [1, np.nan]])
    assert metrics.Accuracy(scores, np.array([0, 1, 0, 0])).result() == 0.25
    assert metrics.Accuracy(np.float32([np.nan, 2]), np.array([0, 1])).result() == 0.5


def test_the_confusion_matrix_and_perplexity_match_scikit_learn():
    expected = sk.confusion_matrix(LABELS[KEPT], SCORES[KEPT].argmax(1), labels=range(6))
    np.testing.assert_array_equal(in_batches(metrics.ConfusionMatrix, SCORES, LABELS), expected)
    nats = sk.log_loss(LABELS[KEPT], softmax(SCORES[KEPT].astype(float), 1), labels=range(6))
    assert_close(in_batches(metrics.Perplexity, SCORES, LABELS), np.exp(nats), 1e-6)


@pytest.mark.parametrize("scale", [0.01, 1, 1000])
def test_auroc_is_close_to_scikit_learn_at_any_scale(scale):
    ours = in_batches(metrics.AUROC, scale * LOGITS[..., None], ANSWERS[..., None])
    assert abs(ours - sk.roc_auc_score(ANSWERS[KEPT], LOGITS[KEPT])) < 1e-3


def test_auroc_of_many_classes_is_one_against_the_rest():
    log_p = log_softmax(SCORES[KEPT].astype(float), 1)
    expected = np.mean([sk.roc_auc_score(LABELS[KEPT] == k, log_p[:, k]) for k in range(4)])
    assert abs(in_batches(metrics.AUROC, SCORES, LABELS) - expected) < 1e-3
    certain = np.float32([[40, 0, 0], [30, 0, 0]])  # Both probabilities round to 1.
    assert metrics.AUROC(certain, np.array([0, 1])).result() == 1


@pytest.mark.parametrize(("shape", "mean"), [((60,), 0), ((60, 3), 0), ((60,), 3e6)])
def test_regression_matches_scikit_learn_even_about_a_large_mean(shape, mean):
    target = normal(*shape) * np.float32(2) + np.float32(mean)
    prediction = target + normal(*shape, seed=1)
    exact = target.astype(float), prediction.astype(float)
    assert_close(in_batches(metrics.R2, prediction, target), sk.r2_score(*exact), 1e-6)
    expected = sk.root_mean_squared_error(*exact)
    assert_close(in_batches(metrics.RMSE, prediction, target), expected, 1e-6)


def test_r2_of_a_constant_target_and_after_an_empty_batch():
    x = np.full(3, 0.1, np.float32)
    assert (metrics.R2(x, x).result(), metrics.R2(x + 1, x).result()) == (1, 0)
    y = np.float32([0, 4])
    assert (metrics.R2(x[:0], x[:0]) + metrics.R2(y * 0.75, y)).result() == 0.875


def test_counts_go_past_the_integers_of_float32():
    one = many = metrics.ConfusionMatrix(np.float32([1]), np.array([1]))
    for _ in range(33):
        many += many
    assert (many + one).result().tolist() == [[0, 0], [0, 2**33 + 1]]
    assert many.sums["matrix"].shape == (2, 2)


def test_metrics_come_out_of_loops_and_maps():
    expected = metrics.F1(SCORES, LABELS).result()
    assert fl.vmap(metrics.F1)(SCORES, LABELS).result() == expected
    first = metrics.F1(SCORES[0], LABELS[0])
    add = lambda total, row: (total + metrics.F1(*row), metrics.F1(*row))  # noqa: E731
    total, stacked = fl.scan(add, first, (SCORES[1:], LABELS[1:]))
    assert total.result() == (first + stacked).result() == expected
    assert pickle.loads(pickle.dumps(total)).result() == expected


@pytest.mark.parametrize(
    "metric", [metrics.Accuracy, metrics.F1, metrics.AUROC, metrics.Perplexity]
)
def test_a_stray_label_is_an_error_or_nan_and_so_is_nothing_to_count(metric):
    scores, labels = normal(3, 3), np.array([0, 1, 3])
    with pytest.raises(ValueError, match="must lie in 0 to 2"):
        metric(scores, labels)
    compiled = fl.jit(metric)
    assert np.isnan(compiled(scores, labels).result())
    assert np.isnan(compiled(scores, np.full(3, -100)).result())
    assert np.isfinite(metric(scores, labels, ignore_index=3).result())


def test_a_mean_of_nothing_adds_nothing():
    assert (metrics.Mean(np.nan, 0) + metrics.Mean(2.0, 3) + metrics.Mean(6, 1)).result() == 3
    assert np.isnan(metrics.Mean(1.0, 0).result())
    assert np.isnan(fl.jit(metrics.Mean)(1.0, -1.0).result())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.F1(normal(2, 3), np.eye(3)[:2]), "argmax of one-hot"),
        (lambda: metrics.F1(np.array([0, 1]), np.array([0, 1])), "Leave out the argmax"),
        (lambda: metrics.F1(normal(2, 3), np.array([0, 1]), "binary"), "needs 2 classes"),
        (lambda: metrics.F1(normal(2, 3), np.array([0, 1]), "mean"), "must be one of"),
        (lambda: metrics.Accuracy(normal(2, 3), np.array([0, 1]), 4), "from 1 to 3"),
        (lambda: metrics.AUROC(normal(2), np.array([0, 1]), bins=1), "bins must be"),
        (lambda: metrics.RMSE(normal(2, 1), normal(2)), "do not broadcast"),
        (lambda: metrics.Mean(normal(2), 2), "scalar mean"),
        (lambda: metrics.Mean(1.0, -2), "at least 0"),
        (lambda: fl.jit(lambda x: metrics.R2(x, x).result())(jnp.ones(2)), "return the metric"),
        (lambda: sum(metrics.RMSE(x, x) for x in (normal(2, 1), normal(2, 3))), "same classes"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
