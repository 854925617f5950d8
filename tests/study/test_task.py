from collections import Counter

import pytest

from hf_bis import annotate, select
from hf_bis.study.solver import Solver
from hf_bis.study.task import Source, make_problems, make_rollouts
from hf_bis.study.testbed import make_testbed


def test_the_testbed_resembles_the_real_corpus():
    rollouts, problems = make_testbed()
    statistics = select(rollouts, 1).summary.total.all
    assert statistics.mixed_share == pytest.approx(0.08, abs=0.01)
    assert statistics.negative_share == pytest.approx(0.04, abs=0.005)
    pseudo_positives = [scores for scores in rollouts["mc_scores"] if any(0 < score <= 2 / 16 for score in scores)]
    assert len(pseudo_positives) > 100
    assert len({problem.source for problem in problems}) == 4


def test_the_text_does_not_reveal_a_misreading():
    counts = Counter(
        (steps[1][-1], labels[1])
        for problem in make_problems([Source("s", 1, 0)], 1500, 2, misread=0.5, seed=0)
        for steps, labels in zip(problem.steps, problem.step_labels, strict=True)
    )
    for digit in "123456789":
        assert counts[digit, 1] / (counts[digit, 1] + counts[digit, -1]) == pytest.approx(0.5, abs=0.1)


def test_mc_scores_estimate_the_solvers_chance():
    scores = list(make_rollouts([Source("s", 1, misread=0.25)], 50, 4, seed=0)["mc_scores"])
    assert sum(each[0] for each in scores) / len(scores) == pytest.approx(0.75, abs=0.03)
    assert all(each[1] == each[2] == each[3] for each in scores)


def test_the_solver_as_a_policy_gives_the_same_chances(tmp_path):
    solver = Solver([Source("s", 1, misread=0.25, wordings=3)], 60, seed=0)
    rows = annotate(solver.problems, solver, tmp_path).dataset.to_list()
    assert sum(row["mc_scores"][0] for row in rows) / len(rows) == pytest.approx(0.75, abs=0.05)
    assert all(row["mc_scores"][1:] == [row["steps"][1][-1] == row["answer"]] * 3 for row in rows)
