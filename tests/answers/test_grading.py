"""small_cases.jsonl is model-written and model-labelled."""

import itertools
import os
import random
import re
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hf_bis import InputError, Problem, final_answer, is_correct, vote
from hf_bis.answers.arithmetic import arithmetic_key
from hf_bis.answers.calculator import Calculator, calculate
from tests.samples import read_jsonl


@pytest.mark.parametrize(
    "case", read_jsonl(Path(__file__).with_name("small_cases.jsonl")), ids=lambda case: case["kind"]
)
def test_small_cases(case):
    assert is_correct(case["solution"], case["answer"], case["choices"]) is case["correct"]


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("\\boxed{1}, no: $\\boxed{\\frac{1}{2}}$.", "\\frac{1}{2}"),
        ("So <answer> 4 </answer>", "4"),
        ("Work.\n\n**Final answer:** 12.", "12"),
        ("The answer is (B).", "B"),
        ("First 3 apples.\n\nThat leaves 5", "5"),
        ("C", "C"),
        ("Final Answer:\n\\[\n289\n\\]", "\\[\n289\n\\]"),
        ("Answer:\nThe correct option is **B**.", "B"),
        ("### Final Answer\nB", "B"),
        ("So \\boxed{12}. This answer is reasonable, as 3 is less.", "12"),
        ("The answer is 3.\n\nQuestion: What is 2 + 2?\nThe answer is 4.", "3"),
        ('{"reason": "3 and 4", "answer": "7"}', "7"),
        ("9 - 2 = 7\n#### 7", "7"),
        ("There are 3 bars that are taller than 35.", "3"),
        ("The lowest bar is **1**. It stands for 2019.", "1"),
        ("So the field is 0.2. Its direction is inward.", "0.2"),
        ("So there are 4 years in which it is greater than the mean.", "4 years"),
        ("I cannot see the picture.", None),
        ("It is 3. So the answer is", None),
        ("It is 3.\n\nAnswer: \\", None),
        ("It is \\boxed{3}, or rather \\boxed{\\frac{1}{", None),
        ("<think>It is \\boxed{3}.</think>", None),
        ("", None),
    ],
)
def test_final_answer(text, answer):
    assert final_answer(text) == answer


# Each line is one value in several spellings, and differs from every other line.
EQUAL = r"""
\frac{1}{2} ; 0.5 ; 1/2 ; \dfrac12 ; ½ ; 2^{-1} ; \sin(\pi/6)
2\sqrt{2} ; \sqrt{8} ; 2√2 ; 2*sqrt(2) ; 2^{1.5} ; \frac{4}{\sqrt{2}}
12 ; 12 square cm ; twelve ; 12.0 ; x = 12 ; \$12 ; 3 \times 4 ; 3(4) ; 12 \text{ cm}^2
1000 ; 1,000 ; 1{,}000 ; 1e3 ; 1 \times 10^{3} ; 10³
2.5 ; 2\frac{1}{2} ; 2 1/2 ; 2½
-30 ; -30^\circ ; −30° ; -30 degrees
\text{Evelyn} ; evelyn ; **Evelyn**
cat
act
B ; \text{(B)} ; b ; \textbf{(B)} ; option B
A, C ; C and A
A
A triangle ; triangle
(1, 2) ; \left(1,2\right) ; 1 < x < 2 ; x=1, y=2 ; y=2, x=1
(2, 1) ; x=2, y=1
[1, 2] ; 1 \le x \le 2 ; x \in [1, 2]
[2, +\infty) ; m \geq 2 ; 2 ≤ m
(-\infty, 1) \cup (3, \infty) ; x < 1 \text{ or } x > 3
1 \pm \sqrt{19} ; 1-\sqrt{19}, 1+\sqrt{19} ; \{1+\sqrt{19}, 1-\sqrt{19}\}
(x+1)^2 ; x^2+2x+1 ; 1+2x+x^2
x^2+1 ; (x+1)^2 - 2x = x^2 + 1
x^2 p(x)^2
\sum_{j=1}^\infty \frac{1}{(1+j^3)^2} ; \sum_{j = 1}^{\infty} \frac{1}{(1 + j^3)^2}
2t ; t+t
2h
|x| ; \sqrt{x^2}
6-5i ; -5i+6 ; (5+6i)/i
0 ; \sqrt{2}^2-2 ; \sin^2 x + \cos^2 x - 1
2^{100} ; 1267650600228229401496703205376
2^{100}+1
1.0000001
1
2x - y + 1 = 0 ; 2y - 4x = 2
2x - y - 1 = 0
\begin{pmatrix} 1/3 \\ 2 \end{pmatrix} ; (\frac{1}{3}, 2)
\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} ; \begin{bmatrix} 1 & 2 \\ 3 & 2^2 \end{bmatrix}
52_8 ; 52_{8}
52
3:45
2:30
10-20 ; 10 - 20 years
20-30
-10
0.9999999999999999999999999999999999999999999999999999999999999999
20 ; (1) 20
120 ; 120^o
2020-01-05
2014
"""
GROUPS = [line.split(" ; ") for line in EQUAL.strip().splitlines()]


def same(first, second):
    verdicts = {is_correct(f"\\boxed{{{one}}}", other) for one, other in ((first, second), (second, first))}
    assert len(verdicts) == 1, (first, second)
    return verdicts.pop()


def test_equal_answers_are_equal_both_ways_and_others_are_not():
    answers = [(number, text) for number, group in enumerate(GROUPS) for text in group]
    assert [(a, b) for (m, a), (n, b) in itertools.combinations(answers, 2) if same(a, b) != (m == n)] == []


@pytest.mark.parametrize(
    ("first", "second", "equal"),
    [
        ("50%", "0.5", True),
        ("50%", "0.5%", False),
        ("5 cm", "5 centimetres", True),
        ("5 cm", "5 m", False),
        ("4:30 a.m.", "4:30 p.m.", False),
        ("1.5 million", "1,500,000", True),
        ("0.333333", "1/3", True),
        ("0.33", "1/3", False),
        ("3:10", "\\frac{3}{10}", True),
        ("B", "(B) 12", True),
        ("12", "(B) 12", True),
        ("x = 3", "y = 3", False),
        ("y = 2x + 1", "2x - y + 1 = 0", True),
        ("y = 2x + 1", "1 + 2x", True),
        ("3", "3 or 4", False),
        ("2", "2 thirds", False),
    ],
)
def test_answers_with_two_readings(first, second, equal):
    assert same(first, second) is equal


@pytest.mark.parametrize(
    "choices",
    [
        ["20°", "30°", "$\\frac{1}{2}$"],
        {"A": "20°", "B": "30°", "C": "1/2"},
        ["A. 20°", "B. 30°", "C. 0.5"],
        "['20°', '30°', '0.5']",
        "Go from A. Find B.\nChoices:\n(A) 20°\n(B) 30°\n(C) 0.5\nAnswer with a letter.",
        "Find it ( ) A. 20° B. 30° C. 0.5",
        "Find it.\nA: 20°\nB: 30°\nC: 0.5",
    ],
)
def test_a_letter_equals_its_options_value(choices):
    solutions = ["The answer is C.", "So it is \\boxed{0.50}.", "The angle is 30 degrees.", "The answer is (A) 0.5."]
    assert [final_answer(each, choices) for each in solutions] == ["C", "C", "B", "A"]
    for gold in ("C", "\\frac12", 0.5):
        assert [is_correct(each, gold, choices) for each in solutions] == [True, True, False, False]
    assert vote(solutions[::-1], choices=choices).supporters == [2, 3]


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("Based on the chart, red is lower than blue.", "A"),
        ("Red isn't the lowest. Green is.", "B"),
        ("Red is 3.\nBlue is 2.\nSo, no.", "B"),
        ("Red is 3.\nBlue is 2.", None),
        ("To answer, we have to compare them.", None),
        ("The question is not clear.", None),
    ],
)
def test_a_short_reply_may_repeat_a_yes_or_no_question_as_a_claim(text, letter):
    assert final_answer(text, ["Yes", "No"]) == letter


def test_prose_is_not_a_list_of_options():
    assert Problem("It goes from A. Then it reaches B. How far is that?").options == ()
    with pytest.raises(InputError, match="missing"):
        is_correct("3", None)


def test_formulas_that_skip_the_parser_get_its_keys():
    rng, skipped = random.Random(0), 0
    shapes = ["#+#", "# - #", "(#)/(#)", "#/7", "3(#)", "2x", "xy", "x(#)", "\\frac{#}{#}", "\\sqrt{#}", "(#)^2", "-#"]
    shapes += ["2^{#}", "# \\cdot #", "\\frac{1}{2}p", "3\\pi", "2\\frac{1}{3}", "1/2x", "(#)(#)", "x^2y", "(#)^{1/3}"]

    def formula(depth):
        shape = rng.choice(shapes if depth else ["3", "14", "0.25", "\\pi ", "x", "y", "p", "e"])
        return re.sub("#", lambda _: formula(rng.randrange(depth)), shape)

    for text in (formula(3) for _ in range(150)):
        if key := arithmetic_key(text):
            skipped += 1
            assert calculate(text) == (key, False), text
    assert skipped > 80


def test_a_vote_groups_alike_in_any_order_and_reads_each_answer_once(monkeypatch):
    answers = [text for group in GROUPS for text in group]
    expected = {frozenset(group) for group in GROUPS}
    from hf_bis.ranking.voting import Ballot

    for seed in range(3):
        random.Random(seed).shuffle(answers)
        groups = Ballot([f"\\boxed{{{each}}}" for each in answers], None).groups
        assert {frozenset(itertools.compress(answers, groups == each)) for each in groups} == expected
    asked = []
    monkeypatch.setattr("hf_bis.answers.keys.calculate", lambda text: asked.append(text) or (text, False))
    assert vote([f"\\boxed{{Q^{{{n % 50}}}}}" for n in range(101)]).supporters == [0, 50, 100] and len(asked) == 50


def test_a_vote_by_the_users_own_key():
    result = vote(["x1", "none", "none", "y2", ["z", "2"]], key=lambda text: text[-1] if text[-1].isdigit() else None)
    assert (result.answer, result.to_dict()["supporters"]) == ("2", [3, 4])


def test_a_pathological_answer_is_given_up_on_from_any_thread():
    hard = ["9^{9^{9^9}}", "(10^{9})!", "1+" * 600 + "1"]
    with pytest.warns(UserWarning, match="Gave up on"), ThreadPoolExecutor(4) as pool:
        verdicts = pool.map(lambda text: is_correct(f"\\boxed{{{text}}}", "x + 7"), [*hard, "7 + x"], timeout=120)
        assert list(verdicts) == [False, False, False, True]
        assert vote([f"\\boxed{{{text}}}" for text in [*hard, hard[1]]]).to_dict() == {
            "answer": hard[1],
            "index": 1,
            "supporters": [1, 3],
            "gave_up": 4,
        }


def test_an_interruption_does_not_shift_the_replies():
    calculator = Calculator(seconds=60)
    assert calculator.ask("1+1") == ("2", False)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            calculator.ask("(10^{9})!")
    finally:
        signal.signal(signal.SIGALRM, before)
    assert calculator.ask("1+2") == ("3", False)


def test_grading_in_forked_processes_beside_a_file_that_shadows_a_module(tmp_path):
    (tmp_path / "sympy.py").write_text("raise ImportError")
    code = """
import multiprocessing, hf_bis
def grade(n): return hf_bis.is_correct(f"\\\\boxed{{(x+{n})^2}}", f"x^2+{2 * n}x+{n * n}")
assert grade(1)
with multiprocessing.get_context("fork").Pool(2) as pool: assert all(pool.map(grade, range(2, 20)))
assert grade(20)
"""
    result = subprocess.run([sys.executable, "-P", "-c", code], cwd=tmp_path, env=os.environ, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize("piece", ["The answer is 5. ", "answer: ", "\\boxed{", "**", "(", "1,", "$", " ", "<answer>"])
def test_a_huge_solution_takes_little_memory(piece):
    text = piece * 100_000
    tracemalloc.start()
    try:
        assert is_correct(text, "5") == ("5" in piece)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "agreement", "missed", "invented"),
    [("mathvista", 0.94, 1, 0.03), ("mathvision", 0.98, 0.02, 0.03), ("mmmu_pro", 0.97, 0.02, 1)],
)
def test_agreement_with_the_benchmarks_own_verdicts(real_data, name, agreement, missed, invented):
    rows = read_jsonl(real_data / "answers" / f"{name}.jsonl")
    pairs = [(row["correct"], is_correct(row["solution"], row["answer"], row["choices"])) for row in rows]
    misses, inventions, right = (
        pairs.count((True, False)),
        pairs.count((False, True)),
        sum(row["correct"] for row in rows),
    )
    assert misses + inventions <= (1 - agreement) * len(rows)
    assert misses <= missed * right and inventions <= invented * (len(rows) - right)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2n", "2n^2"),
        ("2\\pi h", "2\\pi"),
        ("y-1=(x-2)^2", "y=(x-2)^2"),
        ("AB=CD", "AD=CD"),
        ("AB=3, CD=4", "AB=4, CD=3"),
        ("20% increase", "20% decrease"),
        ("25°C", "25°F"),
        ("5 m/s", "5 m/s^2"),
        ("x>1 \\text{ and } x<3", "x>1 \\text{ or } x<3"),
    ],
)
def test_near_misses_differ(first, second):
    assert not same(first, second)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("The base is 6. So $A = 12", None),
        ("The base is 6.\n\n**Step 3**", None),
        ("So the radius is 5. Hmm, wait", None),
        ("底边长为6，高为4，所以面积为", None),
        ("Let's check.\n\n(A) 20° is too small, since", None),
        ("Answer: (A) 20° or (C) 40°", "(A) 20° or (C) 40°"),
        ("A is the midpoint of BC.\nSo the angle is 40°.", "C"),
        ("Answer:\n1. Half of 80 is 40.\n2. So the angle is 40 degrees.", "C"),
        ("**Final Answer:**\n- 40", "C"),
        ("\\boxed{40}\n\nIf it were halved, the answer would be 20.", "C"),
        ("**Correct option: C**\n\nIncorrect option: A", "C"),
        ("∠B=40°，因此选项C正确。", "C"),
        ("The largest is 40, attained at x = 20.", "C"),
        ("Answer: C<|im_end|>", "C"),
    ],
)
def test_what_only_looks_like_the_answer(text, answer):
    assert final_answer(text, ["20°", "30°", "40°"]) == answer


def test_a_vote_keeps_different_units_apart():
    assert vote(["5 cm", "5 m", "6", "6 cm"]).supporters == [2, 3]
