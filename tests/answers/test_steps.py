import random
import re

import pytest

from hf_bis import InputError, Problem, rank_scores, split_steps


@pytest.mark.parametrize(
    "steps",
    [
        ["Step 1: Add.\nStep 2: Check.", "1. One\n2. Two"],
        ["We have", "$$\n\nx = 1\n\n$$", "Done."],
        ["So\n\\[\nx = 1 \\\\[2pt]\n\ny = 2\n\\]", "Done."],
        ["\\begin{align*}\nx\n\ny\n\\end{align*}", "Done."],
        ["```python\nx = 1\n\ny = 2\n```", "Done."],
        ["It costs $5.", "That is $6 in all."],
        ["A slip: \\[ x", "Then \\[ y \\]", "Done."],
        ["<think>\n\nIt stops here.", "And here"],
        ["So it is 3.\n\n$$", "Done."],
        ["It is 3.", "<answer>\n\n3\n\n</answer>"],
    ],
)
def test_blank_lines(steps):
    assert split_steps("\n\n".join(steps)) == steps
    assert len(split_steps("\n \n".join(steps).replace("\n", "\r\n"))) == len(steps)


@pytest.mark.parametrize(
    ("joint", "steps"),
    [
        ("\n", ["Step 1: Add.\nThat is 5.", "Step 2: As in Step 1: check.", "Step 3: Done."]),
        (" ", ["Step 1: Add 2 and 3.", "Step 2: It is 5."]),
        (" ", ["Step 1: add them", "Step 2: it is 5"]),
        ("\n", ["Let us see.", "**Step 1:** Add.\n1. Two\n2. Three", "### Step 2: Check."]),
        ("\n", ["1. Add.\n   - two\n   - three", "2. Check.", "3) Done."]),
        ("\n", ["步骤1：相加。", "步骤2：检查。"]),
        ("\n", ["The bar is 3.5 high.", "2.5 is less.", "\\[\nx\n\\]", "| a |\n|---|\n| 1 |", "Done."]),
        ("\n", ["```\nStep 1: a\n\nStep 2: b\n```", "Done."]),
        ("", ["It is 1. Then 2. So 3."]),
    ],
)
def test_text_without_blank_lines(joint, steps):
    assert split_steps(joint.join(steps)) == steps


@pytest.mark.parametrize("block", ["<think>\nHm.\n\nSo.\n</think>", "Hm.\n</think>", "◁think▷Hm.◁/think▷"])
def test_a_reasoning_block_is_left_out_when_a_reply_follows(block):
    text = f"{block}\n\nAdd.\n\n---\n\nDone."
    assert split_steps(text) == ["Add.", "Done."]
    assert "Hm." in split_steps(text, keep_reasoning=True)[0] and "Hm." in split_steps(block)[0]


def test_a_separator_a_function_and_a_list():
    assert split_steps("a ки b\n\nc ки", "ки") == ["a", "b\n\nc"]
    assert split_steps("a b", str.split) == split_steps(["a", "b"], "a") == ["a", "b"]
    for separator in ("", str.upper, 3):
        with pytest.raises(InputError):
            split_steps("a", separator)


def test_no_text_is_lost_and_the_plain_split_at_blank_lines_is_at_hand():
    rng, words = (
        random.Random(0),
        ["a", "\n", "\n\n", " ", "$$", "\\[", "\\]", "```", "Step 1:", "Step 2:", "1. ", "2. "],
    )
    for _ in range(2000):
        text = "".join(rng.choices([*words, "<think>", "</think>", "|"], k=rng.randint(0, 14)))
        steps = split_steps(text, keep_reasoning=True)
        assert "".join("".join(steps).split()) == "".join(text.split()) and all(steps)
        plain = [step.strip() for step in re.split(r"\n\s*\n", text) if step.strip()]
        assert split_steps(text, "\n\n", keep_reasoning=True) == plain


def test_saved_scores_keep_their_own_split():
    text = "1. Add.\n2. Check."
    assert Problem("Q?", [text, "a\n\n\n\nb"], step_scores=[[0.5], [0.5] * 3]).steps == [[text], ["a", "", "b"]]
    assert [len(rank_scores([scores], [text])[0].steps) for scores in ([0.5], [0.5, 0.5])] == [1, 2]
    assert len(Problem("Q?", [text], step_scores=[[-3.4]]).steps[0]) == 2


def test_too_many_steps_are_refused():
    with pytest.raises(InputError, match="10,000"):
        split_steps("\\[ a\n" * 50_000)


def test_miscounted_steps_and_adjacent_formulas():
    assert len(split_steps("Step 1: a\nStep 2: b\nStep 4: c\nStep 4: d")) == 4
    assert len(split_steps("We get $a$$b$ here.\n\nNext.\n\nThen $c$$d$.")) == 3
