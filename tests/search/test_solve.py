import json
import math
import random

import pytest

from benchmarks.stand_in import StandIn
from hf_bis import Completion, InputError, Prompt, load_policy, solve, split_steps
from hf_bis.generation.policy import RefusedPrompt
from hf_bis.modeling.engine.forward import Engine
from tests.samples import Counting, Scorer, Spotting, flat, picture

METHODS = ["adaptive", "best-of-n", "beam"]


class Scripted:
    """Gives these completions in turn, whatever it is asked."""

    def __init__(self, *completions):
        self.completions, self.prompts = completions, []

    def complete(self, prompts):
        for prompt in prompts:
            done = sum(each.n for each in self.prompts)
            self.prompts.append(prompt)
            yield [self.completions[(done + j) % len(self.completions)] for j in range(prompt.n)]


class ByWord:
    def __init__(self, **scores):
        self.scores = scores

    def score(self, question, candidates, *, images=None):
        return [[self.scores.get(step.split()[0], 0.99) for step in steps] for steps in candidates]


@pytest.mark.parametrize("method", METHODS)
def test_each_method_finds_the_answer_and_counts_every_token(method):
    for seed in range(10):
        policy = Counting(slip=0.3)
        solution = solve("Count.", policy, Spotting(), method=method, seed=seed)
        assert (solution.answer, solution.finished, len(solution.steps)) == ("3", True, 4)
        assert solution.step_scores == Spotting().score("", [solution.steps])[0]
        assert solution.generated_tokens == policy.tokens
        assert len(policy.draws()) == len(set(policy.draws()))
        assert json.loads(solution.to_json())["candidates"][solution.index]["steps"] == solution.steps
        assert "Answer: 3" in repr(solution)


def test_adaptive_and_beam_spend_a_fraction_of_best_of_n():
    spent = {
        method: sum(solve(f"Count {n}.", Counting(0.3), Spotting(), method=method).generated_tokens for n in range(30))
        for method in METHODS
    }
    assert max(spent["adaptive"], spent["beam"]) < spent["best-of-n"] / 4


def test_best_of_n_takes_the_highest_mean_of_n_new_solutions():
    policy = Counting()
    solution = solve("Count.", policy, Scorer(), method="best-of-n", n=7)
    means = [sum(each.step_scores) / 4 for each in solution.candidates]
    assert len(means) == 7 and solution.index == means.index(max(means))
    assert [(each.steps, each.n) for each in policy.prompts] == [([], 7)]


def test_no_method_passes_its_budget_whatever_the_scores():
    for seed in range(60):
        rng, policy = random.Random(seed), Counting(0.5)
        options = {"n": rng.randint(1, 9), "width": rng.randint(1, 5), "good_enough": rng.choice([0, 0.9, 1])}
        solve("Count.", policy, Scorer(seed), **options)
        assert len(policy.draws()) <= options["n"]
        solve("Count.", policy := Counting(0.5), Scorer(seed), method="beam", **options)
        assert all(sum(each.n for each in policy.prompts if len(each.steps) == at) <= options["n"] for at in range(4))


def test_adaptive_stops_at_a_good_solution_and_else_goes_on_from_before_the_doubt():
    assert len(solve("Count.", Counting(slip=0), Spotting()).candidates) == 1
    policy = Scripted(Completion("Look.\n\nSlip here.\n\nAnswer: 4", 9), Completion("Count.\n\nAnswer: 3", 5))
    solution = solve("Count.", policy, Spotting())
    assert [each.steps for each in policy.prompts] == [[], ["Look."]]
    assert (solution.steps, solution.generated_tokens) == (["Look.", "Count.", "Answer: 3"], 14)


def test_solutions_that_agree_settle_an_answer_that_none_would_alone():
    policy = Scripted(Completion("Maybe so.\n\nAnswer: 4", 9))
    assert len(solve("Count.", policy, ByWord(Maybe=0.7)).candidates) == 2


def test_methods_see_the_same_samples_and_seeds_change_them():
    first = [
        solve("Count.", Counting(), Scorer(), method=method, seed=seed).candidates[0].text
        for method, seed in [("adaptive", 0), ("best-of-n", 0), ("best-of-n", 1)]
    ]
    assert first[0] == first[1] != first[2]


@pytest.mark.parametrize("method", METHODS)
def test_a_solution_that_was_cut_off_never_beats_a_finished_one(method):
    cut, poor = Completion("Good.\n\nAnswer: \\boxed{7} or", 50, "length"), Completion("Poor.\n\nAnswer: 2", 5)
    assert solve("Q?", Scripted(cut, poor), ByWord(Poor=0.01, **{"Poor.": 0.01}), method=method).answer == "2"
    only = solve("Q?", Scripted(Completion("So 3 + 4 = 7", 50, "length")), ByWord(), method=method, n=3)
    assert (only.answer, only.finished) == (None, False)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "text", ["", "\n\n", "x\n\n" * 10_001, "\ud83d"], ids=["empty", "blank", "looping", "surrogate"]
)
def test_whatever_a_policy_writes_gives_a_result(method, text):
    solution = solve("Q?", Scripted(Completion(text, 1), Completion("Answer: 2", 2)), ByWord(), method=method, n=4)
    assert solution.answer == "2" or solution.steps == ["?"]
    assert json.loads(solution.to_json())["generated_tokens"] >= 1


def test_a_beam_that_never_ends_is_written_to_its_end_at_last():
    policy = Scripted(Completion("More.", 1, "step"))
    solution = solve("Q?", policy, ByWord(), method="beam")
    assert len(solution.steps) == 40 and not policy.prompts[-1].one_step


def test_text_that_goes_on_within_a_line_stays_in_its_step():
    policy = Scripted(Completion("Look\n\nSlip.\n\nAnswer: 4", 9), Completion(" closely.\n\nAnswer: 3", 5))
    policy.continues_text = True
    assert solve("Q?", policy, Spotting()).steps == ["Look closely.", "Answer: 3"]


def test_choices_reach_the_policy_and_the_reward_model():
    policy, asked = Scripted(Completion("It is blue.\n\nAnswer: blue", 3)), []

    class Noting(ByWord):
        def score(self, question, candidates, *, images=None):
            asked.append((question, images[0].size))
            return super().score(question, candidates)

    assert solve("Which?", policy, Noting(), images=picture(), choices=["red", "blue"]).answer == "B"
    assert (policy.prompts[0].question, list(policy.prompts[0].choices)) == ("Which?", ["red", "blue"])
    assert asked == [("Which?\n(A) red\n(B) blue", (80, 60))]


@pytest.mark.parametrize("method", METHODS)
def test_a_refused_continuation_leaves_what_is_finished_and_without_that_a_refusal_raises(method):
    class Short(Counting):
        def complete(self, prompts):
            for prompt in prompts:
                if len(prompt.steps) >= self.room:
                    raise RefusedPrompt("Too long.")
                yield from super().complete([prompt])

    (policy := Short(slip=0.6)).room = 1
    if method != "beam":
        assert solve("Count.", policy, Spotting(), method=method).finished
        policy.room = 0
    with pytest.raises(InputError, match="Too long"):
        solve("Count.", policy, Spotting(), method=method)


@pytest.mark.parametrize("method", ["adaptive", "beam"])
def test_our_model_computes_no_image_and_no_step_twice(tiny, method, monkeypatch):
    model, packs, run = tiny("qwen2_5_vl"), [], Engine.__call__
    monkeypatch.setattr(Engine, "__call__", lambda *call, **more: packs.append(call[2]) or run(*call, **more))
    solution = solve("Count.", Counting(), model, images=[picture()], method=method, n=6, good_enough=1)
    beginnings = {
        branch.ids[: end + 1].tobytes() for pack in packs for branch in pack.branches for end in range(len(branch.ids))
    }
    assert len(packs) > 2 and sum(len(pack.prefixes_with_images) for pack in packs) == 1
    assert sum(pack.num_tokens for pack in packs) == len(beginnings)
    expected = model.score("Count.", [each.steps for each in solution.candidates], images=[picture()])
    assert flat(each.step_scores for each in solution.candidates) == pytest.approx(flat(expected), abs=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_a_solution_past_the_models_length_ranks_last(tiny, method):
    policy = Scripted(Completion("long " * 200 + "\n\nAnswer: 1", 1), Completion("Short.\n\nAnswer: 2", 1))
    solution = solve("Q?", policy, tiny("llama", max_length=200), method=method, n=2)
    assert solution.answer == "2" and math.isnan(solution.candidates[0].step_scores[0])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("behaviour", [{}, {"repeats": True, "max_n": 4, "trims": True}], ids=["vllm", "llama"])
def test_through_a_server_with_the_papers_sampling_unless_the_user_chose(method, behaviour):
    with StandIn(**behaviour) as server:
        policy = load_policy(server.url, top_k=5)
        before, fingerprint, bodies = server.tokens, policy.fingerprint, []
        server.behaviour.fault = lambda _, body: bodies.append(body)
        solution = solve("Count.", policy, Spotting(), method=method)
    sent = [bodies[0][name] for name in ("temperature", "top_p", "top_k", "max_tokens")]
    assert (solution.answer, len(solution.steps), sent) == ("3", 4, [0.7, 0.9, 5, 2048])
    assert solution.generated_tokens >= server.tokens - before
    assert (policy.fingerprint, policy.max_new_tokens) == (fingerprint, 4096)


def test_a_server_that_cannot_continue_serves_adaptive_and_refuses_beam():
    with StandIn(continues="never") as server:
        policy = load_policy(server.url)
        assert {solve(f"Count {n}.", policy, Spotting()).answer for n in range(6)} == {"3"}
        with pytest.raises(InputError, match="steps-in user"):
            solve("Count.", policy, Spotting(), method="beam")


def test_a_local_policy_computes_its_question_once_for_all_rounds(backbone_folder):
    policy, calls = load_policy(backbone_folder("idefics3"), max_new_tokens=3), []
    policy.model.model.vision_model.register_forward_hook(lambda *_: calls.append(1))
    solution = solve("Q?", policy, Scorer(), images=[picture()], n=5)
    assert (len(solution.candidates), len(calls)) == (5, 1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"n": 0}, "n is 0"),
        ({"method": "best"}, "best-of-n"),
        ({"good_enough": 90}, "between"),
        ({"rule": "sum"}, "min"),
    ],
)
def test_wrong_options_are_refused_before_anything_is_spent(options, words):
    with pytest.raises(InputError, match=words):
        solve("Q?", Counting(fails_at=0), Spotting(), **options)


class Reciting:
    """Goes on with one text from wherever it is asked to."""

    def __init__(self, text):
        self.paragraphs, self.prompts = text.split("\n\n"), []

    def complete(self, prompts):
        for prompt in prompts:
            self.prompts.append(prompt)
            rest = self.paragraphs[len("\n\n".join(prompt.steps).split("\n\n")) if prompt.steps else 0 :]
            is_step = prompt.one_step and len(rest) > 1
            yield [Completion(rest[0] if is_step else "\n\n".join(rest), 1, "step" if is_step else "end")] * prompt.n


@pytest.mark.parametrize(
    "text",
    [
        "<think>\nLet me see.\n\nWait maybe 8.\n\nWait no.\n</think>\n\nAdd them.\n\nAnswer: 7",
        "We have\n\n\\[\n\nWait=7\n\n\\]\n\n---\n\nAnswer: 7",
        "First:\n- one\n- two\n\nSo\nAnswer: 7",
        "One line.\nAnother.\nAnswer: 7",
    ],
)
def test_a_beam_has_the_steps_of_the_whole_text_and_retries_no_part_that_is_none(text):
    solution = solve("Q?", policy := Reciting(text), ByWord(Wait=0.01, **{"Wait=7": 0.01}), method="beam")
    assert (solution.steps, solution.answer) == (split_steps(text), "7")
    assert len(policy.prompts) == len(policy.paragraphs)


def test_adaptive_goes_on_from_the_reasoning_that_led_to_its_steps():
    solution = solve("Q?", policy := Reciting("<think>Hm.</think>\n\nLook.\n\nSlip.\n\nAnswer: 7"), Spotting(), n=2)
    assert policy.prompts[1].steps == ["<think>Hm.</think>", "Look."]
    assert solution.candidates[1].steps == solution.candidates[0].steps == ["Look.", "Slip.", "Answer: 7"]


@pytest.mark.parametrize("trims", [False, True])
@pytest.mark.parametrize("names_stop", [False, True])
# The answer is the last that is marked.
@pytest.mark.parametrize(("last", "answer"), [("Answer: \\boxed{7}", "7"), ("So all of it is 7.", "3")])
def test_a_beam_on_a_server_ends_where_its_policy_does_and_pays_for_each_step_once(
    trims, names_stop, last, answer, monkeypatch
):
    steps = [
        "Part one gives \\boxed{3}.",
        "Now in code:",
        "      x = 3 + 4",
        *[f"Then we add part number {n} to that." for n in range(20)],
        last,
    ]
    whole = "\n\n".join(steps)

    def rest(given, _):
        return "\n\n".join(steps[len(given) - 1 :]).partition(given[-1])[2] if given else whole

    with StandIn(trims=trims, names_stop=names_stop) as server:
        policy = load_policy(server.url)
        monkeypatch.setattr("benchmarks.stand_in.continuation", rest)
        solution = solve("Q?", policy, ByWord(), method="beam")
        ((ending,),) = policy.complete([Prompt("Q?", steps=steps[:-1], one_step=True)])
    assert (solution.steps, ending.finish) == (list(map(str.strip, steps)), "end")
    assert solution.answer == answer
    assert solution.generated_tokens < (1.6 if names_stop else 2) * len(whole.split())


def test_a_marked_answer_ends_a_solution_although_a_second_draw_would_add_a_full_stop(monkeypatch):
    with StandIn(names_stop=False) as server:
        policy = load_policy(server.url)
        monkeypatch.setattr("benchmarks.stand_in.continuation", lambda given, _: "." if given else "Answer: red")
        ((step,),) = policy.complete([Prompt("Q?", one_step=True)])
    assert (step.text, step.finish) == ("Answer: red", "end")


def test_a_question_that_fills_the_models_length_is_named(tiny):
    with pytest.warns(UserWarning, match="max_length"):
        solve("q" * 300, Counting(), tiny("llama", max_length=200), n=2)
