import pytest
import torch

from benchmarks.plain_model import plain_scores
from hf_bis import PRMTrainer, PRMTrainingArguments, Problem, ProcessRewardModel, Prompt, load_policy
from hf_bis.modeling.engine.packing import make_packs
from tests.samples import as_dataset, flat, picture, training_rows

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
paper_families = pytest.mark.parametrize("family", ["qwen2_5_vl", "internvl"])
PROBLEM = Problem("Q?", [["Same start.", f"Then {number} " * number] for number in range(1, 9)], [picture()])


@pytest.mark.parametrize("family", ["qwen2_5_vl", "internvl", "qwen3_5", "gemma3"])
def test_float32_scores_equal_plain(tiny, family):
    model = tiny(family, device_map="cuda")
    (scores,) = model.score_many([PROBLEM], token_budget=150)
    assert flat(scores) == pytest.approx(flat(plain_scores(model, PROBLEM, 1)), abs=2e-3)


@paper_families
def test_the_fused_kernel_equals_portable_attention(tiny, family):
    results = []
    for attention in ("portable", "varlen"):
        model = tiny(family, device_map="cuda", dtype=torch.bfloat16, attention=attention)
        group = model.prompt_format.encode(PROBLEM.question, PROBLEM.steps, PROBLEM.images)
        (pack,) = make_packs([group], model.engine.family, 10**5)
        model.engine(model.backbone, pack).diff().sum().backward()
        gradient = torch.cat([p.grad.flatten().float() for p in model.backbone.parameters() if p.grad is not None])
        results.append((flat(next(model.score_many([PROBLEM], token_budget=150))), gradient))
    assert results[1][0] == pytest.approx(results[0][0], abs=0.02)
    assert torch.cosine_similarity(results[0][1], results[1][1], dim=0) > 0.99


@paper_families
def test_incremental_and_top_k_agree_with_whole_scoring(tiny, family):
    model = tiny(family, device_map="cuda", dtype=torch.bfloat16)
    (whole,) = model.score_many([PROBLEM])
    scorer = model.incremental(PROBLEM.question, images=PROBLEM.images)
    scorer.score([each[:1] for each in PROBLEM.steps])
    assert flat(scorer.score(PROBLEM.steps)) == pytest.approx(flat(whole), abs=0.02)
    (best,) = model.rank_many([PROBLEM], rule="min", top_k=1, token_budget=40)[0]
    assert best.score == pytest.approx(max(map(min, whole)), abs=0.02)


@paper_families
@pytest.mark.parametrize(
    ("loading", "lora_rank"),
    [({}, None), ({}, 4), ({"attention": "portable"}, 4), ({"load_in_4bit": True}, 4)],
    ids=str,
)
def test_training_with_the_gpu_defaults(tiny, family, loading, lora_rank, tmp_path):
    if "load_in_4bit" in loading:
        pytest.importorskip("bitsandbytes")
    model, rows = tiny(family, dtype=torch.bfloat16, **loading), as_dataset(training_rows())
    args = PRMTrainingArguments(str(tmp_path), learning_rate=3e-3, max_steps=20, lora_rank=lora_rank)
    assert args.bf16 and args.activation_checkpointing is None and args.optim == "adamw_torch_fused"
    trainer = PRMTrainer(model, args, rows, rows)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before
    trainer.save_model()
    (loaded,), (trained,) = (
        ProcessRewardModel.from_pretrained(tmp_path).score_many([PROBLEM]),
        model.score_many([PROBLEM]),
    )
    assert flat(loaded) == pytest.approx(flat(trained), abs=0.05)


@paper_families
def test_the_local_policy_draws_what_it_does_on_a_cpu(backbone_folder, family):
    prompts = [Prompt("Q?", [picture()], steps, n=4) for steps in ([], ["One."])]
    policies = (
        load_policy(backbone_folder(family), max_new_tokens=4, dtype="float32", device_map=each)
        for each in ("cpu", "cuda")
    )
    on_cpu, on_gpu = (flat(policy.complete(prompts)) for policy in policies)
    # Rounding can tip a draw now and then.
    assert sum(first == second for first, second in zip(on_cpu, on_gpu, strict=True)) >= 6
