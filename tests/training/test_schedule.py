import random
from dataclasses import replace

import numpy as np

from hf_bis.training.schedule import Schedule


def test_updates_hold_the_stated_number_and_an_epoch_holds_each_rollout_once():
    rng = random.Random(0)
    for _ in range(200):
        count, per_update, accumulation, processes = (
            rng.randint(1, 90),
            rng.randint(1, 20),
            rng.randint(1, 4),
            rng.randint(1, 4),
        )
        rows = np.arange(count) * 2
        first = Schedule(rows, rows // 8, per_update, accumulation, processes, 0, seed=rng.randrange(9))
        ranks = [list(replace(first, process=process)) for process in range(processes)]
        assert {len(batches) for batches in ranks} == {len(first)}
        updates = [
            np.concatenate([batch for batches in ranks for batch in batches[start : start + accumulation]])
            for start in range(0, len(first), accumulation)
        ]
        assert all(len(update) == per_update for update in updates[:-1])
        assert sorted(np.concatenate(updates)) == rows.tolist()


def test_questions_stay_together_and_sources_mix():
    rows = np.arange(400)
    schedule = Schedule(rows, rows // 4, 40, 1, 1, 0, seed=0)
    order = np.concatenate(list(schedule))
    assert (np.ptp(order.reshape(-1, 4) // 4, axis=1) == 0).all()
    assert len(set(order[:40] // 100)) > 2
    assert order.tolist() != np.concatenate(list(replace(schedule, epoch=1))).tolist()


def test_one_huge_question_does_not_fill_updates():
    groups = np.where(np.arange(2000) < 1000, 0, np.arange(2000) // 16)
    shares = [(batch < 1000).mean() for batch in Schedule(np.arange(2000), groups, 500, 1, 1, 0, seed=0)]
    assert max(shares) < 0.8
