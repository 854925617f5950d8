import base64
import io
import json
import math
import multiprocessing
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from PIL import Image

from benchmarks.stand_in import StandIn
from hf_bis import InputError, Problem, RemoteRewardModel, evaluate, prm_reward, rerank, solve
from hf_bis.serving.limits import Limits
from tests.samples import Counting, Scorer, Spotting, flat, picture, png, served, write_jsonl

CANDIDATES = ["Count up.\n\nAnswer: 3", ["Slip up.", "Answer: 4"], ""]
BODY = {"query": "Count.", "documents": CANDIDATES}


def uri(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def saved(image, kind):
    image.save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def metric(url, name):
    return float(re.search(rf"^{re.escape(name)} (\S+)", httpx2.get(f"{url}/metrics").text, re.MULTILINE)[1])


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Held(Spotting):
    """Scores once it is released, and notes its batches. It fails on the question Boom."""

    def __init__(self):
        self.released, self.batches = threading.Event(), []

    def score_many(self, problems):
        self.batches.append([each.question for each in problems])
        assert self.released.wait(30)
        if "Boom" in self.batches[-1]:
            raise InputError("It went boom.")
        return [self.score("", each.steps) for each in problems]


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("qwen2_5_vl", max_length=400)


@pytest.fixture(scope="module")
def url(model):
    with served(model, limits=Limits(body_mib=1, images=2, candidates=4)) as address:
        yield address


def test_the_reply_has_the_shape_of_rerank(url, model):
    parts = [{"type": "image_url", "image_url": {"url": uri(png())}}, {"type": "text", "text": "Count."}]
    ranking = model.rank("Count.", CANDIDATES, images=[png()], rule="min")
    for body in (BODY | {"images": [uri(png())]}, BODY | {"query": {"content": parts}}):
        results = httpx2.post(f"{url}/v1/rerank", json=body | {"rule": "min", "model": "any"}).json()["results"]
        assert [(each["index"], each["steps"]) for each in results] == [(each.index, each.steps) for each in ranking]
        assert [each["relevance_score"] for each in results] == pytest.approx([ranking[0].score, ranking[1].score, 0])
        assert flat(each["step_scores"] for each in results) == pytest.approx(
            flat(each.step_scores for each in ranking)
        )
    (top,) = httpx2.post(f"{url}/rerank", json=BODY | {"top_n": 1, "return_documents": False}).json()["results"]
    assert top.keys() == {"index", "relevance_score", "step_scores"}
    assert httpx2.get(f"{url}/health").json() == {"status": "ok"}
    assert "/v1/rerank" in httpx2.get(f"{url}/openapi.json").json()["paths"]
    assert httpx2.get(url, follow_redirects=True).url.path == "/docs"


def test_coheres_own_clients_work():
    import cohere

    documents = ["Slip up.\n\nAnswer: 4", "Count up.\n\nAnswer: 3"]
    with served(Spotting(), api_key="secret") as address:
        old = cohere.Client("secret", base_url=address)
        (top,) = old.rerank(query="Count.", documents=[{"text": each} for each in documents], top_n=1).results
        assert (top.index, top.document.text, top.step_scores) == (1, documents[1], [0.99, 0.99])
        new = cohere.ClientV2("secret", base_url=address).rerank(model="prm", query="Count.", documents=documents)
        assert [each.index for each in new.results] == [1, 0]
        with pytest.raises(cohere.UnauthorizedError):
            cohere.Client("wrong", base_url=address).rerank(query="Count.", documents=documents)


def test_32_clients_get_the_local_scores_while_bad_requests_fail(url, model):
    problems = [
        Problem(f"Q{n}?", [[f"Step {n}.", "Done."], "One."] * (1 + n % 3), [picture(n)] * (n % 3)) for n in range(64)
    ]
    remote = RemoteRewardModel(url)

    def ask(problem):
        assert httpx2.post(f"{url}/v1/rerank", json=BODY | {"documents": ["x" * 500]}).status_code == 422
        return remote.score(problem.question, problem.candidates, images=problem.images)

    expected = flat(flat(model.score_many(problems)))
    with ThreadPoolExecutor(32) as pool:
        assert flat(flat(pool.map(ask, problems))) == pytest.approx(expected, abs=1e-4)
    assert flat(flat(remote.score_many(problems))) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"documents": ["a"] * 5}, 422, "5 documents, and the limit is 4"),
        ({"images": [uri(png())] * 3}, 422, "3 images"),
        ({"query": "x" * (1 << 20)}, 413, "1 MiB"),
        ({"documents": ["x" * 500]}, 422, "length limit"),
        ({"documents": [["x"] * 10_001]}, 422, "10,000 steps"),
        ({"documents": "text"}, 422, "documents"),
        ({"documents": [{"content": [{"type": "image_url", "image_url": uri(png())}]}]}, 422, "documents"),
        ({"documents": ["\ud83d"]}, 422, "nicode"),
        ({"documents": ["<think>\ud83d</think>a"]}, 422, "nicode"),
        ({"image": uri(png())}, 422, "is images"),
        ({"documents": [[1] * 2000] * 100}, 422, "documents"),
        ({"images": [uri(saved(Image.new("1", (100_000, 1)), "PNG"))]}, 422, "padded"),
        ({"query": None}, 422, "query"),
        ({"top_n": -1}, 422, "top_n"),
        ({"images": [uri(png()[:-40])]}, 422, "broken"),
        ({"images": [uri(b"text")]}, 422, "not a picture"),
        ({"images": [uri(saved(picture(), "EPS"))]}, 422, "one of the formats"),
        ({"images": [uri(saved(Image.new("1", (7000, 7000)), "PNG"))] * 2}, 422, "pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_a_short_message_with_the_cause(url, changes, status, words):
    response = httpx2.post(
        f"{url}/v1/rerank", content=json.dumps(BODY | changes), headers={"content-type": "application/json"}
    )
    assert (response.status_code, len(response.content) < 1000) == (status, True)
    assert words in response.json()["message"]


def test_a_body_without_a_stated_length_or_type_is_refused_too(url):
    chunks, kind = (b" " * 65536 for _ in range(17)), {"content-type": "application/json"}
    assert httpx2.post(f"{url}/v1/rerank", content=chunks, headers=kind).status_code == 413
    assert "Content-Type" in httpx2.post(f"{url}/v1/rerank", content=json.dumps(BODY)).json()["message"]
    assert httpx2.post(f"{url}/v1/rerank", content=b"{", headers=kind).status_code == 422


def test_the_server_opens_no_path_and_fetches_no_url(url, tmp_path):
    (tmp_path / "a.png").write_bytes(png())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for place in (
            str(tmp_path / "a.png"),
            (tmp_path / "a.png").as_uri(),
            f"http://127.0.0.1:{listener.getsockname()[1]}/a.png",
        ):
            parts = {"content": [{"type": "image_url", "image_url": {"url": place}}]}
            for changes in ({"images": [place]}, {"query": parts}):
                assert "data URI" in httpx2.post(f"{url}/v1/rerank", json=BODY | changes).json()["message"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_waiting_requests_share_a_batch_in_which_a_bad_one_fails_alone_and_the_queue_has_an_end():
    scorer, questions = Held(), ["First", "A", "Boom", "B", "C"]
    with served(scorer, limits=Limits(queue=5)) as address, ThreadPoolExecutor(6) as pool:

        def ask(question):
            return httpx2.post(f"{address}/v1/rerank", json=BODY | {"query": question}, timeout=60)

        replies = [pool.submit(ask, "First")]
        until(lambda: scorer.batches)
        replies += [pool.submit(ask, each) for each in questions[1:]]
        until(lambda: metric(address, "hf_bis_queue") == 5)
        refused = ask("Late")
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert httpx2.get(f"{address}/health").is_success
        with pytest.raises(ConnectionError, match="queue is full"):
            RemoteRewardModel(address, patience=0).score("Impatient", CANDIDATES)
        patient = pool.submit(RemoteRewardModel(address).score, "Patient", CANDIDATES)
        scorer.released.set()
        assert [each.result().status_code for each in replies] == [200, 200, 422, 200, 200]
        assert {*questions[1:]} <= {*scorer.batches[1]} and len(patient.result()) == 3
        until(lambda: metric(address, 'hf_bis_requests_total{status="200"}') >= 7)


def test_a_request_whose_client_left_is_not_scored():
    scorer, body = Held(), json.dumps(BODY | {"query": "Gone"})
    with served(scorer) as address, ThreadPoolExecutor(1) as pool:
        first = pool.submit(RemoteRewardModel(address).score, "First", CANDIDATES)
        until(lambda: scorer.batches)
        for sent in (body, body[:10]):
            with socket.create_connection(("127.0.0.1", httpx2.URL(address).port)) as connection:
                head = "POST /v1/rerank HTTP/1.1\r\nHost: a\r\nContent-Type: application/json"
                connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{sent}".encode())
                until(lambda: metric(address, "hf_bis_queue") == 2)
            until(lambda: metric(address, "hf_bis_queue") == 1)
        scorer.released.set()
        assert first.result() == RemoteRewardModel(address).score("Last", CANDIDATES)
    assert scorer.batches == [["First"], ["Last"]]


def test_the_key_guards_scores_and_is_never_shown(monkeypatch):
    with served(Spotting(), api_key="secret") as address:
        assert [httpx2.get(f"{address}{path}").status_code for path in ("/health", "/v1/models")] == [200, 401]
        assert {httpx2.post(f"{address}{path}", json=BODY).status_code for path in ("/rerank", "/v2/rerank")} == {401}
        with pytest.raises(InputError, match="HF_BIS_API_KEY") as caught:
            RemoteRewardModel(address, api_key="wrong").score("Q?", ["a"])
        monkeypatch.setenv("HF_BIS_API_KEY", "secret\n")
        remote = RemoteRewardModel(f"{address}/v1/")
        assert remote.score("Q?", ["a"]) == [[0.99]]
    assert "wrong" not in str(caught.value) and "secret" not in repr(remote)
    with pytest.raises(InputError) as caught:
        RemoteRewardModel("http://me:secret@localhost:1")
    assert "secret" not in str(caught.value)


def test_the_client_names_what_is_wrong(url):
    with pytest.raises(InputError, match=r"Problem 7: Candidate 1 is past"):
        list(RemoteRewardModel(url).score_many([Problem("Q?", ["a", "x" * 500], id="7")]))
    assert math.isnan(RemoteRewardModel(url).score("Q?", ["x" * 500], on_overflow="nan")[0][0])
    with StandIn() as other, pytest.raises(InputError, match="did not answer as hf-bis serve"):
        RemoteRewardModel(other.url).score("Q?", ["a"])
    with pytest.raises(ConnectionError, match="does not answer"):
        RemoteRewardModel(other.url).score("Q?", ["a"])


def test_a_server_that_comes_back_with_another_model_is_noticed(tmp_path):
    problems = [Problem("Q?", ["a", "b"], answer=1)]
    with served(Scorer(0)) as address:
        rerank(remote := RemoteRewardModel(address), problems, tmp_path)
    with served(Scorer(1), port=httpx2.URL(address).port):
        with pytest.raises(InputError, match="another model"):
            remote.score("Q?", ["a"])
        with pytest.raises(InputError, match="another model"):
            rerank(remote, problems, tmp_path)
        assert remote.score("Q?", ["a"]) == Scorer(1).score("Q?", [["a"]])


def test_a_client_works_in_other_processes():
    with served(Scorer()) as address:
        remote, context = RemoteRewardModel(address), multiprocessing.get_context("fork")
        assert pickle.loads(pickle.dumps(remote)).score("Q?", ["a"]) == remote.score("Q?", ["a"])

        def work(name):
            os._exit(any(remote.score(f"{name}{n}", ["a"]) != Scorer().score(f"{name}{n}", [["a"]]) for n in range(20)))

        children = [context.Process(target=work, args=[name]) for name in "ab"]
        for child in children:
            child.start()
        assert [child.join(60) or child.exitcode for child in children] == [0, 0]


def test_functions_and_commands_take_a_url_where_they_take_a_model(url, model, cli, tmp_path):
    model.settings.threshold = 0.3
    labelled = [Problem("Q?", [["One.", "Two."]], [picture()], step_labels=[[1, -1]])]
    remote, local = evaluate(url, labelled), evaluate(model, labelled)
    assert (remote.threshold, remote.auc, remote.overall_f1) == (0.3, local.auc, local.overall_f1)
    assert (
        solve("Count.", Counting(), url, method="beam").steps == solve("Count.", Counting(), model, method="beam").steps
    )
    call = {"prompts": ["Q?"] * 6, "completions": [*"abcd", "", "x" * 500]}
    assert prm_reward(url)(**call) == pytest.approx(prm_reward(model)(**call), abs=1e-5)
    write_jsonl(tmp_path / "data.jsonl", [{"question": "Q?", "answer": 3, "candidates": ["Answer: 3", "Answer: 4"]}])
    assert "best-of-N" in cli("rerank", url, "data.jsonl").stdout
    assert "hf-bis serve" in cli("rerank", url, "data.jsonl", "--dtype", "float16", fails=True).output


@pytest.mark.parametrize("host", ["0.0.0.0", ""])
@pytest.mark.parametrize("key", [[], ["--api-key", " "]])
def test_other_addresses_need_a_key(cli, host, key):
    assert "set a key" in cli("serve", "no-model", "--host", host, *key, fails=True).output


def test_a_port_that_is_taken_is_named_before_the_model_loads(cli, url):
    assert "Could not listen" in cli("serve", "no-model", "--port", httpx2.URL(url).port, fails=True).output


def test_the_command_finishes_its_requests_on_sigterm(saved_model):
    command = [sys.executable, "-m", "hf_bis", "serve", saved_model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(8) as pool:
        try:
            address = next(
                line.split()[-1] for line in server.stderr if line.startswith("Serving model at http://127.0.0.1:")
            )
            body = {"query": "Q?", "documents": [f"{n} " * 1500 for n in range(8)]}
            replies = [pool.submit(httpx2.post, f"{address}/v1/rerank", json=body, timeout=120) for _ in range(8)]
            until(lambda: metric(address, "hf_bis_queue") + sum(each.done() for each in replies) >= 8)
            server.send_signal(signal.SIGTERM)
            assert not all(each.done() for each in replies)
            assert [len(each.result().json()["results"]) for each in replies] == [8] * 8
            assert server.wait(60) == 0
        finally:
            server.kill()
