import itertools
import json
import math

import pytest

from hf_bis import InputError, rank_scores, vote

RULES = {"mean": 0.5, "min": 0.1, "last": 0.2, "product": 0.0144, "log-odds": 0.0}


@pytest.mark.parametrize("rule", RULES)
def test_rules(rule):
    assert rank_scores([[0.8, 0.1, 0.9, 0.2]], rule=rule)[0].score == pytest.approx(RULES[rule])
    ranking = rank_scores([[], [0.0], [1.0, math.nan], [1.0, 0.0], [1.0, 1.0], [1.0, 1.0]], rule=rule)
    assert [each.index for each in ranking[:2]] == [4, 5]
    assert [each.index for each in ranking[-2:]] == [2, 0]
    assert all(math.isfinite(each.score) for each in ranking[:-2])


def test_scores_must_be_probabilities_one_per_step():
    with pytest.raises(InputError, match="between 0 and 1"):
        rank_scores([[2.5]])
    with pytest.raises(InputError, match="each step"):
        rank_scores([[0.5]], ["a\n\nb"])


def test_a_ranking_shows_the_first_doubtful_step_and_text_stays_text():
    ranking = rank_scores([[0.9, 0.1, 0.2]], [["fine", "<script>\x1b[2J", "worse"]])
    assert [("doubtful" in line) for line in repr(ranking).splitlines()] == [False, False, True, False]
    assert "\x1b" not in repr(ranking)
    assert "&lt;script&gt;" in ranking._repr_html_() and "<script>" not in ranking._repr_html_()


def test_votes():
    candidates = ["No idea.", "No idea.", "No idea.", "\\boxed{3}", "\\boxed{0.5}", "\\boxed{\\frac12}", ""]
    scores = [[1.0], [1.0], [1.0], [0.9], [0.3], [0.3], []]
    assert (vote(candidates).answer, vote(candidates).supporters) == ("0.5", [4, 5])
    assert vote(candidates, scores).index == vote(candidates, scores, rule="log-odds").index == 3
    assert vote(["\\boxed{2}", "\\boxed{1}"]).answer == "2"


def test_a_range_wins_a_vote_however_it_is_written_and_ordered():
    for order in itertools.permutations(["\\boxed{7}", "\\boxed{[2,+\\infty)}", "\\boxed{m \\geq 2}"]):
        assert len(vote(order, [[0.5]] * 3).supporters) == 2


def test_the_rule_last_makes_search_and_learns_choice(real_data):
    rows = [json.loads(line) for line in (real_data / "candidates" / "math500_scored.jsonl").read_bytes().splitlines()]
    assert [row["completions"][rank_scores(row["scores"], rule="last")[0].index] for row in rows] == [
        row["pred"] for row in rows
    ]
