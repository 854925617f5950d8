"""Small corpora and pictures."""

import io
import json
import random
import threading
import zipfile
from contextlib import contextmanager

import numpy as np
from PIL import Image

from benchmarks.stand_in import continuation
from hf_bis import Completion, Problem


def picture(seed=0, size=(80, 60)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def png(seed=0, size=(40, 30)):
    buffer = io.BytesIO()
    picture(seed, size).save(buffer, "PNG")
    return buffer.getvalue()


def raw_row(scores, question="What is shown?", image="images/0.png", text="Step", **more):
    steps = [
        {"step": f"{text} {number}.", "score": score, "num_mc_correct": 0, "num_mc_total": 16}
        for number, score in enumerate(scores)
    ]
    return {"image": image, "question": question, "steps_with_score": steps, **more}


def raw_rows(count, seed=0):
    """Four rollouts a question, most of them tied at all ones, as in the real corpus."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        length = rng.randint(1, 6)
        scores = [1.0] * length if rng.random() < 0.6 else [max(rng.randint(-6, 16), 0) / 16 for _ in range(length)]
        question, image = f"Question {seed}-{number // 4}?", f"images/{number // 4}.png"
        rows.append(raw_row(scores, question, image, f"Rollout {seed}-{number}, step", answer=str(number // 4)))
    return rows


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_corpus(folder, sizes=(40, 24)):
    """A folder with one file per size, and the images beside them."""
    for seed, size in enumerate(sizes):
        write_jsonl(folder / f"source{seed}.jsonl", raw_rows(size, seed))
    (folder / "images").mkdir()
    for number in range(max(sizes) // 4 + 1):
        (folder / "images" / f"{number}.png").write_bytes(png(number))
    return folder


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def visualprm_archives():
    """annotations.zip and images.zip with the oddities of VisualPRM400K-v1.1-Raw. Image n is `png(n)`."""
    root = "VisualPRM400K-v1.1-Raw"
    early_stop = raw_row([0.5, 0, 0], image=f"{root}/geoqa+/2.png", id="g-2", answer="B", tikz="\\draw")
    early_stop["steps_with_score"][2]["num_mc_total"] = 0
    blank = raw_row([1, 1], image=f"{root}/geoqa+/2.png")
    blank["steps_with_score"][1]["step"] = " "
    files = {
        "ai2d_train": [
            raw_row([1, 0.5], "<image>\nPrompt", f"{root}/ai2d/1.png", question_orig="Which?", num_mc_sequences=16),
            raw_row([1, 0], "<image>\nOnly this", f"{root}/ai2d/1.png", question_orig="", answer=1.5),
        ],
        "geoqa+_extracted_en_version": [
            raw_row([1], image=f"{root}/geoqa+/2.png", id=7, answer=12, analysis="x", question_zh="图"),
            early_stop,
            blank,
            raw_row([], image=f"{root}/geoqa+/2.png"),
            raw_row([None], image=f"{root}/geoqa+/2.png"),
        ],
        "nlvr2": [
            raw_row([0.25, 0], image=[f"{root}/nlvr2/3.png", f"{root}/nlvr2/4.png"]),
            raw_row([1, 1], image=["images/train-5.png", "images/train-6.png"]),
        ],
    }
    annotations = {f"annotations/{name}.jsonl": "\n".join(map(json.dumps, rows)) for name, rows in files.items()}
    names = ["ai2d/1", "geoqa+/2", "nlvr2/3", "nlvr2/4", "nlvr2/images/train-5", "nlvr2/images/train-6"]
    images = {f"images/{name}.png": png(int(name[-1])) for name in names}
    return {"annotations.zip": zipped(annotations), "images.zip": zipped(images)}


def training_rows(questions=4, per_question=3, images=lambda question: 1):
    """Rollout rows of different lengths, some of which share their first step."""
    rng, rows = random.Random(0), []
    for question in range(questions):
        pictures = [{"bytes": png(10 * question + number), "path": None} for number in range(images(question))]
        for rollout in range(per_question):
            steps = ["Look first."] + [f"Then {rng.randrange(1000)}." for _ in range(1 + (question + rollout) % 3)]
            scores = [rng.choice([0, 0.0625, 0.5, 1]) for _ in steps]
            row = {"id": f"r{question}-{rollout}", "source": f"s{question % 2}", "question": f"Question {question}?"}
            rows.append(row | {"images": pictures, "steps": steps, "mc_scores": [float(each) for each in scores]})
    return rows


def as_dataset(rows):
    from datasets import Dataset, Features, Image, List, Value

    text = Value("string")
    features = {"id": text, "source": text, "question": text, "images": List(Image(decode=False))}
    features |= {"mc_samples": List(Value("int32"))} if "mc_samples" in rows[0] else {}
    return Dataset.from_list(rows, Features(features | {"steps": List(text), "mc_scores": List(Value("float64"))}))


def flat(scores):
    return [score for each in scores for score in each]


class Scorer:
    """A `StepScorer` whose scores depend on its seed and the text. `before` gets the number of calls so far."""

    def __init__(self, seed=0, before=lambda calls: None):
        self.seed, self.before, self.calls = seed, before, 0

    def score(self, question, candidates, *, images=None):
        self.before(self.calls)
        self.calls, self.images = self.calls + 1, images
        return [[random.Random(f"{self.seed}{question}{step}").random() for step in each] for each in candidates]


class Spotting:
    """A `StepScorer` that notices the stand-in model's slips."""

    def score(self, question, candidates, *, images=None):
        return [
            [0.05 if "Slip" in " ".join(each[: at + 1]) else 0.99 for at in range(len(each))] for each in candidates
        ]


@contextmanager
def served(scorer, port=0, **options):
    """The URL of a server on a thread."""
    from hf_bis.serving.app import make_app
    from hf_bis.serving.listening import bound_socket, server_for, url_of

    with bound_socket("127.0.0.1", port, None) as listener:
        listener.listen()
        server = server_for(make_app(scorer, name="prm", **options))
        (thread := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
        try:
            yield url_of(listener)
        finally:
            server.should_exit = True
            thread.join(60)


class Counting:
    """A `Policy` with the stand-in server's model. It raises `failure` in place of reply number `fails_at`."""

    def __init__(self, slip=0.25, fails_at=None, failure=KeyboardInterrupt):
        self.slip, self.fails_at, self.failure = slip, fails_at, failure
        self.prompts, self.tokens = [], 0

    def complete(self, prompts):
        for prompt in prompts:
            if len(self.prompts) == self.fails_at:
                raise self.failure
            texts = [continuation(list(prompt.steps), prompt.seed + j, self.slip) for j in range(prompt.n)]
            if prompt.one_step:
                texts = [text.strip().partition("\n\n")[0] for text in texts]
            finish = "step" if prompt.one_step and len(prompt.steps) < 3 else "end"
            self.prompts.append(prompt)
            self.tokens += sum(len(text.split(" ")) for text in texts)
            yield [Completion(text, len(text.split(" ")), finish) for text in texts]

    def draws(self):
        return [(each.question, *each.steps, each.seed + j) for each in self.prompts for j in range(each.n)]


def counting_problems(count=6, **fields):
    return [Problem(f"Count to three, number {number}.", answer=3, **fields) for number in range(count)]


def computed_tokens(model):
    """A list that gets the tokens of each pass."""
    counts = []
    model.backbone.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    return counts
