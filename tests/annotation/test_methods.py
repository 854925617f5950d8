import itertools
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from benchmarks.replay import Replay, measure
from hf_bis import Completion, Problem, annotate, select
from hf_bis.annotation.cases import Prefix
from hf_bis.annotation.exact import bis_bound
from hf_bis.annotation.rollouts import merged
from hf_bis.curation.formula import rollout_terms
from tests.samples import Counting, counting_problems, png

pytestmark = pytest.mark.filterwarnings("ignore:Every score is 0 or 1", "ignore:The policy is almost never")


class ByLastStep:
    """A step is its own success rate."""

    def complete(self, prompts):
        for each in prompts:
            draws = [random.Random(each.seed + j).random() < float(each.steps[-1]) for j in range(each.n)]
            yield [Completion(f"Answer: {int(draw)}", 5) for draw in draws]


@pytest.mark.parametrize("seed", range(24))
def test_exact_gives_the_rows_of_full_and_select(seed, tmp_path, monkeypatch):
    """Few distinct steps and questions make ties, shared beginnings, and twins that differ only in their pictures."""
    rng, rates = random.Random(seed), ["0", "1", "1", "1", "0.1", "0.5", "0.9"]
    monkeypatch.setattr("hf_bis.generation.dispatch.Batches.has_idle_room", seed % 2)
    problems = [
        Problem(
            rng.choice("QR"),
            [rng.choices(rates, k=rng.randint(1, 4)) for _ in range(rng.randint(1, 5))],
            [png(rng.randrange(4))] * rng.randrange(2),
            source=rng.choice("abc"),
            answer=1,
        )
        for _ in range(rng.randint(1, 25))
    ]
    fraction, sampling = rng.choice([0.05, 0.1, 0.29, 0.6, 1]), {"continuations": rng.choice([3, 10, 16]), "seed": seed}
    ranking = {
        "alpha": rng.choice([0.05, 0.05, 0, 1]),
        "ties": rng.choice(["hash", "first"]),
        "per_source": seed % 3 > 0,
    }
    full = annotate(problems, ByLastStep(), tmp_path / "full", **sampling)
    exact = annotate(problems, ByLastStep(), tmp_path / "exact", fraction=fraction, **sampling, **ranking)
    expected = select(full.dataset, fraction, **ranking).dataset.remove_columns("images").to_list()
    assert exact.dataset.remove_columns("images").to_list() == expected and exact.cost.tokens <= full.cost.tokens
    again = annotate(problems, ByLastStep(), tmp_path / "full", fraction=fraction, method="full", **sampling, **ranking)
    assert again.dataset.remove_columns("images").to_list() == expected and again.cost.tokens == 0


def test_the_bound_is_the_highest_score_of_any_outcome():
    rng = random.Random(0)
    for _ in range(200):
        known = [rng.randint(0, 4) for _ in range(rng.randint(1, 4))]
        right = [rng.randint(0, each) * rng.randrange(2) for each in known]
        prefixes = [Prefix(0, None, (), 1, 2**n - 1, 2**k - 1) for n, k in zip(known, right, strict=True)]
        outcomes = itertools.product(*(range(k, k + 5 - n) for n, k in zip(known, right, strict=True)))
        scores = (rollout_terms(["a"] * len(known), [k / 4 for k in each], 0.05)["bis"] for each in outcomes)
        assert bis_bound(prefixes, 4, 0.05) == max(scores)


def test_full_draws_each_sample_once_and_scores_are_the_policys_chances(tmp_path):
    policy = Counting()
    result = annotate(counting_problems(30), policy, tmp_path)
    rows = result.dataset.to_list()
    assert len(rows) == 120 and all(row["mc_samples"] == [16] * 4 for row in rows)
    beginnings = {(row["question"], *row["steps"][:at]) for row in rows for at in range(1, 5)}
    assert len(policy.draws()) == len({*policy.draws()}) == 120 + 16 * len(beginnings) < 120 + 16 * 480
    assert (result.cost.tokens, result.cost.rollouts, result.cost.saving) == (policy.tokens, 120, 1)
    for row in rows:
        slips = ["Slip" in " ".join(row["steps"][:at]) for at in range(1, 5)]
        assert all(score == 0 for score in itertools.compress(row["mc_scores"], slips))
        assert row["mc_scores"][2:] == [not slips[2]] * 2
    first = [row["mc_scores"][0] for row in rows if "Slip" not in row["steps"][0]]
    assert sum(first) / len(first) == pytest.approx(0.75**2, abs=0.04)


def test_fast_has_scans_labels_and_counts_what_it_drew(tmp_path):
    problems, policy = counting_problems(20), Counting()
    fast = annotate(problems, policy, tmp_path, method="fast")
    drawn, rows = Counter(each[:-1] for each in policy.draws()), fast.dataset.to_list()
    full = annotate(problems, Counting(), tmp_path)
    for row, whole in zip(rows, full.dataset, strict=True):
        assert [score > 0 for score in row["mc_scores"]] == [score > 0 for score in whole["mc_scores"]]
        assert row["mc_samples"] == [drawn[row["question"], *row["steps"][:at]] for at in range(1, 5)]
        assert row["mc_samples"].count(16) == (0 in row["mc_scores"])
    assert fast.cost.full_tokens == pytest.approx(full.cost.full_tokens, rel=0.15) and "soft labels" in str(fast)
    assert annotate(problems, Counting(), tmp_path, method="fast").dataset.to_list() == rows


def test_given_solutions_stay_as_they_are_and_new_ones_are_merged(tmp_path):
    class Wordy:
        def complete(self, prompts):
            text = "\n\n".join([*map("Step {}.".format, range(12)), "Answer: 3"])
            return [[Completion("" if each.steps else text, 1)] * each.n for each in prompts]

    listed = [f"a\n\nb {number}" for number in range(13)]
    problems = [Problem("Q?", [listed, "x\n\nAnswer: 3", "", ["a", " "]], answer=3), Problem("R?", answer=3)]
    result = annotate(problems, Wordy(), tmp_path, rollouts=1, continuations=1)
    assert [len(each) for each in result.dataset["steps"]] == [13, 2, 7] and result.dataset[0]["steps"] == listed
    assert result.left_out["empty"] == 2 and "2 empty" in str(result)
    assert [len(merged(["a"] * count, 12)) for count in (0, 12, 24, 25)] == [0, 12, 12, 9]


def test_a_continuation_that_is_cut_off_counts_only_with_a_marked_answer(tmp_path):
    class Rambling:
        def complete(self, prompts):
            return [[Completion("It is 3.", 9, "length"), Completion("\\boxed{3} and", 9, "length")] for _ in prompts]

    with pytest.warns(UserWarning, match="8 of the policy's 8 samples were cut off"):
        result = annotate([Problem("Q?", [list("abcd")], answer=3)], Rambling(), tmp_path, continuations=2)
    assert result.dataset[0]["mc_scores"] == [0.5] * 4 and "8 (100%) were cut off" in str(result)


@pytest.mark.parametrize(("continues_text", "score"), [(True, 1), (False, 0)])
def test_a_continued_line_is_graded_as_it_was_written(continues_text, score, tmp_path):
    policy = SimpleNamespace(complete=lambda prompts: [[Completion("2", 1)]], continues_text=continues_text)
    result = annotate([Problem("Q?", [["Answer: 1"]], answer=12)], policy, tmp_path, continuations=1)
    assert result.dataset[0]["mc_scores"] == [score]


def test_the_savings_on_real_success_rates(real_data):
    found = measure(
        Replay([real_data / "rollouts" / "dvqa_a.jsonl", real_data / "rollouts" / "dvqa_b.jsonl"]), 0, [0.1]
    )
    assert found["exact, 10%"][0] >= 3.5 and found["fast"][1] >= 0.98
    assert found["fast"][0] >= max(25, 2 * found["SCAN's rule"][0], 2 * found["bisection"][0])
