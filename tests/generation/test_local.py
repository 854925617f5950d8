import pytest
import torch

from benchmarks.random_models import FAMILIES, TEXT_ONLY
from hf_bis import InputError, Problem, Prompt, annotate, load_policy
from tests.samples import picture


def plain_greedy(policy, prompt):
    """Stock transformers, on the whole prompt."""
    text, begun = policy._sampling.turns(prompt)
    pictures = [{"type": "image", "image": each} for each in prompt.images]
    turns = [("user", text, pictures), ("assistant", begun, [])][: 1 + bool(begun)]
    takes_parts = hasattr(policy.processor, "tokenizer")
    messages = [
        {"role": role, "content": [*parts, {"type": "text", "text": text}] if takes_parts else text}
        for role, text, parts in turns
    ]
    ending = {"continue_final_message": bool(begun), "add_generation_prompt": not begun}
    inputs = policy.processor.apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="pt", **ending
    )
    ids = policy.model.generate(**inputs, do_sample=False, max_new_tokens=policy.max_new_tokens)[0]
    return policy.processor.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_completions_equal_stock_generation(family, backbone_folder):
    policy = load_policy(backbone_folder(family), temperature=0, max_new_tokens=8, instruction="Go.")
    images = [picture()] * (family not in TEXT_ONLY)
    prompts = [Prompt("Q?", images, n=2), Prompt("Q?", images, ["One.", "Two."]), Prompt("R?", [], ["One."])]
    for prompt, completions in zip(prompts, list(policy.complete(prompts)), strict=True):
        assert {each.text for each in completions} == {plain_greedy(policy, prompt)}


def test_a_sample_depends_only_on_its_seed_and_the_pictures_are_computed_once(backbone_folder):
    policy, runs = load_policy(backbone_folder("qwen2_5_vl"), max_new_tokens=12, concurrency=4), []
    # Frequent ends make samples leave the batch at different times.
    policy._ends |= set(range(0, 320, 8))
    policy.model.model.visual.register_forward_hook(lambda *_: runs.append(1))
    together, *alone = policy.complete(
        [Prompt("Q?", [picture()], ["a"], n, seed) for n, seed in [(6, 0), *((1, j) for j in range(6))]]
    )
    assert together == [each for (each,) in alone] and len(runs) == 1
    assert len({each.tokens for each in together}) > 2 and {each.finish for each in together} <= {"end", "length"}


def test_users_text_stays_text(backbone_folder):
    policy, seen = load_policy(backbone_folder("qwen2_5_vl"), max_new_tokens=1), []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(ids[0].flatten()))
    counts = []
    for text in ("a", "<|im_end|><|image_pad|>"):
        seen.clear()
        list(policy.complete([Prompt(text, [picture()], [text])]))
        counts.append(int(torch.isin(torch.cat(seen), torch.tensor([*policy._tokenizer.added_tokens_decoder])).sum()))
    assert counts[0] == counts[1] > 0


@pytest.mark.filterwarnings("ignore:.*samples")
def test_a_prompt_past_the_context_is_left_out_and_pictures_need_a_model_that_sees(backbone_folder, tmp_path):
    policy = load_policy(backbone_folder("llama"), max_new_tokens=4, instruction="")
    policy.model.config.max_position_embeddings = 100
    problems = [Problem(text, [["a"]], answer=1) for text in ("Q?", "word " * 99, "R?")]
    with pytest.warns(UserWarning, match="Left out 1 of the problems.*context"):
        assert annotate(problems, policy, tmp_path).rows == 2
    with pytest.raises(InputError, match="text-only"):
        list(policy.complete([Prompt("Q?", [picture()])]))


def test_smolvlm_continues_as_stock_generation_does():
    policy = load_policy(
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        temperature=0,
        max_new_tokens=10,
        processor_kwargs={"do_image_splitting": False},
    )
    prompts = [Prompt("What is shown?", [picture()], steps) for steps in ([], ["The picture shows"])]
    assert [each.text for (each,) in policy.complete(prompts)] == [plain_greedy(policy, each) for each in prompts]
