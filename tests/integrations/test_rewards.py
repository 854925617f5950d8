import math
import pickle

import pytest
from datasets import Dataset

from hf_bis import InputError, ProcessRewardModel, is_correct, prm_reward
from tests.samples import Spotting, picture

TEXTS = ["One.\n\nTwo.", "Three."]


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("qwen2_5_vl", max_length=300)


class Noting(Spotting):
    def __init__(self):
        self.calls = []

    def score(self, question, candidates, *, images=None):
        self.calls.append((question, candidates, len(images)))
        return super().score(question, candidates)


def chat(*parts):
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [*parts, {"type": "text", "text": "Q?"}]},
    ]


@pytest.mark.parametrize(
    "call",
    [
        {"prompts": "Q?", "image": picture()},
        {"prompts": "Q?", "images": [picture()]},
        {"prompts": chat({"type": "image"}), "images": [picture()]},
        {"prompts": chat({"type": "image", "image": picture()}), "image": picture()},
        {"prompts": chat({"type": "image", "image": picture(), "text": None})},
        {"prompts": [{"role": "user", "content": "Q?"}], "image": picture()},
    ],
)
def test_text_and_chat_prompts_give_the_minimum_of_the_models_scores(model, call):
    completions = TEXTS if call["prompts"] == "Q?" else [[{"role": "assistant", "content": each}] for each in TEXTS]
    columns = {name: [value] * 2 for name, value in call.items()}
    rewards = prm_reward(model)(completions=completions, completion_ids=[[1], [2]], trainer_state=None, **columns)
    assert rewards == pytest.approx(list(map(min, model.score("Q?", TEXTS, images=[picture()]))), abs=1e-5)


def test_a_prompts_completions_are_scored_together_wherever_they_are():
    scorer, images = Noting(), [picture(0), picture(1), picture(0), None]
    rewards = prm_reward(scorer)(["Q?"] * 4, ["Count.", "Count.", "Slip.", "Slip."], image=images)
    assert rewards == [0.99, 0.99, 0.05, 0.05]
    assert [call[1:] for call in scorer.calls] == [([["Count."], ["Slip."]], 1), ([["Count."]], 1), ([["Slip."]], 0)]


@pytest.mark.parametrize("rule", ["min", "mean", "last", "product", "log-odds"])
def test_empty_and_overlong_completions_get_a_finite_reward_below_others(model, rule):
    completions = ["Fine.", "", " \n", [], "x" * 10**6, "Fine.\n\n" + "x" * 400, "x\n\n" * 10_001]
    fine, *others = prm_reward(model, rule=rule)(["Q?"] * 7, completions)
    assert all(math.isfinite(each) and each < fine for each in others)


def test_tools_reasoning_a_given_beginning_and_the_bare_question():
    scorer = Noting()
    prompt = [{"role": "user", "content": "Think first. Q?"}]
    turns = [
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "tool", "content": "Slip."},
        {"role": "assistant", "content": "Done.", "reasoning_content": "Hm."},
    ]
    prm_reward(scorer, question_column="problem")([prompt], [turns], problem=["Q?"])
    prm_reward(scorer)(
        [[*prompt, {"role": "assistant", "content": "So"}]], [[{"role": "assistant", "content": " far."}]]
    )
    assert scorer.calls == [("Q?", [["<think>\nHm.\n</think>", "Done."]], 0), ("Think first. Q?", [["So far."]], 0)]
    with pytest.raises(InputError, match="no column 'problem'"):
        prm_reward(scorer, question_column="problem")(["Q?"], ["A"])


def test_a_mistake_cannot_hide_behind_a_reasoning_tag():
    texts = ["Slip.\n\n</think>Answer: 8", "<think>Slip.</think><answer>8</answer>", "Slip \ud83d"]
    assert prm_reward(Spotting())(["Q?"] * 3, texts) == [0.05] * 3


def test_it_loads_a_model_by_name_and_pickles(saved_model):
    expected = min(ProcessRewardModel.from_pretrained(saved_model).score("Q?", TEXTS)[0])
    assert pickle.loads(pickle.dumps(prm_reward(saved_model)))(["Q?"], TEXTS[:1]) == pytest.approx([expected])


def test_a_real_grpo_trainer_takes_a_step_on_a_vision_model(model, backbone_folder, tmp_path):
    import torch
    from trl import GRPOConfig, GRPOTrainer

    def correct(completions, answer, **_):
        return [float(is_correct(each[-1]["content"], gold)) for each, gold in zip(completions, answer, strict=True)]

    rows = [{"prompt": [{"role": "user", "content": f"Q{n}?"}], "image": picture(n), "answer": "7"} for n in range(2)]
    seen, score_many = [], model.score_many
    scorer = type("Watched", (), {"score_many": lambda _, problems: seen.extend(problems) or score_many(problems)})()
    options = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 8, "max_steps": 1}
    options |= {"use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no", "learning_rate": 1e-3}
    # Random weights would write image tokens, for which there is no image.
    arguments = GRPOConfig(str(tmp_path), generation_kwargs={"suppress_tokens": list(range(259, 320))}, **options)
    trainer = GRPOTrainer(
        str(backbone_folder("qwen2_5_vl")), [correct, prm_reward(scorer)], arguments, Dataset.from_list(rows)
    )
    before = trainer.model.lm_head.weight.detach().clone()
    trainer.train()
    assert sorted((each.question, len(each.candidates), len(each.images)) for each in seen) == [
        ("Q0?", 4, 1),
        ("Q1?", 4, 1),
    ]
    expected = [min(scores, default=0) for each in model.score_many(seen) for scores in each]
    assert trainer.state.log_history[0]["rewards/prm_reward/mean"] == pytest.approx(sum(expected) / 8, abs=1e-5)
    assert not torch.equal(before, trainer.model.lm_head.weight)
