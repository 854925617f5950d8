import json
import shutil
import signal
import subprocess
import sys
import time
import warnings
from dataclasses import replace

import pytest
from datasets import Dataset

from benchmarks.stand_in import StandIn
from hf_bis import Completion, InputError, Problem, annotate, load_image, load_policy, load_rollouts, select
from tests.samples import Counting, counting_problems, picture, png, read_jsonl, write_jsonl

METHODS = [{}, {"fraction": 0.25}, {"method": "fast"}]


def rows_in(folder):
    return read_jsonl(folder / "rollouts.jsonl")


@pytest.mark.parametrize("options", METHODS)
@pytest.mark.parametrize("fails_at", [3, 15])
def test_a_stopped_run_draws_nothing_twice(options, fails_at, tmp_path):
    whole, first, second = Counting(), Counting(fails_at=fails_at), Counting()
    annotate(counting_problems(), whole, tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        annotate(counting_problems(), first, tmp_path / "run", **options)
    with pytest.raises(InputError, match="repeat its command"):
        load_rollouts(tmp_path / "run")
    # As a full disk leaves it.
    with next((tmp_path / "run" / "annotation.samples").iterdir()).open("ab") as journal:
        journal.write(b'{"prefix":"00')
    cost = annotate(counting_problems(), second, tmp_path / "run", **options).cost
    assert rows_in(tmp_path / "run") == rows_in(tmp_path / "whole")
    assert not {*first.draws()} & {*second.draws()} and (cost.reused_tokens, cost.tokens) == (
        first.tokens,
        second.tokens,
    )


def test_other_methods_fractions_and_problems_reuse_every_sample(tmp_path):
    policy, problems = Counting(), counting_problems(10)
    for some, options in [
        (problems[:5], {"method": "fast"}),
        (problems, {"fraction": 0.1}),
        (problems[::-1], {"fraction": 0.5}),
    ]:
        annotate(some, policy, tmp_path / "run", **options)
    annotate(problems, policy, tmp_path / "run")
    assert policy.tokens == annotate(problems, Counting(), tmp_path / "new").cost.tokens
    assert rows_in(tmp_path / "run") == rows_in(tmp_path / "new")


def test_another_gold_answer_or_grader_grades_the_stored_samples_again(tmp_path):
    problems = counting_problems(3)
    before = annotate(problems, Counting(), tmp_path).dataset["mc_scores"]
    flipped = [[1 - score for score in each] for each in before]
    for some, grader in [
        ([replace(each, answer=4) for each in problems], None),
        (problems, lambda text, _: "Slip" in text),
    ]:
        assert annotate(some, Counting(fails_at=0), tmp_path, grader=grader).dataset["mc_scores"] == flipped
    both = annotate([problems[0], replace(problems[0], answer=4)], Counting(), tmp_path).dataset
    assert all(row["mc_scores"][-1] == (row["answer"] in row["steps"][-1]) for row in both)


def test_another_picture_is_sampled_afresh_and_the_folder_works_anywhere(tmp_path):
    (tmp_path / "a.png").write_bytes(png(0))
    problems, policy = counting_problems(2, images=[tmp_path / "a.png"]), Counting()
    annotate(problems, policy, tmp_path / "run")
    assert policy.prompts[0].images[0] == load_image(png(0))
    (tmp_path / "a.png").write_bytes(png(1))
    assert annotate(problems, policy, tmp_path / "run").cost.reused_tokens == 0
    (tmp_path / "a.png").unlink()
    shutil.move(tmp_path / "run", tmp_path / "test")
    select(tmp_path / "test", 0.5).write(tmp_path / "subset.parquet")
    assert load_image(load_rollouts(tmp_path / "subset.parquet")[0]["images"][0]) == load_image(png(1))


def test_a_folder_holds_one_policy_one_seed_and_one_run_at_a_time(tmp_path):
    def named(name):
        (policy := Counting()).fingerprint = name
        return policy

    def grader(*_):
        with pytest.raises(InputError, match="Another annotation is running"):
            annotate(counting_problems(1), named("a"), tmp_path)
        return True

    annotate(counting_problems(1), named("a"), tmp_path, continuations=1, rollouts=1, grader=grader)
    for policy, seed, cause in [(named("b"), 0, "another policy"), (named("a"), 1, "another seed")]:
        with pytest.raises(InputError, match=cause):
            annotate(counting_problems(1), policy, tmp_path, seed=seed)
    for name in ("annotation.json", "rollouts.jsonl"):
        (tmp_path / name).unlink()
    with pytest.raises(InputError, match=r"annotation\.samples exists"):
        annotate(counting_problems(1), named("b"), tmp_path)


@pytest.mark.parametrize("options", METHODS)
def test_a_limit_of_tokens_holds_and_gives_only_final_rows(options, tmp_path):
    whole = annotate(counting_problems(12), Counting(), tmp_path / "whole", **options)
    limit = whole.cost.tokens * 4 // 5
    with pytest.warns(UserWarning, match="Stopped at the limit"):
        part = annotate(counting_problems(12), Counting(), tmp_path / "run", max_tokens=limit, **options)
    assert limit - 40 < part.cost.tokens <= limit and not part.finished and "Repeat it" in str(part)
    assert not (tmp_path / "run" / "rollouts.jsonl").exists()
    assert 0 < part.rows < whole.rows and all(row in whole.dataset.to_list() for row in part.dataset.to_list())
    assert (
        annotate(counting_problems(12), Counting(), tmp_path / "run", **options).dataset.to_list()
        == whole.dataset.to_list()
    )


@pytest.mark.parametrize("options", METHODS)
def test_a_dry_run_estimates_from_a_few_problems(options, tmp_path):
    dry = annotate(counting_problems(200), Counting(), tmp_path, dry_run=True, **options)
    assert not (tmp_path / "rollouts.jsonl").exists() and len(dry.dataset) == 0 and "dry run" in str(dry)
    cost = annotate(counting_problems(200), Counting(), tmp_path, **options).cost
    assert cost.reused_tokens == dry.cost.tokens < cost.tokens / 10
    assert dry.estimated_tokens == pytest.approx(cost.tokens + cost.reused_tokens, rel=0.3)


@pytest.mark.parametrize(
    ("problem", "options", "cause"),
    [
        (Problem("Q?"), {}, "1 of 7 problems have no gold answer"),
        (Problem("Q?", answer=float("nan")), {}, "no gold answer"),
        (Problem("Q?", answer="?"), {}, "no gold answer"),
        (Problem("Q?", answer=1, choices=["x", "y"]), {}, "not its position"),
        (Problem("Q?", images=["gone.png"], answer=1), {}, "gone.png does not exist"),
        (Problem("Q?", images=[png()[:-40]], answer=1), {}, "broken"),
        (Problem("Q?", answer=1), {"method": "exact"}, "needs a fraction"),
        (Problem("Q?", answer=1), {"fraction": 10}, "pass 0.1"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_spent(problem, options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        annotate([*counting_problems(), problem], Counting(fails_at=0), tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "cause"), [("Answer: 9", "almost never right"), ("Sorry, no idea.", "no readable answer")]
)
def test_a_hopeless_policy_is_reported_early(text, cause, tmp_path):
    asked = []

    class Hopeless:
        def complete(self, prompts):
            for each in prompts:
                asked.append(each)
                yield [Completion(text, 1)] * each.n

    with pytest.raises(UserWarning, match=cause), warnings.catch_warnings(action="error"):
        annotate(counting_problems(100), Hopeless(), tmp_path)
    assert len(asked) == 16


@pytest.mark.parametrize("reply", [lambda each: [], lambda each: ["text"] * each.n, lambda each: "text"])
def test_a_policy_that_breaks_the_protocol_is_told_so(reply, tmp_path):
    policy = type("Broken", (), {"complete": lambda self, prompts: map(reply, prompts)})()
    with pytest.raises(InputError, match="olicy"):
        annotate(counting_problems(1), policy, tmp_path)


def test_a_stopped_call_keeps_earlier_rows_and_claims_no_subset_or_estimate(tmp_path):
    annotate(counting_problems(2), Counting(), tmp_path)
    before, policy = rows_in(tmp_path), Counting()
    policy.max_new_tokens = 4096
    with pytest.warns(UserWarning, match="Stopped"):
        part = annotate(counting_problems(9), policy, tmp_path, method="full", fraction=0.5, max_tokens=2000)
    assert (part.rows, rows_in(tmp_path)) == (0, before) and 1900 < part.cost.tokens <= 2000
    with pytest.raises(InputError, match="dry run needs more"):
        annotate(counting_problems(9), policy, tmp_path / "dry", dry_run=True, max_tokens=30)


def test_gold_answers_as_datasets_have_them(tmp_path):
    golds = ["One and two.\n#### 3", "It is 1+2, so $\\boxed{3}$.", "<answer> 3 </answer>", None]
    problems = [Problem("Count.", images=[png()], answer=gold) for gold in golds] + [Problem("<image>Q?", answer=3)]
    with pytest.raises(InputError, match="1 of 4 problems have an <image> tag"):
        annotate(problems[:3] + problems[4:], Counting(), tmp_path)
    with pytest.warns(UserWarning, match="Skipped: 1 of"):
        rows = annotate(problems, Counting(slip=0), tmp_path, on_invalid="skip").dataset
    assert rows["mc_scores"] == [[1] * 4] * 12
    hopeless = [replace(each, source="hard", answer=9) for each in counting_problems(8)]
    with pytest.warns(UserWarning, match="In hard: The policy is almost never right"):
        annotate([*counting_problems(8), *hopeless], Counting(), tmp_path, method="fast")


def test_problems_in_every_form_give_the_same_rows(tmp_path):
    row = {"id": "p", "source": "s", "question": "Count.", "choices": ["4", "3"], "answer": "B"}
    picture().save(tmp_path / "a.png")
    forms = [
        [row | {"image": picture()}],
        Dataset.from_list([row | {"image": picture()}]),
        write_jsonl(tmp_path / "a.jsonl", [row | {"image": "a.png"}]),
        [Problem("Count.", images=picture(), id="p", source="s", choices=["4", "3"], answer="B")],
    ]
    policy = Counting()
    results = [annotate(each, policy, tmp_path / "run").dataset.to_list() for each in forms]
    assert all(each == results[0] for each in results) and results[0][0]["question"] == "Count.\n(A) 4\n(B) 3"
    assert (policy.prompts[0].question, policy.prompts[0].choices) == ("Count.", ("4", "3"))
    assert sum(each["mc_scores"][0] for each in results[0]) > 0 and len(annotate(forms[0], policy).dataset) == 4


def test_the_commands_take_what_annotate_wrote(cli, backbone_folder, tmp_path):
    (tmp_path / "a.png").write_bytes(png())
    write_jsonl(tmp_path / "p.jsonl", [{"question": f"Count {n}.", "image": "a.png", "answer": 3} for n in range(4)])
    with StandIn(key="sesame") as server:
        words = ["annotate", "p.jsonl", "--policy", server.url, "--api-key", "sesame", "--output", "run"]
        assert "tokens of exact, about" in cli(*words, "--fraction", 0.5, "--dry-run").stdout
        assert "saving against full" in cli(*words, "--fraction", 0.5).stdout
        cli(*words)
        assert "another policy" in cli(*words, "--temperature", 0.5, fails=True).stderr
        assert "overwrite an input" in cli("annotate", "run", *words[2:], fails=True).stderr
    assert not any(b"sesame" in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
    cli("select", "run", "--fraction", 0.5, "--output", "subset.jsonl", "--report", "report.html")
    assert (
        len(read_jsonl(tmp_path / "subset.jsonl")) == 8 and "data:image/jpeg" in (tmp_path / "report.html").read_text()
    )
    cli("train", "--dataset", "run", "--backbone", backbone_folder("idefics3"), "--output-dir", "model")


def test_a_killed_command_loses_only_the_requests_in_flight(tmp_path):
    problems = write_jsonl(tmp_path / "p.jsonl", [{"question": f"Count {n}.", "answer": 3} for n in range(20)])
    with StandIn(seconds=0.01) as server:
        annotate(problems, load_policy(server.url), tmp_path / "whole")
        needed, server.requests = server.requests, 0
        words = ["annotate", problems, "--policy", server.url, "--output", tmp_path / "run", "--concurrency", "4"]
        with subprocess.Popen([sys.executable, "-m", "hf_bis", *words]) as process:
            while server.requests < needed // 2 and process.poll() is None:
                time.sleep(0.005)
            process.kill()
        assert process.returncode == -signal.SIGKILL
        annotate(problems, load_policy(server.url), tmp_path / "run")
    assert rows_in(tmp_path / "run") == rows_in(tmp_path / "whole") and server.requests <= needed + 16
    assert json.loads((tmp_path / "run" / "annotation.json").read_bytes())["format_version"] == 1


def test_a_solution_that_loops_past_the_limit_on_steps_is_left_out(tmp_path):
    class Looping:
        def complete(self, prompts):
            return (
                [Completion("x\n\n" * 10_001 * (j == 0) + "Answer: 3", 1) for j in range(each.n)] for each in prompts
            )

    assert annotate(counting_problems(1), Looping(), tmp_path, method="fast").rows == 3
