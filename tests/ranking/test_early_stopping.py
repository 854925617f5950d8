import math
import random

import pytest

from hf_bis import rank_scores
from hf_bis.ranking.early_stopping import contenders_rounds
from hf_bis.ranking.rules import RULES


@pytest.mark.parametrize("rule", RULES)
def test_the_top_places_equal_those_of_all_scores_ties_included(rule):
    rng = random.Random(0)
    for _ in range(300):
        steps = [rng.choices("abc", k=rng.randint(0, 5)) for _ in range(rng.randint(1, 9))]
        values = {}
        scores = [
            [values.setdefault(tuple(own[: end + 1]), rng.choice([0, 0.25, 0.5, 1, 1])) for end in range(len(own))]
            for own in steps
        ]
        top_k = rng.randint(1, 4)
        rounds = contenders_rounds(
            steps,
            [[3] * len(own) for own in steps],
            rule=rule,
            top_k=top_k,
            round_tokens=rng.choice([1, 7, 100]),
            open_tokens=rng.choice([1, 20, 1000]),
        )
        found, wanted = [[math.nan] * len(own) for own in steps], next(rounds)
        while wanted:
            for index, count in wanted.items():
                found[index][:count] = scores[index][:count]
            wanted = rounds.send([found[index][:count] for index, count in wanted.items()])
        assert rank_scores(found, rule=rule)[:top_k] == rank_scores(scores, rule=rule)[:top_k]
