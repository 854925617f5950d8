import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from datasets import Dataset

from benchmarks.plain_model import batch_inputs
from hf_bis import InputError, Problem, ProcessRewardModel
from tests.samples import as_dataset, flat, picture, training_rows

CANDIDATES = [["One.", "Two."], "Three.\n\n\nFour.\r\n\r\nFive.", []]


def scores_of(model):
    return flat(model.score("Q?", CANDIDATES, images=[picture()] if model.prompt_format.takes_images else None))


def test_rank_sorts_scores_and_puts_the_empty_candidate_last(tiny, tmp_path):
    model = tiny("qwen2_5_vl")
    picture().save(tmp_path / "a.png")
    scores = model.score("Q?", CANDIDATES, images=[picture()])
    assert list(map(len, scores)) == [2, 3, 0]
    ranking = model.rank("Q?", CANDIDATES, images=[tmp_path / "a.png"])
    assert [each.step_scores for each in sorted(ranking, key=lambda each: each.index)] == scores
    assert ranking[0].score == pytest.approx(max(sum(each) / len(each) for each in scores[:2]))
    assert (ranking[-1].index, ranking[-1].score) == (2, -math.inf)
    assert len(model.rank("Q?", CANDIDATES, top_k=1)) == 1
    assert [each.index for each in model.rank("Q?", ["same"] * 5, token_budget=1)] == [0, 1, 2, 3, 4]
    assert model.rank("Q?", []) == []


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "internvl", "idefics3", "llama", "gemma3"])
def test_saved_model_gives_the_same_scores_and_is_a_stock_backbone(tiny, family, tmp_path):
    model = tiny(family)
    model.save_pretrained(tmp_path)
    assert scores_of(ProcessRewardModel.from_pretrained(tmp_path, dtype="float32")) == pytest.approx(
        scores_of(model), abs=1e-5
    )
    auto = transformers.AutoModelForCausalLM if family == "llama" else transformers.AutoModelForImageTextToText
    stock, report = auto.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert stock.config.get_text_config()._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("qwen2_5_vl", {"max_pixels": 56 * 56}),
        ("internvl", {"max_patches": 1}),
    ],
)
def test_processor_settings_take_effect_and_are_saved(tiny, tmp_path, family, options):
    def image_tokens(model):
        return len(model.prompt_format.encode("", [], [picture(0, (400, 200))]).prefix.ids)

    model = tiny(family, processor_kwargs=options)
    model.save_pretrained(tmp_path)
    assert (
        image_tokens(ProcessRewardModel.from_pretrained(tmp_path)) == image_tokens(model) < image_tokens(tiny(family))
    )


def test_a_processor_setting_that_would_do_nothing_is_refused(tiny):
    with pytest.raises(InputError, match="no setting 'max_patches'"):
        tiny("qwen2_5_vl", processor_kwargs={"max_patches": 2})


def test_a_padded_vocabulary_does_not_shrink_and_a_full_one_grows(tiny):
    assert tiny("qwen2_5_vl").backbone.get_input_embeddings().num_embeddings == 320
    model = tiny("idefics3")
    assert model.backbone.get_input_embeddings().num_embeddings == model.settings.marker_id + 1


def test_from_pretrained_refuses_a_bare_backbone_and_a_later_format(backbone_folder, tiny, tmp_path):
    with pytest.raises(InputError, match="from_backbone"):
        ProcessRewardModel.from_pretrained(backbone_folder("llama"))
    with pytest.raises(InputError, match="from_backbone"):
        ProcessRewardModel.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    tiny("llama").save_pretrained(tmp_path)
    path = tmp_path / "prm_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    with pytest.raises(InputError, match="Upgrade hf_bis"):
        ProcessRewardModel.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [({"model_type": "mystery"}, "remote code"), ({"model_type": "mllama"}, "mllama"), ({"model_type": "t5"}, "t5")],
)
def test_unsuitable_backbones_are_refused_by_name(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        ProcessRewardModel.from_backbone(tmp_path)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "internvl", "idefics3", "llama"])
def test_adapter_is_small_and_reloads_and_merges(tiny, family, tmp_path):
    model = tiny(family)
    before = scores_of(model)
    model.save_pretrained(tmp_path)
    full_size = (tmp_path / "model.safetensors").stat().st_size
    model.add_lora(2)
    with torch.no_grad():
        for parameter in model.backbone.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    expected = scores_of(model)
    assert expected != pytest.approx(before, abs=1e-3)
    model.save_pretrained(tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    assert (tmp_path / "adapter_model.safetensors").stat().st_size < full_size / 10
    loaded = ProcessRewardModel.from_pretrained(tmp_path, dtype="float32")
    assert scores_of(loaded) == pytest.approx(expected, abs=1e-5)
    loaded.merge_lora().save_pretrained(tmp_path)
    assert not (tmp_path / "adapter_config.json").exists()
    assert scores_of(ProcessRewardModel.from_pretrained(tmp_path, dtype="float32")) == pytest.approx(expected, abs=1e-4)


def test_a_failure_is_raised_with_the_row_and_never_scored(tiny):
    model = tiny("qwen2_5_vl")
    with pytest.raises(FileNotFoundError, match=r"Problem p7: Image nowhere\.png"):
        list(model.score_many([Problem("Q?", ["a"]), Problem("Q?", ["a"], ["nowhere.png"], id="p7")]))
    model.backbone.lm_head.weight.data.fill_(math.nan)
    with pytest.raises(InputError, match=r"Problem p8: .* not finite"):
        list(model.score_many([Problem("Q?", ["a"], id="p8")]))


@pytest.mark.parametrize("batched", [False, True])
def test_scores_as_a_column(tiny, batched):
    model, rows = tiny("internvl"), training_rows()
    scored = as_dataset(rows).map(model.add_scores, batched=batched)
    expected = [model.score(row["question"], [row["steps"]], images=row["images"])[0] for row in rows]
    assert flat(scored["step_scores"]) == pytest.approx(flat(expected), abs=1e-4)
    one_image = Dataset.from_list([{"question": "Q?", "steps": ["a"], "image": rows[0]["images"][0]}])
    assert (
        one_image.map(model.add_scores, batched=batched)[0]["step_scores"]
        == model.score("Q?", ["a"], images=rows[0]["images"])[0]
    )
    with pytest.raises(InputError, match="'photo' seems to hold images"):
        one_image.rename_column("image", "photo").map(model.add_scores, batched=batched)
    several = Dataset.from_list([{"question": "Q?", "candidates": ["a\n\nb", "c"]}]).map(
        model.add_scores, batched=batched
    )
    assert several[0]["step_scores"] == model.score("Q?", ["a\n\nb", "c"])


@pytest.mark.parametrize("family", ["gemma2", "qwen2_5_vl", "gemma4"])
def test_hidden_states_are_the_heads_inputs(tiny, family):
    model, problem = tiny(family), Problem("Q?", [["One.", "Two."], ["Three."]], [picture()] * (family != "gemma2"))
    (states,) = model.hidden_states([problem])
    for steps, found in zip(problem.steps, states, strict=True):
        inputs = batch_inputs(model, [("Q?", steps, problem.images)])
        hidden = model.backbone.base_model(**inputs).last_hidden_state[inputs.input_ids == model.settings.marker_id]
        assert found == pytest.approx(hidden.detach().numpy(), abs=1e-4)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "llama", "gemma3"])
def test_threads_get_the_results_of_one(tiny, family):
    model, images = tiny(family).add_lora(2, dropout=0.5), [picture()] * (family != "llama")
    for name, parameter in model.backbone.named_parameters():
        parameter.data += 0.1 * ("lora_B" in name)
    model.backbone.train()
    shared = model.incremental("Q?", images=images)

    def work(number):
        candidates = [[f"Step {number}.", "So " * each] for each in range(number % 4 + 2)]
        return [
            lambda: flat(model.score("Q?", candidates, images=images, token_budget=60)),
            lambda: flat(flat(next(model.hidden_states([Problem("Q?", candidates, images)])))),
            lambda: model.rank("Q?", candidates, images=images, top_k=1, token_budget=20)[0].step_scores,
            lambda: flat(shared.score(candidates)),
        ][number % 4]()

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(work, range(48)))
    assert flat(together) == pytest.approx(flat(map(work, range(48))), abs=1e-4)
    assert model.backbone.training


def test_the_backbone_still_generates_as_it_did(tiny, backbone_folder):
    model = tiny("qwen2_5_vl")
    stock = transformers.AutoModelForImageTextToText.from_pretrained(backbone_folder("qwen2_5_vl"))
    inputs = model.processor(
        text="<|vision_start|><|image_pad|><|vision_end|>Q?", images=picture(), return_tensors="pt"
    )
    assert torch.equal(*(each.generate(**inputs, max_new_tokens=4) for each in (model.backbone, stock)))


@pytest.mark.parametrize("adapter", [False, True])
def test_from_backbone_keeps_all_of_a_saved_model(tiny, adapter, tmp_path):
    model = tiny("internvl", max_length=500)
    model.settings.threshold, model.settings.images_in, model.settings.step_separator = 0.2, "assistant", " | "
    (model.add_lora(2) if adapter else model).save_pretrained(tmp_path)
    again = ProcessRewardModel.from_backbone(tmp_path, dtype="float32")
    assert again.settings == model.settings
    assert scores_of(again) == pytest.approx(scores_of(model), abs=1e-5)


@pytest.mark.parametrize(
    ("family", "published", "own", "paper_tokens"),
    [
        ("qwen2_5_vl", {"max_pixels": 12_845_056}, {"max_pixels": 10**6}, 256),
        ("internvl", {"max_patches": 12}, {"max_patches": 12}, 28),
    ],
)
def test_images_default_to_the_papers_resolution(backbone_folder, family, published, own, paper_tokens, tmp_path):
    def image_tokens(model):
        ids = model.prompt_format.encode_prefix("", [picture(0, (1200, 1600))]).ids
        return (ids == model.backbone.config.image_token_id).sum()

    folder = shutil.copytree(backbone_folder(family), tmp_path / "backbone")
    config = json.loads((folder / "processor_config.json").read_bytes())
    config["image_processor"] |= published
    (folder / "processor_config.json").write_text(json.dumps(config))
    model, larger = (ProcessRewardModel.from_backbone(folder, processor_kwargs=each) for each in (None, own))
    assert 0.9 * paper_tokens < image_tokens(model) <= paper_tokens < image_tokens(larger)
    for each in (model, larger):
        each.save_pretrained(tmp_path / "saved")
        assert image_tokens(ProcessRewardModel.from_backbone(tmp_path / "saved")) == image_tokens(each)


def test_running_out_of_memory_names_the_budget(tiny):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    model = tiny("llama")
    model.backbone.model.layers[0].register_forward_pre_hook(fail)
    with pytest.raises(torch.OutOfMemoryError, match=r"Lower token_budget \(--token-budget\), which is 2048") as caught:
        model.score("Q?", ["a"])
    assert isinstance(caught.value, InputError)
    with pytest.raises(InputError, match="--max-length"):
        model.score("Q?", ["a"], token_budget=5)
