import json
import math
import os
import pickle
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_bis import InputError, PRMTrainer, PRMTrainingArguments, ProcessRewardModel
from hf_bis.modeling.presets import PRESETS
from tests.modeling.published import CANDIDATES, PUBLISHED, QUESTION, write_published
from tests.samples import as_dataset, flat, picture, training_rows, write_jsonl

QWEN, SKYWORK, RLHFLOW = (next(each for each in PUBLISHED if each.startswith(name)) for name in ("Qwen", "Sky", "RLH"))
each_model = pytest.mark.parametrize("repo_id", PUBLISHED, ids=lambda name: name.partition("/")[2])


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """From a Hub id to its stand-in's folder and its recipe."""
    root = tmp_path_factory.mktemp("published")
    return {name: (root / name, write_published(name, root / name)) for name in PUBLISHED}


def opened(published, repo_id, **options):
    return ProcessRewardModel.from_pretrained(published[repo_id][0], preset=PUBLISHED[repo_id][0], **options)


def images_for(repo_id, count=1):
    return [picture(seed, (150, 75)) for seed in range(count * (PUBLISHED[repo_id][0] in ("visualprm", "mm-prm")))]


@each_model
@pytest.mark.parametrize("count", [0, 1, 2])
def test_scores_equal_the_published_recipe_however_they_are_computed(published, repo_id, count):
    model, images = opened(published, repo_id), images_for(repo_id, count)
    expected = [published[repo_id][1](QUESTION, steps, images).tolist() for steps in CANDIDATES]
    assert max(flat(expected)) - min(flat(expected)) > 0.01
    growing = model.incremental(QUESTION, images=images)
    for found in (
        model.score(QUESTION, CANDIDATES, images=images),
        model.score(QUESTION, CANDIDATES, images=images, token_budget=16),
        opened(published, repo_id, attention="plain").score(QUESTION, CANDIDATES, images=images),
        [growing.score([each[:1]]) and growing.score([each])[0] for each in CANDIDATES],
    ):
        assert flat(found) == pytest.approx(flat(expected), abs=1e-4)
    (best,) = model.rank(QUESTION, CANDIDATES, images=images, rule="min", top_k=1, token_budget=60)
    assert best.score == pytest.approx(max(map(min, expected)), abs=1e-4)


@each_model
def test_text_stays_text_and_long_solutions_lose_whole_steps(published, repo_id):
    model = pickle.loads(pickle.dumps(opened(published, repo_id)))
    tokenizer = getattr(model.processor, "tokenizer", model.processor)
    controls = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    hostile = "".join(tokenizer.convert_ids_to_tokens(sorted(controls)))
    tame, wild = (model.prompt_format.encode(text, [[text, text]], []).rollouts[0] for text in ("a", hostile))
    assert [each for each in wild.ids if each in controls] == [each for each in tame.ids if each in controls]
    whole, model.settings.max_length = model.score("a", [["a", "a"]])[0], int(tame.markers[0]) + 1
    (first, second), (huge,), empty = model.score("a", [["a", "a"], ["b" * 10**7], []], on_overflow="nan")
    assert (first, math.isnan(second), math.isnan(huge), empty) == (pytest.approx(whole[0], abs=1e-5), True, True, [])


def test_math_shepherds_steps_are_numbered_unless_they_are(published):
    model = opened(published, "peiyi9979/math-shepherd-mistral-7b-prm")
    bare, numbered = model.score("Q?", [["One.", "Two."], ["Step 1: One.", "Step 2: Two."]])
    assert bare == pytest.approx(numbered)


@each_model
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_each_trains_further_and_reloads(published, repo_id, lora_rank, tmp_path):
    model, images = opened(published, repo_id), images_for(repo_id)
    before, own = flat(model.score(QUESTION, CANDIDATES, images=images)), model.head.own_weights()
    arguments = PRMTrainingArguments(str(tmp_path), lora_rank=lora_rank, learning_rate=1e-2, save_strategy="no")
    trainer = PRMTrainer(model, arguments, as_dataset(training_rows(2, 2, images=lambda _: len(images))))
    trainer.train()
    trainer.save_model()
    after = flat(model.score(QUESTION, CANDIDATES, images=images))
    assert after != pytest.approx(before, abs=1e-4)
    assert not any(torch.equal(own[name], each) for name, each in model.head.own_weights().items())
    loaded = ProcessRewardModel.from_pretrained(tmp_path)
    assert flat(loaded.score(QUESTION, CANDIDATES, images=images)) == pytest.approx(after, abs=1e-5)
    if lora_rank:
        assert flat(loaded.merge_lora().score(QUESTION, CANDIDATES, images=images)) == pytest.approx(after, abs=1e-4)
    elif not images:
        _, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
        assert not any(report.values()) and "auto_map" not in (tmp_path / "config.json").read_text()


def test_each_is_known_by_its_hub_id(published, hub):
    for name, (folder, _) in published.items():
        hub.put(f"models/{name}", {path.name: path.read_bytes() for path in folder.iterdir()})
    code = f"""
        import json, hf_bis
        models = map(hf_bis.ProcessRewardModel.from_pretrained, {list(published)!r})
        print(json.dumps([each.score({QUESTION!r}, {CANDIDATES[:1]!r})[0] for each in models]))
        hf_bis.ProcessRewardModel.from_pretrained({QWEN!r}).push_to_hub("me/copy")
        assert hf_bis.ProcessRewardModel.from_pretrained("me/copy").settings.head == "two-layer"
    """
    expected = [recipe(QUESTION, CANDIDATES[0], []).tolist() for _, recipe in published.values()]
    assert flat(json.loads(hub.run(code).stdout.splitlines()[0])) == pytest.approx(flat(expected), abs=1e-4)
    assert b"`two-layer` head" in hub.files("models/me/copy")["README.md"]


@each_model
def test_a_local_copy_is_known_by_its_config_or_else_refused_with_the_list(published, repo_id):
    folder, preset = published[repo_id][0], PUBLISHED[repo_id][0]
    if preset in ("visualprm", "qwen-math", "mm-prm"):
        # MM-PRM's files are like those that the BIS authors' code writes.
        expected = "marker" if preset == "mm-prm" else preset
        assert ProcessRewardModel.from_pretrained(folder).settings.prompt_format == expected
    else:
        with pytest.raises(InputError, match=", ".join(PRESETS)):
            ProcessRewardModel.from_pretrained(folder)


def test_a_preset_that_does_not_fit_is_refused(published, saved_model):
    for folder, preset, words in [
        (published[RLHFLOW][0], "qwen-math", "lacks the weight score.0.weight"),
        (published[RLHFLOW][0], "mm-prm", "lacks the token <prm>"),
        (published[RLHFLOW][0], "llama", "choose one of"),
        (published[QWEN][0], "rlhflow", "format qwen-math"),
        (published[SKYWORK][0], "rlhflow", "only the preset skywork"),
        (saved_model, "visualprm", "format marker"),
    ]:
        with pytest.raises(InputError, match=words):
            ProcessRewardModel.from_pretrained(folder, preset=preset)
    with pytest.raises(InputError, match="throw away"):
        ProcessRewardModel.from_backbone(published[QWEN][0], head="beta-binomial")


def test_a_pickle_that_holds_more_than_tensors_is_refused(published, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = shutil.copytree(published[SKYWORK][0], tmp_path / "model")
    torch.save({"v_head.summary.weight": Trap()}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="read the weights"):
        ProcessRewardModel.from_pretrained(folder, preset="skywork")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3", "gemma3", "llama"])
def test_any_backbone_starts_in_any_format(tiny, family, preset, tmp_path):
    model = tiny(family, preset=preset)
    images = [picture()] * (family != "llama" and preset not in ("math-shepherd", "skywork"))
    expected = flat(tiny(family, preset=preset, attention="plain").score(QUESTION, CANDIDATES, images=images))
    model.save_pretrained(tmp_path)
    for each in (model, ProcessRewardModel.from_pretrained(tmp_path)):
        assert flat(each.score(QUESTION, CANDIDATES, images=images)) == pytest.approx(expected, abs=1e-4)


def test_the_commands_take_a_preset(cli, published, backbone_folder, tmp_path):
    rows = [{name: row[name] for name in ("question", "steps", "mc_scores")} for row in training_rows(2, 2)]
    data = write_jsonl(tmp_path / "rollouts.jsonl", rows)
    words = ["train", "--backbone", backbone_folder("llama"), "--dataset", data, "--output-dir", "out"]
    assert "trained parameters" in cli(*words, "--preset", "qwen-math", "--dry-run").stdout
    cli(*words, "--preset", "visualprm")
    assert ProcessRewardModel.from_pretrained("out").settings.prompt_format == "visualprm"
    evaluating = ["eval", published[RLHFLOW][0], data, "--output", "run", "--preset"]
    assert "overall F1" in cli(*evaluating, "rlhflow").stdout
    assert "another preset" in cli(*evaluating, "visualprm", fails=True).output
