import asyncio
import base64
import io
import random
import threading

import pytest
from PIL import Image

from benchmarks.stand_in import StandIn, continuation
from hf_bis import InputError, Problem, Prompt, annotate, load_policy
from tests.samples import Counting, counting_problems, png

FLAGS = ("continue_final_message", "add_generation_prompt")
CONTINUING = {
    "vLLM": {},
    "a template that thinks and trims": {"thinks": True, "trims": True},
    "llama-server": {"continues": "always", "repeats": True, "counts_one": True, "max_n": 4, "names_stop": False},
    "llama-server with 16 slots": {"continues": "always", "repeats": True, "counts_one": True, "names_stop": False},
    "Ollama": {"continues": "always", "ignores_n": True, "names_stop": False},
    "one that refuses the flags": {"continues": "always", "refused": (*FLAGS, "top_k")},
    "one seed for all choices": {"same_seed": True},
}
NOT_CONTINUING = {
    "starts a new turn": {
        "continues": "never",
        "refused": (*FLAGS, "top_k"),
        "refusal": 422,
        "ignores_n": True,
        "greedy": True,
    },
    "starts a new": {"continues": "never"},
    "ignores an assistant's message": {"continues": "ignored"},
    "reports no token counts": {"usage": False},
}


def annotated(policy, folder, count=3, **options):
    return annotate(counting_problems(count), policy, folder, **options)


@pytest.mark.parametrize("name", CONTINUING)
def test_every_server_that_continues_gives_the_same_rows_and_true_counts(name, tmp_path):
    with StandIn(**CONTINUING[name]) as server:
        policy, server.tokens = load_policy(server.url), 0
        result = annotated(policy, tmp_path / "served")
        assert result.dataset.to_list() == annotated(Counting(), tmp_path / "own").dataset.to_list()
        assert result.cost.tokens == server.tokens and (policy.max_n == 16) == name.startswith(
            ("vLLM", "a template", "one that")
        )
        whole = continuation(["Count up to 1."], 5).strip().split("\n\n")
        for at in (0, 2):
            ((step,),) = policy.complete([Prompt("Q?", steps=["Count up to 1.", *whole[:at]], seed=5, one_step=True)])
            assert (step.text.strip(), step.finish) == (whole[at], "end" if at else "step")
    assert not any(each.name == "hf_bis" for each in threading.enumerate())


@pytest.mark.parametrize("cause", NOT_CONTINUING)
def test_a_server_that_cannot_continue_is_refused_by_name_and_the_advice_works(cause, tmp_path):
    with StandIn(**NOT_CONTINUING[cause]) as server:
        policy = load_policy(server.url)
        assert len({each.text for each in next(policy.complete([Prompt("Q?", n=8)]))}) > 1
        before = server.requests
        with pytest.raises(InputError, match=f"{server.url} {cause}.*--steps-in user"):
            annotated(policy, tmp_path / "served")
        assert server.requests == before
        result = annotated(load_policy(server.url, steps_in="user"), tmp_path / "served")
    assert result.dataset.to_list() == annotated(Counting(), tmp_path / "own").dataset.to_list()


def test_a_request_holds_the_sampling_defaults_the_choices_and_upright_pictures():
    exif, turned = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.new("RGB", (40, 20)).save(turned, "JPEG", exif=exif)
    with StandIn() as server:
        policy = load_policy(server.url.removesuffix("/v1"), instruction="Go on.")
        list(policy.complete([Prompt("<image>\nQ?", [png(), turned.getvalue()], ["a", "b"], 2, 7, choices=["x", "y"])]))
    (*pictures, text), begun = (each["content"] for each in server.last.pop("messages"))
    assert (text["text"], begun) == ("Q?\n(A) x\n(B) y\n\nGo on.", "a\n\nb")
    first, second = (base64.b64decode(each["image_url"]["url"].partition(",")[2]) for each in pictures)
    assert first == png() and Image.open(io.BytesIO(second)).size == (20, 40)
    assert (
        server.last.items()
        >= {"temperature": 1, "top_p": 1, "top_k": 50, "min_p": 0, "max_tokens": 4096, "seed": 7}.items()
    )


def test_failed_requests_are_retried_and_never_count_as_wrong(tmp_path):
    rng = random.Random(0)

    def fault(number, _):
        return {20: "drop", 25: "garbled", 30: "abort"}.get(number) or rng.choice([429, 500, 503, *[None] * 9])

    with StandIn(fault=fault) as server:
        result = annotated(load_policy(server.url), tmp_path / "served", fraction=0.5)
    assert result.dataset.to_list() == annotated(Counting(), tmp_path / "own", fraction=0.5).dataset.to_list()


def test_a_dead_server_stops_the_run_and_another_takes_over(tmp_path):
    with StandIn(fault=lambda number, _: number > 20 and "drop") as dying, StandIn() as other:
        alone, both = (load_policy(urls, max_retries=0) for urls in (dying.url, [dying.url, other.url]))
        with pytest.raises(ConnectionError, match="does not answer"):
            annotated(alone, tmp_path / "served", 8)
        result = annotated(both, tmp_path / "served", 8)
    assert result.dataset.to_list() == annotated(Counting(), tmp_path / "own", 8).dataset.to_list()
    assert result.cost.reused_tokens > 0


def test_requests_that_share_one_context_are_sent_fewer_at_a_time(tmp_path):
    with StandIn(seconds=0.002) as server:
        policy = load_policy(server.url, max_retries=0)
        server.behaviour.fault = lambda *_: server.in_flight > 4 and "crowded"
        result = annotated(policy, tmp_path / "served")
    assert result.dataset.to_list() == annotated(Counting(), tmp_path / "own").dataset.to_list()


def test_a_question_stays_with_one_of_several_servers(tmp_path):
    seen = [set(), set()]
    first, second = (StandIn(fault=lambda _, body, own=own: own.add(body["messages"][0]["content"])) for own in seen)
    with first, second, StandIn(models=("other",)) as other:
        annotated(load_policy([first.url, second.url]), tmp_path, 12)
        with pytest.raises(InputError, match="different models"):
            load_policy([first.url, other.url])
    assert len(seen[0] & seen[1]) == 1 and min(map(len, seen)) > 2


@pytest.mark.parametrize("options", [{}, {"fraction": 0.25}, {"method": "fast"}])
def test_a_problem_that_the_server_cannot_take_is_left_out_and_named(options, tmp_path):
    problems = counting_problems(8)
    bad = [Problem("word " * 200, [["a", "b"]], answer=3, id="long")] * 2 + [Problem("Crash.", answer=3)]
    with StandIn(context=150, fault=lambda _, body: "Crash" in str(body) and 504) as server:
        policy = load_policy(server.url)
        with pytest.warns(UserWarning, match="Left out 3 of the problems.*Problem long.*context length"):
            result = annotate([*problems, *bad], policy, tmp_path / "served", **options)
        with pytest.raises(InputError, match="refused every problem"):
            annotate(bad, policy, tmp_path / "served", **options)
    assert result.dataset.to_list() == annotate(problems, Counting(), tmp_path / "own", **options).dataset.to_list()


@pytest.mark.parametrize("options", [{}, {"fraction": 0.1}])
def test_concurrency_is_reached_and_never_passed(options, tmp_path):
    with StandIn() as server:
        policy, server.behaviour.seconds = load_policy(server.url, concurrency=24), 0.1
        annotate(counting_problems(30), policy, tmp_path, rollouts=1, continuations=2, **options)
    assert server.most_in_flight == 24


def test_a_limit_of_tokens_holds_with_many_requests_in_flight(tmp_path):
    with StandIn() as server:
        policy, server.tokens = load_policy(server.url, max_new_tokens=20), 0
        with pytest.warns(UserWarning, match="Stopped at the limit"):
            annotated(policy, tmp_path, 10, max_tokens=2000)
    assert 1980 < server.tokens <= 2000


def test_a_key_goes_only_where_it_is_asked_for_and_into_no_message(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sesame")
    with StandIn() as open_to_all, StandIn(key="sesame") as locked:
        shown = [repr(load_policy(each.url)) for each in (open_to_all, locked)]
        with pytest.raises(InputError, match=r"401.*--api-key") as error:
            load_policy(locked.url, api_key="mistaken")
        for url in (f"{locked.url}?key=hidden", locked.url.replace("//", "//me:hidden@")):
            with pytest.raises(InputError, match=f"URL of {locked.url} holds a secret"):
                load_policy(url)
        shown.append(load_policy(open_to_all.url, extra_body={"key": "sesame"}).fingerprint)
    assert "sesame" not in open_to_all.keys and "sesame" not in str(shown)
    assert "mistaken" not in str(error.value) and error.value.__suppress_context__


def test_mistakes_in_naming_a_policy():
    with StandIn(models=("a", "b")) as server:
        assert load_policy(server.url, model="b").model == "b"
        with pytest.raises(InputError, match=r"lists a, b\. Name the model"):
            load_policy(server.url)
    for name, cause in [(server.url, "does not answer"), ("localhost:8000/v1", "starts with http")]:
        with pytest.raises(InputError, match=cause):
            load_policy(name)


def test_it_works_where_an_event_loop_runs_already(tmp_path):
    async def in_a_notebook():
        return annotated(load_policy(server.url), tmp_path, 1)

    with StandIn() as server:
        assert asyncio.run(in_a_notebook()).rows == 4
