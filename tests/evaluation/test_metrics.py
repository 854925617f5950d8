import itertools
import math

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score, roc_auc_score

from hf_bis import InputError, Problem, best_threshold, evaluate, rank_scores, step_metrics
from hf_bis.evaluation.benchmark import ThresholdChoice, ThresholdedScores, measure
from hf_bis.evaluation.best_of_n import Outcome, accuracy_curves
from hf_bis.evaluation.intervals import mean_estimate
from hf_bis.ranking.voting import Ballot


def solutions(seed, count=60):
    rng = np.random.default_rng(seed)
    labels = [rng.choice([1, 1, -1, 0], rng.integers(1, 7)).tolist() for _ in range(count)]
    scores = [
        np.clip(0.6 + 0.1 * np.array(each) + rng.normal(0, 0.2, len(each)), 0, 1).round(1).tolist() for each in labels
    ]
    return scores, labels, rng.choice(["a", "b", "c"], count).tolist()


def as_problems(scores, labels, sources):
    rows = enumerate(zip(scores, labels, sources, strict=True))
    return [
        Problem(f"Q{n // 2}", [["x"] * len(s)], source=source, step_scores=[s], step_labels=[y])
        for n, (s, y, source) in rows
    ]


@pytest.mark.parametrize("seed", range(5))
def test_metrics_agree_with_scikit_learn(seed):
    scores, labels, sources = solutions(seed)
    steps = [
        (s, y, c) for ss, ys, c in zip(scores, labels, sources, strict=True) for s, y in zip(ss, ys, strict=True) if y
    ]
    score, label, source = map(np.array, zip(*steps, strict=True))
    predicted, metrics = np.where(score >= 0.5, 1, -1), step_metrics(scores, labels, sources, threshold=0.5)
    per_source = {name: f1_score(label[source == name], predicted[source == name], average="macro") for name in "abc"}
    assert metrics.per_source == pytest.approx(per_source)
    assert metrics.overall_f1 == pytest.approx(np.mean([per_source[name] for name in source]))
    assert metrics.pooled_macro_f1 == pytest.approx(f1_score(label, predicted, average="macro"))
    assert metrics.auc == pytest.approx(roc_auc_score(label, score))


def test_always_answering_correct_on_visualprocessbench():
    counts = [(5767, 2960), (3875, 2350), (3469, 1091), (1776, 582), (1698, 708)]
    labels = [[1] * right + [-1] * wrong for right, wrong in counts]
    metrics = step_metrics([[1.0] * len(each) for each in labels], labels, list("abcde"))
    assert round(100 * metrics.pooled_macro_f1, 1) == 40.6


def test_first_error_f1():
    labels = [[1, -1, 0], [1, -1], [1, 1], [1]]
    assert step_metrics([[1, 0, 0], [0, 0], [1, 1], [1]], labels).first_error_f1 == pytest.approx(2 * 0.5 / 1.5)


@pytest.mark.parametrize(("scores", "labels"), [([[0.5]], [[1, 1]]), ([[math.nan]], [[1]]), ([[0.5]], [[2]])])
def test_bad_metric_inputs(scores, labels):
    with pytest.raises(InputError):
        step_metrics(scores, labels)


def test_labels_of_one_and_zero_are_refused_and_flags_are_taken():
    scores = [[0.9, 0.1], [0.8, 0.7]]
    for measure_of in (step_metrics, best_threshold, lambda *both: evaluate(None, as_problems(*both, "ab")).overall_f1):
        with pytest.raises(InputError, match="0 means a neutral step"):
            measure_of(scores, [[1, 0], [1, 0]])
        expected = repr(measure_of(scores, [[1, -1], [1, -1]]))
        assert (
            repr(measure_of(scores, [[True, False]] * 2))
            == repr(measure_of(scores, np.array([[True, False]] * 2)))
            == expected
        )


def test_best_threshold_is_the_best():
    data = solutions(0)
    best = max(step_metrics(*data, threshold).overall_f1 for threshold in np.arange(-0.05, 1.1, 0.1))
    assert step_metrics(*data, best_threshold(*data)).overall_f1 == pytest.approx(best)


def test_tuning_rows_and_judged_rows_are_disjoint():
    problems = as_problems(*solutions(0))
    choice = ThresholdChoice(held_out=0.3)
    judged = ThresholdedScores(problems, choice)
    assert judged.questions == 21
    moved_threshold, moved_rows = set(), set()
    for question in {each.question for each in problems}:
        extreme = Problem(question, [["x"] * 500], step_scores=[[0.01, 0.03] * 250], step_labels=[[-1, 1] * 250])
        changed = ThresholdedScores([*problems, extreme], choice)
        moved_threshold |= {question} if changed.threshold != judged.threshold else set()
        moved_rows |= {question} if len(changed.steps.scores) != len(judged.steps.scores) else set()
    assert (len(moved_threshold), len(moved_rows), moved_threshold & moved_rows) == (9, 21, set())


def test_intervals_resample_questions_and_pair_models():
    problems = as_problems(*solutions(1))
    once, copied = (
        measure(ThresholdedScores(each, ThresholdChoice())).intervals.metrics["auc"]
        for each in (problems, problems * 5)
    )
    assert once.low < once.value < once.high
    assert vars(copied) == pytest.approx(vars(once))
    judged = ThresholdedScores(problems, ThresholdChoice())
    assert set(vars(measure(judged, other=judged).difference.metrics["overall_f1"]).values()) == {0}


@pytest.mark.parametrize("runs", [2, 5, 6, 7, 10, 40])
def test_the_t_interval_agrees_with_scipy(runs):
    values = np.random.default_rng(0).random(runs).tolist()
    estimate = mean_estimate(values)
    assert estimate.high - estimate.value == pytest.approx(stats.t.ppf(0.975, runs - 1) * stats.sem(values), rel=2e-3)


def test_accuracy_curves_equal_enumeration():
    answers, scores = [1, 2, 2, 1, 3, 2], [[0.9], [0.2], [0.3], [0.6], [0.95], [0.1]]
    correct, order = [answer == 1 for answer in answers], [each.index for each in rank_scores(scores)]
    curves = accuracy_curves([Outcome(order, correct, Ballot([f"\\boxed{{{each}}}" for each in answers], scores))])
    assert curves.sizes == [1, 2, 4, 6]
    for at, size in enumerate(curves.sizes):
        sets = list(itertools.combinations(range(6), size))
        assert curves.accuracy["best-of-N"][at].value == pytest.approx(
            np.mean([correct[max(s, key=scores.__getitem__)] for s in sets])
        )
        assert curves.accuracy["pass@N"][at].value == pytest.approx(np.mean([any(correct[i] for i in s) for s in sets]))
    assert [curves.accuracy[name][-1].value for name in ("weighted vote", "majority vote", "random")] == [1, 0, 1 / 3]


@pytest.mark.parametrize("seed", range(5))
def test_an_estimated_vote_never_exceeds_the_share_of_sets_with_a_right_candidate(seed):
    ballot = Ballot(["\\boxed{1}", *[""] * 15], [[0.5]] * 16)
    curves = accuracy_curves([Outcome(list(range(16)), [True] + [False] * 15, ballot)], seed).accuracy
    assert curves["majority vote"] == curves["weighted vote"] == curves["pass@N"]
