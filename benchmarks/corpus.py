"""Generates a corpus with the shape of VisualPRM400K-v1.1-Raw: 38 files, 5.6 steps a rollout, 2.6 kB a line."""

import json
import random
from pathlib import Path

FULL_SIZE = 565_000
SOURCES = 38

_WORDS = (
    "the of a to is we value angle bar chart find so then total triangle equals area length shows from each given "
    "answer therefore calculate first 12 45 3.5 180 x = + \\( \\) \\frac{1}{2} **Step** line point row column"
)
_INSTRUCTIONS = (
    "Answer the question about the picture. Reason in numbered steps, and keep each step to one idea. When you are "
    'done, end with a line of the form "Final answer: ...", and write nothing after it.\n\nQuestion:\n\n'
)


def generate(folder: Path, rollouts: int, seed: int = 0) -> Path:
    """Write the corpus into `folder`, unless it is there already."""
    done = folder / ".complete"
    if done.exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(seed)
    words = _WORDS.split()
    sentences = [" ".join(rng.choices(words, k=rng.randint(10, 36))) + rng.choice(".:.") for _ in range(20_000)]
    sentences = [text + rng.choice(["", "", "", "\n- item", "", " 30°"]) for text in sentences]
    weights = [rng.uniform(0.02, 1) for _ in range(SOURCES)]
    for number, weight in enumerate(weights):
        with (folder / f"source_{number:02d}.jsonl").open("w", encoding="utf-8") as file:
            for index in range(round(rollouts * weight / sum(weights))):
                if index % 4 == 0:
                    question = f"{rng.choice(sentences)} {rng.choice(sentences)} ({index})"
                    image = f"VisualPRM400K-v1.1-Raw/source_{number:02d}/images/{index // 4}.png"
                scores = _scores(rng)
                steps = [f"{rng.choice(sentences)} {rng.randrange(1000)}" for _ in scores]
                row = {
                    "image": [image, image.replace(".png", "b.png")] if number == 0 else image,
                    "question": f"<image>\n{_INSTRUCTIONS}{question}\n\n{_INSTRUCTIONS}",
                    "question_orig": question,
                    "answer": rng.randrange(100) if number % 5 == 0 else "B",
                    "response": "\n\n".join(steps),
                    "num_mc_sequences": 16,
                    "steps_with_score": [
                        {"step": step, "score": right / 16, "num_mc_correct": right, "num_mc_total": 16}
                        for step, right in zip(steps, scores, strict=True)
                    ],
                }
                file.write(json.dumps(row, ensure_ascii=False) + "\n")
    done.touch()
    return folder


def _scores(rng: random.Random) -> list[int]:
    length, kind = rng.choice([2, 3, 4, 4, 5, 5, 6, 7, 8, 12]), rng.random()
    if kind < 0.08:
        right = rng.randrange(1, length)
        return [rng.randint(1, 16) for _ in range(right)] + [0] * (length - right)
    return [16] * length if kind < 0.6 else [rng.randint(8, 16) for _ in range(length)]
