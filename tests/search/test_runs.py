import json
import shlex
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from datasets import Dataset, Image

from benchmarks.stand_in import StandIn
from hf_bis import InputError, Problem, load_image, load_policy, load_problems, rerank, solve, solve_many
from hf_bis.generation.policy import RefusedPrompt
from hf_bis.modeling.incremental import IncrementalPool
from hf_bis.serving.limits import Limits
from tests.conftest import ROOT
from tests.samples import (
    Counting,
    Scorer,
    Spotting,
    computed_tokens,
    counting_problems,
    flat,
    picture,
    png,
    read_jsonl,
    served,
    write_jsonl,
)

METHODS = ["adaptive", "beam", "best-of-n"]


def points(solving):
    return {(each.method, each.n): each for each in solving.comparison}


@pytest.mark.parametrize("method", METHODS)
def test_many_at_once_equal_one_at_a_time(method):
    problems = counting_problems(8, images=[picture()])
    alone = [solve(each.question, Counting(), Scorer(), images=each.images, method=method) for each in problems]
    assert solve_many(problems, Counting(), Scorer(), method=method).solutions == alone


def test_the_comparison_is_what_separate_runs_give(tmp_path):
    problems, policy = counting_problems(40), Counting(slip=0.4)
    solving = solve_many(problems, policy, Spotting(), tmp_path, method=METHODS)
    found = points(solving)
    assert solving.generated_tokens == policy.tokens and solving.accuracy == found["adaptive", 16].accuracy.value
    for key, n in [(("one sample", 1), 1), (("best-of-n", 4), 4)]:
        own = solve_many(problems, Counting(slip=0.4), Spotting(), method="best-of-n", n=n)
        assert (found[key].accuracy.value, found[key].tokens) == (own.accuracy, own.generated_tokens / 40)
    solve_many(problems, policy, Spotting(), tmp_path, method="best-of-n")
    votes = rerank(None, tmp_path).curves.accuracy["majority vote"][-1].value
    assert found["majority vote", 16].accuracy.value == pytest.approx(votes)
    beam, best = found["beam", 16], found["best-of-n", 16]
    assert (beam.share, beam.lead.value) == (beam.tokens / best.tokens, beam.accuracy.value - best.accuracy.value)
    assert len(json.loads((tmp_path / "comparison.json").read_bytes())) == len(found)
    assert (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("method", METHODS)
def test_every_method_stands_beside_one_sample_and_a_vote(method):
    table = repr(solve_many(counting_problems(), Counting(), Spotting(), method=method))
    assert all(words in table for words in ("one sample", "majority vote", method))


def test_without_gold_answers_there_is_no_comparison_and_no_outdated_one(tmp_path):
    solve_many(counting_problems(2), Counting(), Spotting(), tmp_path)
    solving = solve_many(
        [{"question": "Count to three, number 0."}, {"question": "More.", "answer": "?"}],
        Counting(),
        Spotting(),
        tmp_path,
    )
    assert (solving.accuracy, solving.correct) == (None, [None, None]) and "no gold answer" in repr(solving)
    assert not list(tmp_path.glob("comparison.*"))


@pytest.mark.parametrize("method", METHODS)
def test_a_stopped_run_resumes_to_the_same_file(method, tmp_path):
    problems, whole = counting_problems(12), Counting()
    solve_many(problems, whole, Spotting(), tmp_path / "whole", method=method)
    (stopped := Counting(fails_at=len(whole.prompts) // 2)).concurrency = 2
    with pytest.raises(KeyboardInterrupt):
        solve_many(problems, stopped, Spotting(), tmp_path / "run", method=method)
    with pytest.raises(InputError, match="no solutions yet"):
        load_problems(tmp_path / "run")
    assert solve_many(problems, Counting(), Spotting(), tmp_path / "run", method=method).generated_tokens < whole.tokens
    assert read_jsonl(tmp_path / "run" / "solutions.jsonl") == read_jsonl(tmp_path / "whole" / "solutions.jsonl")
    assert solve_many(problems, Counting(fails_at=0), Spotting(), tmp_path / "run", method=method).generated_tokens == 0


def test_a_folder_refuses_another_model_policy_or_seed(tmp_path):
    problems = counting_problems(3)
    solve_many(problems, Counting(), Scorer(), tmp_path)
    (named := Counting()).fingerprint = "other"
    for words, policy, scorer, seed in [
        ("model", Counting(), Scorer(1), 0),
        ("policy", named, Scorer(), 0),
        ("seed", Counting(), Scorer(), 1),
    ]:
        with pytest.raises(InputError, match=f"another {words}"):
            solve_many(problems, policy, scorer, tmp_path, seed=seed)


def test_a_changed_picture_is_solved_again_and_a_changed_answer_is_graded_again(tmp_path):
    (path := tmp_path / "a.png").write_bytes(png(0))
    (scorer := Spotting()).fingerprint = "spotting"

    def run(answer):
        return solve_many([Problem("Count.", images=[path], answer=answer)], Counting(0), scorer, tmp_path / "run")

    assert run(3).accuracy == 1 and (run(4).accuracy, run(4).generated_tokens) == (0, 0)
    path.write_bytes(png(1))
    assert run(3).generated_tokens > 0


def test_a_refused_problem_counts_as_wrong_and_is_tried_again(tmp_path):
    class Choosy(Counting):
        def complete(self, prompts):
            for prompt in prompts:
                if "number 1" in prompt.question:
                    raise RefusedPrompt("Too long.")
                yield from super().complete([prompt])

    with pytest.warns(UserWarning, match="refused 1 of"):
        assert solve_many(counting_problems(3), Choosy(0), Spotting(), tmp_path).correct == [True, False, True]
    assert rerank(None, tmp_path).accuracy == pytest.approx(2 / 3)
    assert solve_many(counting_problems(3), Counting(0), Spotting(), tmp_path).accuracy == 1


def test_many_problems_are_in_flight_and_a_dying_server_loses_no_finished_one(tmp_path):
    problems = counting_problems(40)
    with StandIn(seconds=0.05) as server:
        policy = load_policy(server.url, max_retries=0)
        limit = server.requests + 60
        server.behaviour.fault = lambda number, _: 503 if number > limit else None
        with pytest.raises(ConnectionError):
            solve_many(problems, policy, Spotting(), tmp_path)
        done = sum(len(path.read_bytes().splitlines()) for path in (tmp_path / "search.results").iterdir())
        server.behaviour.fault = lambda *_: None
        assert solve_many(problems, policy, Spotting(), tmp_path).accuracy == 1
    assert done > 5 and server.most_in_flight > 10


@pytest.mark.parametrize("method", ["adaptive", "beam"])
def test_only_as_many_problems_keep_their_keys_and_values_as_fit(tiny, method, monkeypatch):
    class Counted(IncrementalPool):
        def add(self, number, problem):
            super().add(number, problem)
            counts.append(len(self._prefixes))

    model, counts = tiny("llama"), []
    expected = solve_many(counting_problems(5), Counting(), model, method=method, n=4)
    monkeypatch.setattr(model, "incremental_pool", lambda: Counted(model, 2, 1 << 20))
    found = solve_many(counting_problems(5), Counting(), model, method=method, n=4)
    # Every beam waits for a place.
    assert len(counts) == 5 or method == "adaptive"
    assert max(counts) == 2 and [each.steps for each in found.solutions] == [each.steps for each in expected.solutions]


def test_a_subclass_and_a_wrapper_have_their_own_incremental_called_within_the_memory(tiny):
    model, limits = tiny("llama"), []

    def incremental(_, question, **options):
        limits.append(options["max_memory"])
        return model.incremental(question, **options)

    subclass = type("Subclass", (type(model),), {"incremental": incremental})
    wrapper = type("Wrapper", (), {"incremental": incremental, "__getattr__": lambda _, name: getattr(model, name)})
    for scorer in (subclass(model.backbone, model.processor, model.settings), wrapper()):
        solve("Q?", Counting(), scorer, method="beam", n=2)
    assert limits == [model.incremental_pool().max_memory] * 2


def test_beams_share_passes_and_find_what_each_finds_through_a_users_incremental_scorer(tiny):
    model = tiny("llama")
    own, counts = SimpleNamespace(score=model.score, incremental=model.incremental), computed_tokens(model)
    apart = solve_many([replace(each, answer=None) for each in counting_problems(12)], Counting(), own, method="beam")
    passes, tokens = len(counts), sum(counts)
    together = solve_many(
        [replace(each, answer=None) for each in counting_problems(12)], Counting(), model, method="beam"
    )
    assert [each.steps for each in together.solutions] == [each.steps for each in apart.solutions]
    assert len(counts) - passes < passes / 2 and sum(counts) == 2 * tokens


def test_the_command_writes_a_folder_that_moves_and_feeds_rerank(cli, saved_model, tmp_path):
    (tmp_path / "a.png").write_bytes(png())
    rows = [{"question": f"Count {n}.", "image": "a.png", "answer": "B", "choices": ["4", "3"]} for n in range(3)]
    write_jsonl(tmp_path / "problems.jsonl", rows)
    with StandIn(key="secret") as server:
        words = [
            "solve",
            saved_model,
            "problems.jsonl",
            "--policy",
            server.url,
            "--api-key",
            "secret",
            "--output",
            "run",
        ]
        printed = cli(*words, "--n", 4, "--method", "best-of-n", "--method", "beam").stdout
        assert "another dtype" in cli(*words, "--dtype", "bfloat16", fails=True).output
    assert all(each in printed for each in ("one sample", "majority vote", "best-of-n", "beam"))
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    (tmp_path / "a.png").unlink()
    stored = b"".join(path.read_bytes() for path in moved.rglob("*.json*"))
    assert b"secret" not in stored and str(tmp_path).encode() not in stored
    cli("rerank", saved_model, moved, "--output", "again")
    for solved, chosen in zip(
        read_jsonl(moved / "solutions.jsonl"), read_jsonl(tmp_path / "again" / "choices.jsonl"), strict=True
    ):
        assert flat(chosen["step_scores"]) == pytest.approx(flat(solved["step_scores"]), abs=1e-4)
        assert (chosen["answer"], chosen["choice_is_correct"]) == (solved["chosen_answer"], solved["choice_is_correct"])
    assert load_image(load_problems(moved)[0].images[0]).size == (40, 30)


def test_a_model_that_cannot_load_costs_no_token(cli, tmp_path, backbone_folder):
    write_jsonl(tmp_path / "problems.jsonl", [{"question": "Count."}])
    with StandIn() as server:
        words = ["problems.jsonl", "--policy", server.url, "--output", "run"]
        assert "not a whole" in cli("solve", backbone_folder("llama"), *words, fails=True).output
        assert "Count." not in json.dumps(server.last)


_PICTURE = {"bytes": png(), "path": "1.png"}
# Each benchmark's own columns and folders, with a problem of ours.
BENCHMARKS = {
    "AI4Math/MathVista": (
        "data/testmini-00000-of-00001.parquet",
        {"pid": "1", "question": "Count.", "image": "images/1.jpg", "decoded_image": _PICTURE, "choices": ["4", "3"]}
        | {"unit": None, "precision": None, "answer": "3", "query": "Count.\nChoices:\n(A) 4\n(B) 3"},
    ),
    "AI4Math/MathVerse": (
        "testmini.parquet",
        {"sample_index": "1", "question": "", "image": _PICTURE, "answer": "B", "question_for_eval": "Count."}
        | {"query_wo": "Count.\nChoices:\nA:4\nB:3", "query_cot": "Think. Count.\nChoices:\nA:4\nB:3"},
    ),
    "Hothan/OlympiadBench": (
        "OlympiadBench/OE_MM_maths_en_COMP/OE_MM_maths_en_COMP.parquet",
        {"id": 1, "question": "Count.<img_1>", "solution": ["So 3."], "final_answer": ["$3$"], "context": None}
        | {"image_1": _PICTURE, "image_2": None, "unit": None},
    ),
    "Cierra0506/MM-K12": (
        "data/test-00000-of-00001.parquet",
        {"id": "1", "question": "Count.", "answer": "3", "image": _PICTURE},
    ),
}


@pytest.mark.parametrize("name", BENCHMARKS)
def test_the_manuals_command_for_each_benchmark(name, cli, saved_model, tmp_path):
    (file, row), lines = BENCHMARKS[name], (ROOT / "docs" / "paper.md").read_text(encoding="utf-8").splitlines()
    (path := tmp_path / name / file).parent.mkdir(parents=True)
    dataset = Dataset.from_list([row])
    for column in [column for column, value in row.items() if value is _PICTURE]:
        dataset = dataset.cast_column(column, Image())
    dataset.to_parquet(path)
    config = path.stem.partition("-")[0]
    split = "train" if "Olympiad" in name else config
    files = [{"split": split, "path": file}]
    header = {"configs": [{"config_name": "default" if file.startswith("data/") else config, "data_files": files}]}
    (tmp_path / name / "README.md").write_text(f"---\n{json.dumps(header)}\n---\n")
    (line,) = [each for each in lines if each.startswith(f"hf-bis solve MODEL {name} ")]
    with StandIn() as server:
        cli(*shlex.split(line.replace("MODEL", str(saved_model)).replace("URL", server.url))[1:])
    (problem,) = load_problems(tmp_path / shlex.split(line)[-1])
    assert len(problem.images) == 1 and "Count." in problem.question
    assert rerank(None, [problem]).choices[0].correct == ["Slip" not in " ".join(each) for each in problem.steps]


def test_a_model_that_cannot_take_a_problems_images_costs_no_token(tiny):
    problems = [*counting_problems(3), Problem("Count.", images=[png(), png()])]
    with pytest.raises(InputError, match="text-only"):
        solve_many(problems, Counting(fails_at=0), tiny("llama"))
    with served(Spotting(), limits=Limits(images=1)) as url, pytest.raises(InputError, match="--max-images is 1"):
        solve_many(problems, Counting(fails_at=0), url)
