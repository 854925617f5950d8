import copy
import json

import pytest
import torch
from peft import AutoPeftModel, LoraConfig, PromptTuningConfig

from benchmarks.plain_model import batch_inputs, plain_scores
from hf_bis import InputError, Problem, ProcessRewardModel
from tests.samples import flat, picture

PROBLEM = Problem("Q?", [[f"Step {number}."] for number in range(64)])


def scores_of(model):
    return torch.tensor(flat(model.score(PROBLEM.question, PROBLEM.candidates)), dtype=torch.float64)


def nudged(model, size=0.05):
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.backbone.parameters():
            if parameter.requires_grad:
                parameter.add_(size * torch.randn_like(parameter))
    return model


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_an_adapter_on_tied_embeddings_keeps_the_float32_head(tiny, family, tmp_path):
    model = nudged(tiny(family, dtype=torch.bfloat16).add_lora(2))
    model.save_pretrained(tmp_path)
    for each in (model, ProcessRewardModel.from_pretrained(tmp_path, dtype=torch.bfloat16)):
        assert len(set(scores_of(each).tolist())) == 64


def test_an_offloaded_head_is_still_float32(tiny, tmp_path):
    model = tiny("qwen2_5_vl", dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "model")
    placement = {"device_map": {"model": "cpu", "lm_head": "disk"}, "offload_folder": tmp_path / "offload"}
    spread = ProcessRewardModel.from_pretrained(tmp_path / "model", dtype=torch.bfloat16, **placement)
    assert spread.backbone.lm_head.weight.is_meta
    assert torch.equal(scores_of(spread), scores_of(model))


def test_merging_on_a_bfloat16_base_keeps_a_small_change(tiny, tmp_path):
    model = tiny("llama", dtype=torch.bfloat16).add_lora(4)
    base = scores_of(copy.deepcopy(model).to(torch.float32))
    change = scores_of(copy.deepcopy(nudged(model, 1e-4)).to(torch.float32)) - base
    model.merge_lora().save_pretrained(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hf_bis.modeling.backbones.loading.has_bfloat16_gpu", lambda: True)
        loaded = ProcessRewardModel.from_pretrained(tmp_path)
    for merged in (model, loaded):
        assert (scores_of(merged) - base - change).norm() < 0.01 * change.norm()


@pytest.mark.parametrize("family", ["llama", "qwen2_5_vl", "idefics3"])
def test_a_four_bit_base_is_recorded_and_merges_without_rounding_again(tiny, family, tmp_path, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    model = nudged(tiny(family, load_in_4bit=True).add_lora(2))
    quantized = [name for name, module in model.backbone.named_modules() if "4bit" in type(module).__name__]
    assert quantized and not any(part in name for name in quantized for part in ("vis", "connector", "lm_head"))
    model.save_pretrained(tmp_path / "adapter")
    assert json.loads((tmp_path / "adapter" / "prm_config.json").read_bytes())["quantization"]["load_in_4bit"]
    expected, loaded = scores_of(model), ProcessRewardModel.from_pretrained(tmp_path / "adapter", dtype="float32")
    torch.testing.assert_close(scores_of(loaded), expected)
    on_the_full_base = ProcessRewardModel.from_pretrained(tmp_path / "adapter", load_in_4bit=False)
    assert (scores_of(on_the_full_base) - expected).abs().max() > 1e-3
    loaded.merge_lora().save_pretrained(tmp_path / "merged")
    merged = ProcessRewardModel.from_pretrained(tmp_path / "merged")
    assert merged.settings.quantization is None
    torch.testing.assert_close(scores_of(merged), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "idefics3", "qwen2_5_vl"])
def test_stock_peft_loads_an_adapter_even_on_a_grown_vocabulary(tiny, family, tmp_path):
    model = nudged(tiny(family).add_lora(2))
    model.save_pretrained(tmp_path)
    inputs, settings = batch_inputs(model, [("Q?", ["Step 0."], [])]), model.settings
    logits = AutoPeftModel.from_pretrained(str(tmp_path))(**inputs).logits[0, -1, [settings.yes_id, settings.no_id]]
    assert logits.softmax(0)[0].item() == pytest.approx(scores_of(model)[0].item(), abs=1e-5)


@pytest.mark.parametrize("family", ["llama", "internvl", "gemma4"])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["up_proj", "o_proj"], "task_type": "CAUSAL_LM", "exclude_modules": r".*vision.*"},
        {"target_modules": "all-linear", "use_dora": True},
        {"modules_to_save": ["lm_head", "embed_tokens"]},
    ],
    ids=str,
)
def test_any_lora_config_scores_as_a_plain_pass_and_reloads(tiny, family, options, tmp_path):
    config = LoraConfig(r=2, **options)
    model = nudged(tiny(family).add_adapter(config))
    assert config == LoraConfig(r=2, **options)
    problem = Problem("Q?", [["a", "b"]], [picture()] * (family != "llama"))
    expected = flat(plain_scores(model, problem))
    model.save_pretrained(tmp_path)
    loaded = ProcessRewardModel.from_pretrained(tmp_path, dtype="float32")
    for each in (model, loaded):
        assert flat(next(each.score_many([problem]))) == pytest.approx(expected, abs=1e-4)
    loaded.merge_lora().save_pretrained(tmp_path)
    merged = ProcessRewardModel.from_pretrained(tmp_path)
    assert flat(next(merged.score_many([problem]))) == pytest.approx(expected, abs=1e-4)


def test_adapters_that_would_not_score_are_refused(tiny):
    with pytest.raises(InputError, match="LoraConfig"):
        tiny("llama").add_adapter(PromptTuningConfig(num_virtual_tokens=2))
    with pytest.raises(InputError, match="list both"):
        tiny("llama").add_adapter(LoraConfig(modules_to_save=["lm_head"]))
    with pytest.raises(InputError, match="modules_to_save"):
        tiny("llama").add_adapter(LoraConfig(target_modules=["lm_head"]))
