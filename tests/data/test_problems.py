"""Candidates, questions and pictures in the forms in which users have them."""

import base64
import json
import re
import shlex
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from datasets import Dataset

from hf_bis import InputError, Problem, load_image, load_problems, load_rollouts, rerank
from tests.samples import Scorer, picture, png, read_jsonl, write_jsonl

ASKED = {"question": "Add 2 and 3.", "answer": "5"}
TEXTS = ["Add.\n\nThe answer is 5.", "Add.\n\nThe answer is 6."]
STEPS = [text.split("\n\n") for text in TEXTS]
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Add 2 and 3."}]
LAYOUTS = {
    "one response per row": [ASKED | {"id": number, "response": text} for number, text in enumerate(TEXTS)],
    "one verdict per row": [{"query": "Add 2 and 3.", "prediction": text, "is_correct": "5" in text} for text in TEXTS],
    "steps per row": [ASKED | {"parsed_steps": steps} for steps in STEPS],
    "prompt and completions": [{"prompt": "Add 2 and 3.", "completions": TEXTS, "labels": [1, 0]}],
    "RLHFlow": [{"prompt": "Add 2 and 3.", "answers": [" ки\n".join(each) + " ки" for each in STEPS], "label": [1, 0]}],
    "verl": [{"prompt": MESSAGES, "responses": TEXTS, "reward_model": {"ground_truth": "5"}}],
    "lm-evaluation-harness": [{"doc": {"problem": "Add 2 and 3."}, "target": "5", "resps": [TEXTS]}],
    "choices": [ASKED | {"answer": "B", "options": ["6", "5"], "completions": TEXTS}],
    "choices in columns": [ASKED | {"answer": "B", "A": "6", "B": "5", "completions": TEXTS}],
    "another tool's scores": [ASKED | {"completions": TEXTS, "scores": [[-3.4], [1.2]]}],
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_from_json_parquet_and_a_dataset(name, tmp_path):
    dataset = Dataset.from_list(LAYOUTS[name])
    dataset.to_parquet(tmp_path / "a.parquet")
    paths = [write_jsonl(tmp_path / "a.jsonl", LAYOUTS[name]), tmp_path / "a.parquet"]
    for path in paths:
        assert [(each.question, each.steps) for each in load_problems(path)] == [("Add 2 and 3.", STEPS)]
    for data in (*paths, dataset, LAYOUTS[name]):
        assert [each.correct for each in rerank(Scorer(), data).choices] == [[True, False]]


def test_rows_are_one_problem_only_if_their_pictures_are_the_same(tmp_path):
    rows = [ASKED | {"image": f"{number % 2}.png", "response": text} for number, text in enumerate(["a", "b", "", "d"])]
    assert [each.steps for each in load_problems(write_jsonl(tmp_path / "a.jsonl", rows))] == [
        [["a"], []],
        [["b"], ["d"]],
    ]


def test_trls_steps_stay_steps(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Q?", "completions": STEPS[0], "labels": [True, False]}])
    assert load_problems(path)[0].steps == STEPS[:1]
    assert len(rerank(Scorer(), path).choices[0].step_scores) == 1


@pytest.mark.parametrize("indent", [None, 2])
def test_an_object_that_is_keyed_by_id(tmp_path, indent):
    rows = {str(number): ASKED | {"question": f"Q{number}?", "response": "5"} for number in range(900)}
    (path := tmp_path / "a.json").write_text(json.dumps(rows, indent=indent))
    assert [each.id for each in load_problems(path)] == list(rows)
    with pytest.raises(InputError, match=r"^.{50,900}$"):
        load_rollouts(path)


@pytest.mark.parametrize(
    ("rows", "advice", "steps"),
    [
        ([ASKED | {"annotation": {"image": "0.png"}, "completions": ["a"]}], "--column images=annotation.image", 1),
        ([ASKED | {"chain": ["a", "b", "c"]}], "--column steps=COLUMN", 3),
        ([ASKED | {"completions": ["a"]}, {"completions": ["a"]}], "--on-invalid skip", 1),
        ([{"question": "Q?", "steps": ["a"], "mc_scores": each} for each in ([1], [1, 1])], "--on-invalid skip", 1),
    ],
)
@pytest.mark.filterwarnings("ignore:Skipped 1")
def test_an_errors_advice_works(cli, saved_model, tmp_path, rows, advice, steps):
    (tmp_path / "0.png").write_bytes(png())
    words = ["rerank", saved_model, write_jsonl(tmp_path / "a.jsonl", rows), "--output", "out"]
    said = cli(*words, fails=True).stderr
    assert advice in said and all(flag in cli("rerank", "--help").stdout for flag in re.findall(r"--[a-z-]+", said))
    cli(*words, *shlex.split(advice.replace("COLUMN", "chain")))
    (row,) = read_jsonl(tmp_path / "out" / "scores.jsonl")
    assert (list(map(len, row["candidates"])), len(row["images"])) == ([steps], "image" in advice)


def test_what_would_be_misread_is_refused(tmp_path):
    nested = {"question": "Q?", "steps": ["a"], "mc_scores": [1], "meta": [{"n": 1}, {"img": "a"}]}
    with pytest.raises(InputError, match=r"'meta\.img' seems to hold images"):
        load_rollouts(write_jsonl(tmp_path / "a.jsonl", [nested]))
    with pytest.raises(InputError, match="steps=parsed_steps"):
        load_problems(
            write_jsonl(tmp_path / "b.jsonl", LAYOUTS["steps per row"]), columns={"candidates": "parsed_steps"}
        )
    with pytest.raises(InputError, match="the column 'question' is empty"):
        load_problems(write_jsonl(tmp_path / "c.jsonl", [{"question": "", "completions": TEXTS}]))
    with pytest.raises(InputError, match="not its position"):
        rerank(Scorer(), [ASKED | {"answer": 1, "choices": ["six", "five"], "completions": TEXTS}])
    with pytest.raises(InputError, match="between 0 and 1"):
        rerank(None, LAYOUTS["another tool's scores"])


@pytest.fixture
def served(tmp_path):
    """The URL of `png()` on loopback, and the requests that were made."""
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    (tmp_path / "0.png").write_bytes(png())
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/0.png", requests
        server.shutdown()


def test_every_form_of_a_picture_and_of_a_question_scores_alike(tiny, served):
    import torch

    model, pixels = tiny("qwen2_5_vl"), np.array(picture(0, (40, 30)))
    uri, tensor = f"data:image/png;base64,{base64.b64encode(png()).decode()}", torch.tensor(pixels).permute(2, 0, 1)
    expected = model.score("Q?", TEXTS, images=[picture(0, (40, 30))])
    for image in (png(), pixels, pixels / 255, tensor, tensor / 255, tensor[None], uri, served[0]):
        assert load_image(image).tobytes() == pixels.tobytes()
        assert model.score("Q?", TEXTS, images=[image]) == model.score("Q?", TEXTS, images=image) == expected
    for part, images in [
        ({"type": "image"}, [png()]),
        ({"type": "image", "image": pixels}, None),
        ({"type": "image_url", "image_url": {"url": uri}}, None),
    ]:
        messages = [MESSAGES[0], {"role": "user", "content": [part, {"type": "text", "text": "Q?"}]}]
        assert model.score(messages, TEXTS, images=images) == expected
    for bad, cause in [
        (pixels / 99 - 9, "normalised"),
        (np.zeros((5, 5, 7)), "shape"),
        (f"{served[0]}x?key=k", r"pngx could.*404"),
    ]:
        with pytest.raises(InputError, match=cause):
            load_image(bad)
    with pytest.raises(InputError, match="as a candidate"):
        Problem([*MESSAGES, {"role": "assistant", "content": "5"}])


def test_a_data_file_never_makes_us_fetch(tiny, served, tmp_path):
    (url, requests), model = served, tiny("qwen2_5_vl")
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Q?"}]
    for row in ({"question": "Q?", "image": url}, {"question": [{"role": "user", "content": parts}]}):
        rows = [row | {"candidates": ["a"]}]
        for data in (write_jsonl(tmp_path / "a.jsonl", rows), Dataset.from_list(rows), rows):
            with pytest.raises(InputError, match="never fetched"):
                rerank(model, data, tmp_path / "out")
        with pytest.raises(InputError, match="never fetched"):
            Dataset.from_list(rows).map(model.add_scores)
    assert not requests
