"""A small Idefics3 backbone that is taught, from random weights, to read the digits and to notice a misread one.

After a reading and any one token, it says "same" or "other". It has seen no sum and no answer, and never Yes or No.
"""

import random
from pathlib import Path

import torch
import transformers
from tqdm import trange

from benchmarks.random_models import chat_template, make_tokenizer
from hf_bis import load_image
from hf_bis.study.task import Puzzle, Solution, Source

# As in the testbed, about 8% of the rollouts are mixed. Each digit has a quarter of the picture, which is one token.
SOURCES = (
    Source("large-digits", 3, misread=0.03, luck=0.02, wordings=2),
    Source("small-digits", 3, misread=0.04, luck=0.03, font_size=90, clutter=2, wordings=2),
)
PICTURES, UPDATES, BATCH = 8000, 3500, 32


def teach(folder: Path) -> float:
    """Save the backbone, and return its share of right digits and replies in its last hundred batches."""
    rng = random.Random("reading")
    puzzles = [Puzzle(SOURCES[number % len(SOURCES)], rng) for number in range(PICTURES)]
    readings = [_misread(each, rng) if number % 8 > 1 else each.values for number, each in enumerate(puzzles)]
    pairs = list(zip(puzzles, readings, strict=True))
    texts = ["\n\n".join(f"{step}!" for step in each.steps(Solution(own, 0))[:-2]) for each, own in pairs]
    words = f"Question: {puzzles[0].question}\nProcess: user assistant The answer is 1 + 2 = 3"
    processor = _processor([*texts[:400], *["Yes", "No", "same", "other", words] * 99])
    model = _model(processor.tokenizer)
    turns = [
        [
            {"role": "user", "content": [{"type": "image"}]},
            {"role": "assistant", "content": [{"type": "text", "text": f"Question: {each.question}\nProcess: {text}"}]},
        ]
        for each, text in zip(puzzles, texts, strict=True)
    ]
    pictures = [[load_image(each.image)] for each in puzzles]
    inputs = processor(text=processor.apply_chat_template(turns), images=pictures, padding=True, return_tensors="pt")
    ids, encode = inputs["input_ids"], processor.tokenizer.encode
    digits = torch.isin(ids, torch.tensor([encode(f" {digit}")[0] for digit in range(1, 10)]))
    ends, labels = ids == encode("!")[0], torch.full_like(ids, -100)
    for number, (puzzle, own) in enumerate(pairs):
        (places,) = digits[number].nonzero(as_tuple=True)
        if own is puzzle.values:
            labels[number, places] = ids[number, places]
        else:
            replies = ["same" if read == value else "other" for read, value in zip(own, puzzle.values, strict=True)]
            labels[number, places + 2] = torch.tensor([encode(each)[0] for each in replies])
    unused = torch.tensor(sorted({*range(len(processor.tokenizer))} - {*ids.unique().tolist()}))
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, fused=True)
    schedule, hits = transformers.get_cosine_schedule_with_warmup(optimizer, 50, UPDATES), []
    for _ in trange(UPDATES, desc="Teaching the backbone"):
        rows = torch.randint(PICTURES, (BATCH,))
        shown = torch.where(ends[rows], unused[torch.randint(len(unused), ends[rows].shape)], ids[rows])
        outputs = model(shown, pixel_values=inputs["pixel_values"][rows], labels=labels[rows])
        outputs.loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
        wanted = labels[rows, 1:]
        hits.append((outputs.logits[:, :-1].argmax(-1) == wanted)[wanted >= 0].float().mean().item())
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return sum(hits[-100:]) / 100


def _misread(puzzle: Puzzle, rng: random.Random) -> list[int]:
    """Readings of which half are wrong.

    Low digits are misread more often, and mostly as high ones. Otherwise neither digit alone says anything about the
    reply, and the model does not begin to compare them.
    """
    return [
        rng.choices(range(1, 10), range(1, 10))[0] if rng.random() > value / 11 else value for value in puzzle.values
    ]


def _processor(texts: list[str]) -> transformers.Idefics3Processor:
    special = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    tokenizer = make_tokenizer(special).train_new_from_iterator(texts, 448, show_progress=False)
    size = {"longest_edge": 64}
    images = transformers.Idefics3ImageProcessor(size=size, max_image_size=size, do_image_splitting=False)
    return transformers.Idefics3Processor(images, tokenizer, 4, chat_template("<image>"))


def _model(tokenizer: transformers.PreTrainedTokenizerBase) -> transformers.PreTrainedModel:
    text = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    vision = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.Idefics3Config(
        text_config=text | {"model_type": "llama", "vocab_size": len(tokenizer), "initializer_range": 0.1},
        vision_config=vision | {"image_size": 64, "patch_size": 32},
        scale_factor=1,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config)
