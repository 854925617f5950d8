import json

from tests.hub.test_datasets import assert_nothing_private, card_of
from tests.samples import write_corpus


def test_from_a_pushed_subset_to_a_loaded_model(hub, backbone_folder, tmp_path):
    write_corpus(tmp_path / "corpus")
    base = backbone_folder("qwen2_5_vl")
    hub.put("models/org/base", {path.name: path.read_bytes() for path in base.iterdir()})
    hub.commit_faults[:] = [None, 503, 412]
    output = hub.run(f"""
        import json, pytest
        from hf_bis import *
        from tests.samples import picture

        select("corpus", 0.5).push_to_hub("me/subset")
        rows, token, scores = load_rollouts("me/subset"), "hf_secretTestToken", {{}}
        for name, backbone, rank in [("full", {str(base)!r}, None), ("adapter", "org/base", 4)]:
            model = ProcessRewardModel.from_backbone(backbone, token=token)
            args = PRMTrainingArguments(
                "{tmp_path}/" + name, learning_rate=1e-2, warmup_steps=0, lora_rank=rank, hub_token=token,
                push_to_hub=True, eval_strategy="epoch", run_name="{tmp_path}", disable_tqdm=True,
            )
            trainer = PRMTrainer(model, args, rows, rows)
            trainer.train()
            trainer.push_to_hub()
            scores[name] = model.score("Q?", ["a"], images=[picture()])[0]
        model.merge_lora().push_to_hub("me/adapter")
        with pytest.raises(InputError, match="base_model="):
            ProcessRewardModel.from_backbone({str(base)!r}).add_lora().push_to_hub("me/never")
        print(json.dumps(scores))
    """).stdout
    scores = json.loads(output.splitlines()[-1])
    assert "models/me/never" not in hub.repos and not hub.commit_faults
    for name in scores:
        assert hub.repos[f"models/me/{name}"].private
        assert_nothing_private(hub, f"models/me/{name}", tmp_path)
        assert_nothing_private(hub, f"models/me/{name}", base.parent)
        assert not any(
            path.startswith(("adapter_", "checkpoint", "training_args")) for path in hub.files(f"models/me/{name}")
        )
    header, body = card_of(hub, "models/me/full")
    assert header["datasets"] == ["me/subset"]
    assert "auc" in {metric["type"] for metric in header["model-index"][0]["results"][0]["metrics"]}
    assert "| fraction | 0.5 |" in body and "| learning_rate | 0.01 |" in body and "weight_decay" not in body
    adapter_commit = list(hub.repos["models/me/adapter"].commits)[1]
    hub.run(
        body.split("```python\n")[1].split("```")[0]
        + f"""
import pytest, transformers
from tests.samples import picture

for name, revision in [("full", None), ("adapter", None), ("adapter", {adapter_commit!r})]:
    model = ProcessRewardModel.from_pretrained("me/" + name, revision=revision, token="hf_other")
    assert hasattr(model.backbone, "peft_config") == bool(revision)
    assert model.score("Q?", ["a"], images=[picture()])[0] == pytest.approx({scores!r}[name], abs=1e-4)
transformers.AutoModelForImageTextToText.from_pretrained("me/full")
""",
        HF_HOME=str(tmp_path / "another-home"),
    )


def test_a_models_card_names_a_selection_only_if_it_was_trained_on_that(hub, backbone_folder, tmp_path):
    write_corpus(tmp_path / "corpus")
    hub.run(f"""
        from hf_bis import *

        rows = select("corpus", 0.25).dataset.remove_columns("images")
        rows = select(rows, 0.5).dataset
        changed = {{
            "whole": rows,
            "filtered": rows.filter(lambda row: row["source"] == "source0"),
            "relabelled": rows.map(lambda row: {{"mc_scores": [1 - each for each in row["mc_scores"]]}}),
        }}
        for name, own in changed.items():
            model = ProcessRewardModel.from_backbone({str(backbone_folder("llama"))!r})
            PRMTrainer(model, PRMTrainingArguments(name, save_strategy="no", disable_tqdm=True), own).train()
            model.push_to_hub("me/" + name)
    """)
    cards = {name: card_of(hub, f"models/me/{name}")[1] for name in ("whole", "filtered", "relabelled")}
    assert [name for name, card in cards.items() if "| fraction | 0.5 |" in card] == ["whole"]
