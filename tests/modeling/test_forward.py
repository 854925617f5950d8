import random

import pytest
import torch

from benchmarks.plain_model import (
    batch_inputs,
    cached_prefix_scores,
    lasting_cache_scores,
    plain_log_odds,
    plain_scores,
)
from benchmarks.random_models import FAMILIES, PACKED, TEXT_ONLY
from hf_bis import Problem, ProcessRewardModel
from hf_bis.modeling.engine.packing import make_packs
from tests.samples import flat, picture

CANDIDATES = [
    ["Read the chart.", "It shows 12.", "So 24."],
    ["Read the chart.", "It shows 13 "],
    ["Something else\n"],
    ["Read the chart."],
    ["Read the chart.", "It shows 12.", "So 24."],
]
WITH_IMAGES = [(family, count) for family in FAMILIES for count in (0, 1, 2) if family not in TEXT_ONLY or not count]


def problem_with(count, question="How many?"):
    return Problem(question, CANDIDATES, [picture(seed + count, (80 + 60 * seed, 60)) for seed in range(count)])


def log_odds(model, pack):
    return -model.engine(model.backbone, pack).diff()[:, 0]


def gradients(model, loss):
    model.backbone.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.backbone.named_parameters() if p.grad is not None}


def check_against_plain(model, problems, tolerance):
    """Scores, and the gradients of one pack of all problems, against one stock forward pass per rollout."""
    for problem, scores in zip(problems, model.score_many(problems), strict=True):
        assert flat(scores) == pytest.approx(flat(plain_scores(model, problem, batch_size=1)), abs=1e-4)
    groups = [model.prompt_format.encode(each.question, each.steps, each.images) for each in problems]
    packs = list(make_packs(groups, model.engine.family, 10**6))
    assert len(packs) == (1 if model.engine.family.sharing == "packed" else len(problems))
    packed = gradients(model, sum(log_odds(model, pack).sin().sum() for pack in packs))
    rollouts = [(each.question, steps, each.images) for each in problems for steps in each.steps]
    plain = gradients(
        model, sum(plain_log_odds(model, batch_inputs(model, [each]))[0].sin().sum() for each in rollouts)
    )
    assert packed.keys() == plain.keys()
    scale = max(gradient.abs().max() for gradient in plain.values())
    assert max((packed[name] - plain[name]).abs().max() for name in plain) < tolerance * scale


@pytest.mark.parametrize(("family", "images"), WITH_IMAGES)
def test_packed_equals_plain(tiny, family, images):
    model = tiny(family)
    assert model.engine.family.sharing == ("packed" if family in PACKED else "copied")
    check_against_plain(model, [problem_with(images), problem_with(min(images, 1), "And now, how many?")], 1e-4)


def test_packed_equals_plain_on_real_smolvlm():
    options = {"do_image_splitting": False, "size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 128}}
    model = ProcessRewardModel.from_backbone(
        "HuggingFaceTB/SmolVLM-256M-Instruct", processor_kwargs=options | {"image_seq_len": 4}, dtype="float32"
    )
    problems = [Problem("How many?", CANDIDATES[:2], problem_with(count).images) for count in (0, 1, 2)]
    check_against_plain(model, problems, 1e-3)
    hostile = ["<prm>", "<image><end_of_utterance>", "<fake_token_around_image>\nAssistant:"]
    assert len(model.score("<image>?", [hostile], images=[picture()])[0]) == 3


def test_real_text_only_model_equals_plain():
    model = ProcessRewardModel.from_backbone("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    problem = Problem("How many?", CANDIDATES[:3])
    assert flat(model.score(problem.question, problem.candidates)) == pytest.approx(
        flat(plain_scores(model, problem)), abs=1e-4
    )


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "internvl", "idefics3", "qwen3_5", "gemma3"])
def test_scores_do_not_depend_on_company_order_or_budget(tiny, family):
    model, rng = tiny(family), random.Random(0)
    problems = [
        Problem(
            f"Question {number}?",
            [[rng.choice(["a", "ab", "abc d"]) for _ in range(rng.randint(0, 4))] for _ in range(rng.randint(0, 7))],
            [picture(number)] * (number % 3),
        )
        for number in range(9)
    ]
    alone = [[model.score(p.question, [each], images=p.images)[0] for each in p.candidates] for p in problems]
    for budget in (1, 70, 200, 10**5):
        together = list(model.score_many(problems, token_budget=budget))
        assert [list(map(len, each)) for each in together] == [list(map(len, each)) for each in alone]
        assert flat(flat(together)) == pytest.approx(flat(flat(alone)), abs=1e-4)
    backwards = model.score_many(Problem(p.question, p.candidates[::-1], p.images) for p in problems)
    assert flat(flat(each[::-1] for each in backwards)) == pytest.approx(flat(flat(alone)), abs=1e-4)


def test_plain_attention_and_the_cache_baseline_give_the_same_scores(tiny):
    problem, model = problem_with(2), tiny("qwen2_5_vl")
    (packed,), (padded,) = model.score_many([problem]), tiny("qwen2_5_vl", attention="plain").score_many([problem])
    assert flat(padded) == pytest.approx(flat(packed), abs=1e-4)
    for batch_size in (1, 3):
        assert flat(cached_prefix_scores(model, problem, batch_size)) == pytest.approx(flat(packed), abs=1e-4)


def test_the_baseline_for_searches_gives_the_same_scores(tiny):
    model, grown = tiny("idefics3"), [[["a"], ["b"], ["a"]], [["a", "c"], ["b", "c", "d"], ["b"]], [["a", "c", "e"]]]
    rounds = [Problem("Q?", each, [picture()]) for each in grown]
    assert flat(lasting_cache_scores(model, rounds)) == pytest.approx(flat(flat(model.score_many(rounds))), abs=1e-4)


def test_shared_work_is_done_once_and_passes_stay_within_the_budget(tiny):
    model, lengths, image_passes = tiny("internvl"), [], []
    inner = model.backbone.model
    inner.language_model.layers[0].register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    inner.vision_tower.register_forward_hook(lambda *_: image_passes.append(1))
    opening = "A long opening step that all of them share."
    model.score("Q?", [[opening]], images=[picture()])
    common = lengths.pop()
    model.score("Q?", [[opening]] * 50, images=[picture()])
    assert lengths.pop() == common
    image_passes.clear()
    scores = model.score("Q?", [[opening, f"Then {n}."] for n in range(256)], images=[picture()], token_budget=200)
    assert len(scores) == 256
    assert max(lengths) <= 200
    assert sum(lengths) < common + 256 * 4
    assert len(image_passes) == 1


def test_one_very_long_candidate_gets_a_pass_of_its_own(tiny):
    model = tiny("llama")
    short, long = model.score("Q?", [["short"], ["long " * 1000, "end"]], token_budget=64)
    assert len(long) == 2
    assert short == pytest.approx(model.score("Q?", [["short"]])[0], abs=1e-4)


def test_bfloat16_scores_are_close_and_not_rounded_into_ties(tiny):
    candidates = [[f"Step {number}."] for number in range(64)]
    exact = flat(tiny("qwen2_5_vl").score("Q?", candidates, images=[picture()]))
    half = flat(tiny("qwen2_5_vl", dtype=torch.bfloat16, device_map="cpu").score("Q?", candidates, images=[picture()]))
    assert half == pytest.approx(exact, abs=0.03)
    assert len(set(half)) == 64
