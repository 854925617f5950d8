import math
import random
from dataclasses import replace

import pytest

from benchmarks.random_models import FAMILIES, PACKED, TEXT_ONLY
from hf_bis import InputError, PRMTrainer, PRMTrainingArguments, Problem
from hf_bis.modeling.incremental import IncrementalPool
from hf_bis.ranking.rules import RULES
from tests.samples import as_dataset, computed_tokens, flat, picture, training_rows

WORDS = ["a", "ab", "abc d", "A longer step than the window.", "ab c"]


def images_for(family):
    return [] if family in TEXT_ONLY else [picture()]


@pytest.mark.parametrize("family", FAMILIES)
def test_growing_solutions_score_as_whole_ones_and_no_step_is_computed_twice(tiny, family):
    model, images = tiny(family), images_for(family)
    solutions = [[f"{number}: step {step}." for step in range(4)] for number in range(3)]
    expected = model.score("Q?", solutions, images=images)
    group, counts = model.prompt_format.encode("Q?", solutions, images), computed_tokens(model)
    scorer = model.incremental("Q?", images=images)
    for length in (1, 2, 3, 4, 2, 4):
        scores = scorer.score([each[:length] for each in solutions])
        assert flat(scores) == pytest.approx(flat(each[:length] for each in expected), abs=1e-4)
    prefix = len(group.prefix.ids)
    assert sum(counts) <= prefix + sum(len(each.ids) - prefix for each in group.rollouts)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3", "gemma3", "qwen3_5"])
@pytest.mark.parametrize("max_memory", [0, 30_000, 100_000, None])
def test_any_sequence_of_calls_is_right_within_the_memory_limit(tiny, family, max_memory):
    model, rng, pool = tiny(family), random.Random(0), [[]]
    scorer = model.incremental("Q?", images=[picture()], max_memory=max_memory, token_budget=90)
    for _ in range(12):
        candidates = [rng.choice(pool)[: rng.randint(0, 6)] + rng.choices(WORDS, k=rng.randint(0, 2)) for _ in range(5)]
        pool += candidates
        scores, expected = scorer.score(candidates), model.score("Q?", candidates, images=[picture()])
        assert list(map(len, scores)) == list(map(len, candidates))
        assert flat(scores) == pytest.approx(flat(expected), abs=1e-4)
        assert scorer.memory <= scorer.max_memory
    assert scorer.memory > 0 or max_memory is not None


def test_a_scorer_forgets_what_earlier_weights_computed(tiny, tmp_path):
    model = tiny("llama")
    scorer = model.incremental("Q?")
    before = scorer.score([["a"]])
    args = PRMTrainingArguments(str(tmp_path), learning_rate=1e-2, lora_rank=2, save_strategy="no", use_cpu=True)
    PRMTrainer(model, args, as_dataset(training_rows(images=lambda _: 0))).train()
    (after,) = scorer.score([["a", "b"]])
    assert after == pytest.approx(model.score("Q?", [["a", "b"]])[0], abs=1e-5)
    assert after[0] != pytest.approx(before[0][0], abs=1e-3)


def test_a_scorer_has_the_limits_of_score(tiny):
    scorer = tiny("llama", max_length=80).incremental("Q?")
    with pytest.raises(InputError, match="candidate 1 is past the limit"):
        scorer.score([["a"], ["a", "b" * 80]])
    first, second = scorer.score([["a"], ["a", "b" * 80]], on_overflow="nan")
    assert first[0] == second[0] and math.isnan(second[1])


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_5", "llava_onevision"])
def test_a_backbone_that_cannot_pack_computes_its_image_once(tiny, family):
    model, passes = tiny(family), []
    model.backbone.get_encoder(modality="image").register_forward_hook(lambda *_: passes.append(1))
    scores = model.score("Q?", [[f"Step {n}.", "So." * n] for n in range(16)], images=[picture()], token_budget=500)
    assert len(scores) == 16 and len(passes) == 1


@pytest.mark.parametrize("family", [*PACKED, "gemma3"])
def test_the_top_k_are_the_start_of_the_full_ranking(tiny, family):
    model, rng, images = tiny(family, max_length=190), random.Random(0), images_for(family)
    problems = [
        Problem("Q?", [rng.choices(WORDS, k=rng.randint(0, 7)) for _ in range(count)], images) for count in (9, 1, 0, 6)
    ]
    for rule in RULES:
        full = model.rank_many(problems, rule=rule, on_overflow="nan")
        for top_k in (0, 1, 3, 8):
            tops = model.rank_many(
                problems, rule=rule, top_k=top_k, on_overflow="nan", token_budget=rng.choice([9, 99])
            )
            for top, whole in zip(tops, full, strict=True):
                assert [(each.index, each.steps) for each in top] == [
                    (each.index, each.steps) for each in whole[:top_k]
                ]
                expected = flat(each.step_scores for each in whole[:top_k])
                assert flat(each.step_scores for each in top) == pytest.approx(expected, abs=1e-4, nan_ok=True)


def test_top_k_computes_fewer_tokens(tiny):
    model = tiny("llama")
    candidates, counts = [[f"{n} and {step}." * 6 for step in range(8)] for n in range(16)], computed_tokens(model)
    best = model.rank("Q?", candidates, rule="min")[0]
    everything = sum(counts)
    assert model.rank("Q?", candidates, rule="min", top_k=1)[0].index == best.index
    assert sum(counts) - everything < 0.7 * everything


@pytest.mark.parametrize("repeats", [1, 30])
def test_top_k_lets_problems_share_passes_and_each_keeps_its_own_picture(tiny, repeats):
    model, candidates = tiny("qwen2_5_vl"), [[f"{n}{step}" * repeats for step in "abc"] for n in range(4)]
    problems, counts = [Problem("Q?", candidates, [picture(n)]) for n in range(20)], computed_tokens(model)
    alone = [model.rank("Q?", candidates, images=each.images, top_k=1)[0] for each in problems]
    passes, tokens = len(counts), sum(counts)
    together = [best for (best,) in model.rank_many(problems, top_k=1)]
    assert len(counts) - passes < passes / 4 and sum(counts) == 2 * tokens
    assert flat(each.step_scores for each in together) == pytest.approx(
        flat(each.step_scores for each in alone), abs=1e-5
    )
    assert len({round(each.score, 5) for each in together}) > 10


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3", "gemma3"])
@pytest.mark.parametrize("max_memory", [0, 30_000, 10**7])
def test_questions_that_come_and_go_in_a_pool_never_see_each_others_pictures(tiny, family, max_memory):
    model, rng, asked = tiny(family), random.Random(0), {}
    pool = IncrementalPool(model, 3, max_memory, token_budget=200)
    for turn in range(10):
        for number in {0, 1, 2} - asked.keys():
            asked[number] = Problem("Q?", [[]], [picture(3 * turn + number)])
            pool.add(number, asked[number])
        for number in (chosen := rng.sample(range(3), rng.randint(1, 3))):
            grown = [rng.choice(asked[number].steps) + rng.choices(WORDS, k=rng.randint(0, 1)) for _ in range(3)]
            asked[number] = replace(asked[number], candidates=grown)
        problems = {number: asked[number] for number in chosen}
        for found, expected in zip(pool.score(problems, "error"), model.score_many(problems.values()), strict=True):
            assert flat(found) == pytest.approx(flat(expected), abs=1e-5)
        assert pool.memory <= 3 * max_memory
        if turn % 2:
            pool.remove(chosen[0])
            del asked[chosen[0]]


def test_a_question_that_leaves_a_pool_makes_room(tiny):
    pool, sizes = tiny("llama").incremental_pool(), set()
    for number in range(10):
        pool.add(number, problem := Problem("Q?", [["a", "b"]]))
        pool.score({number: problem}, "error")
        pool.remove(number)
        sizes.add(pool.memory)
    assert len(sizes) == 1


def test_a_pool_holds_as_many_questions_as_it_has_room_for(tiny):
    model, problem = tiny("llama"), Problem("Q?", [["a" * 40]])
    (scorer := model.incremental("Q?")).score(problem.steps)
    pool, problems = IncrementalPool(model, 4, scorer.memory), dict.fromkeys(range(4), problem)
    for number in problems:
        pool.add(number, problem)
    first, counts = pool.score(problems, "error"), computed_tokens(model)
    assert pool.score(problems, "error") == first and not counts


@pytest.mark.parametrize("memory", [30_000, 250_000])
def test_top_k_computes_each_picture_once_in_a_small_cache(tiny, memory, monkeypatch):
    model, candidates, pictures = tiny("internvl"), [[f"{n}{step}" * 12 for step in "abc"] for n in range(4)], []
    problems = [Problem("Q?", candidates, [picture(n)]) for n in range(6)]
    expected = [each[0].index for each in model.rank_many(problems)]
    monkeypatch.setattr("hf_bis.modeling.engine.top_k.default_cache_memory", lambda _: memory)
    model.backbone.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: pictures.append(int((ids[0] == model.backbone.config.image_token_id).sum()))
    )
    assert [each[0].index for each in model.rank_many(problems, top_k=1)] == expected
    in_rounds = sum(pictures)
    list(model.score_many(problems))
    assert sum(pictures) == 2 * in_rounds


def test_top_k_counts_a_long_question_once_where_it_is_tokenised_with_the_steps(tiny):
    model = tiny("llama", preset="rlhflow")
    counts = computed_tokens(model)
    model.rank("Why? " * 80, [["a"], ["b"], ["c"]], top_k=1)
    assert len(counts) == 1
