import math
import pickle

import pytest

from benchmarks.plain_model import batch_inputs
from hf_bis import InputError
from tests.samples import picture

IMAGE_FAMILIES = ["qwen2_5_vl", "internvl", "idefics3"]


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_control_tokens_in_text_stay_text(tiny, family):
    model = tiny(family)
    tokenizer = model.processor.tokenizer
    controls = list(tokenizer.get_added_vocab())
    assert {"<prm>", "<|im_end|>", "<think>"} <= set(controls)
    steps = [*controls, "<image>", "a <prm> b<prm>", ""]
    for encoder in (model.prompt_format, pickle.loads(pickle.dumps(model.prompt_format))):
        group = encoder.encode(" ".join(controls), [steps], [picture()])
        own = group.rollouts[0].ids[len(group.prefix.ids) :].tolist()
        assert [token for token in own if token in tokenizer.get_added_vocab().values()] == [
            model.settings.marker_id
        ] * len(steps)
        assert "a <prm> b<prm>" in tokenizer.decode(own)
    assert len(model.score("<image>", [steps], images=[picture()])[0]) == len(steps)


@pytest.mark.parametrize("ending", [".", " ", "\n"])
def test_ids_equal_those_of_the_whole_prompt(tiny, ending):
    model, steps = tiny("qwen2_5_vl"), [f"One{ending}", f"Two{ending}"]
    (rollout,) = model.prompt_format.encode("Q?", [steps], [picture()]).rollouts
    assert rollout.ids.tolist() == batch_inputs(model, [("Q?", steps, [picture()])]).input_ids[0].tolist()


def test_too_long_is_an_error_or_nan_from_that_step_on(tiny):
    model, steps = tiny("qwen2_5_vl"), [f"Step number {number}." for number in range(5)]
    (whole,) = model.score("Q?", [steps])
    model.settings.max_length = int(model.prompt_format.encode("Q?", [steps], []).rollouts[0].markers[2]) - 2
    with pytest.raises(
        InputError, match=rf"candidate 1 is past the limit of {model.settings.max_length} tokens from step 3"
    ):
        model.score("Q?", [["fine"], steps])
    (cut,) = model.score("Q?", [steps], on_overflow="nan")
    assert cut[:2] == pytest.approx(whole[:2], abs=1e-5)
    assert all(map(math.isnan, cut[2:])) and len(cut) == 5


def test_a_limit_inside_the_images_leaves_no_step(tiny):
    model = tiny("internvl", max_length=20)
    (scores,) = model.score(
        "Q?", [["a", "b"]], images=[picture(0, (900, 400)), picture(1, (400, 900))], on_overflow="nan"
    )
    assert len(scores) == 2 and all(map(math.isnan, scores))


def test_a_huge_step_is_refused_without_being_tokenised(tiny):
    with pytest.raises(InputError, match="past the limit of 8192"):
        tiny("llama").score("Q?", [["x" * 50_000_000]])


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
@pytest.mark.parametrize("size", [(1, 1), (3, 3), (4000, 2), (1, 900)])
def test_tiny_and_very_wide_images_score(tiny, family, size):
    assert 0 < tiny(family).score("Q?", [["a"]], images=[picture(0, size)])[0][0] < 1


def test_a_text_only_model_refuses_images(tiny):
    with pytest.raises(InputError, match="text-only model"):
        tiny("llama").score("Q?", [["a"]], images=[picture()])
