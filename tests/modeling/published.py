"""Tiny random checkpoints in each published layout, and each model's published recipe written out plainly."""

import io
import json
from pathlib import Path

import numpy as np
import sentencepiece
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from benchmarks.random_models import TINY_TEXT
from tests.modeling.test_internvl import write_original

QUESTION = "What is the sum of 3 and 4?\nGive the answer:"
CANDIDATES = [
    ["The sum is 3 + 4.", "So the answer is 7.\nThat is the sum.", "Answer: 7"],
    ["The sum is 3 + 4.", "So the answer is 7.", "That is the sum."],
    ["(the first step)  ", " the + and the - \n", "é 三角形 ки"],
    ["\nThe     answer [1]"],
]
# So that tokens span the places where a question ends and a step begins.
_TEXTS = [
    f"{QUESTION} {step} ки\nStep 2: {step}\n\n### Solution Process:\n\n{step}" for each in CANDIDATES for step in each
]
_TEXTS = [*_TEXTS, "Yes", "No", "+", "-", "a + b - c", "system\nuser\nassistant\n\n"] * 30
_SPLIT = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_CHATML = (
    "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\\nYou help.<|im_end|>\\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
)
_HEADERS = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\\n\\n' + m.content | trim + '<|eot_id|>' }}{% endfor %}"
)
_INTERNVL_SYSTEM = (
    "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"  # noqa: RUF001
)


def _byte_level():
    backend = Tokenizer(models.BPE())
    split = pre_tokenizers.Split(Regex(_SPLIT), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder, backend.post_processor = decoders.ByteLevel(), processors.ByteLevel(trim_offsets=True)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        _TEXTS, trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    )
    return backend


def _qwen_tokenizer(folder, special):
    _byte_level().model.save(str(folder))
    tokenizer = transformers.Qwen2Tokenizer(vocab=str(folder / "vocab.json"), merges=str(folder / "merges.txt"))
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", *special], special_tokens=True)
    tokenizer.chat_template, tokenizer.bos_token = _CHATML, "<|endoftext|>"
    return tokenizer


def _decoder(kind, tokenizer, **more):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TINY_TEXT | {"vocab_size": len(tokenizer) + 3} | more)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def _with_remote_code(folder, name):
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": [name], "auto_map": {"AutoConfig": "trap.Config", "AutoModel": f"trap.{name}"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "trap.py").write_text("raise SystemExit('remote code ran')")


def qwen_math(folder):
    tokenizer = _qwen_tokenizer(folder, ["<extra_0>"])
    model = _decoder("qwen2", tokenizer, sliding_window=8, use_sliding_window=False, max_position_embeddings=4096)
    score = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))
    model.config.save_pretrained(folder), tokenizer.save_pretrained(folder)
    shards = {"model-00001-of-00002.safetensors": model.model.state_dict(prefix="model.")}
    shards["model-00002-of-00002.safetensors"] = score.state_dict(prefix="score.")
    for name, weights in shards.items():
        save_file(weights, folder / name, {"format": "pt"})
    index = {"metadata": {}, "weight_map": {key: name for name, weights in shards.items() for key in weights}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    _with_remote_code(folder, "Qwen2ForProcessRewardModel")

    def recipe(question, steps, images):
        system = r"Please reason step by step, and put your final answer within \boxed{}."
        turns = {"system": system, "user": question, "assistant": "<extra_0>".join(steps) + "<extra_0>"}
        text = tokenizer.apply_chat_template([{"role": r, "content": c} for r, c in turns.items()], tokenize=False)
        ids = tokenizer.encode(text, return_tensors="pt")
        return score(model.model(ids).last_hidden_state).softmax(-1)[ids == tokenizer.encode("<extra_0>")[0]][:, 1]

    return recipe


def skywork(folder):
    tokenizer = _qwen_tokenizer(folder, [])
    model, value = _decoder("qwen2", tokenizer, tie_word_embeddings=True), torch.nn.Linear(64, 1)
    model.config.save_pretrained(folder), tokenizer.save_pretrained(folder)
    torch.save(model.state_dict() | value.state_dict(prefix="v_head.summary."), folder / "pytorch_model.bin")
    _with_remote_code(folder, "Qwen2ForRewardModel")

    def recipe(question, steps, images):
        ids, ends = tokenizer.encode(tokenizer.bos_token + question + "\n"), []
        for step in steps:
            for line in step.split("\n"):
                ids += [*tokenizer.encode(line), tokenizer.encode("\n")[-1]]
            ends.append(len(ids) - 1)
        return value(model.model(torch.tensor([ids])).last_hidden_state)[0, ends, 0].sigmoid()

    return recipe


def rlhflow(folder):
    backend = _byte_level()
    backend.add_special_tokens(["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"])
    start = [("<|begin_of_text|>", backend.token_to_id("<|begin_of_text|>"))]
    backend.post_processor = processors.TemplateProcessing(single="<|begin_of_text|> $A", special_tokens=start)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|begin_of_text|>", eos_token="<|eot_id|>", chat_template=_HEADERS
    )
    model = _decoder("llama", tokenizer)
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)

    def recipe(question, steps, images):
        turns, scores, rows = [], [], [tokenizer.encode(each)[-1] for each in "+-"]
        for step in map(str.strip, steps):
            turns += [{"role": "user", "content": step if turns else f"{question} {step}"}]
            turns += [{"role": "assistant", "content": "+"}]
            ids = tokenizer.apply_chat_template(turns, return_tensors="pt")["input_ids"]
            scores.append(model(ids).logits[0, -3, rows].softmax(-1)[0])
        return torch.stack(scores)

    return recipe


def math_shepherd(folder):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter("\n".join(_TEXTS).split("\n")), model_writer=(proto := io.BytesIO()),
        vocab_size=380, model_type="bpe", byte_fallback=True, normalization_rule_name="identity",
        remove_extra_whitespaces=False, minloglevel=2, hard_vocab_limit=False, character_coverage=1,
    )  # fmt: skip
    (folder / "tokenizer.model").write_bytes(proto.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "bos_token": "<s>", "legacy": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    pieces = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    model = _decoder("mistral", range(pieces.vocab_size()), sliding_window=24)
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")

    def recipe(question, steps, images):
        lines = [f"Step {number}: {step} ки" for number, step in enumerate(steps, 1)]
        texts = [f"{question} " + "\n".join(lines[: count + 1]) for count in range(len(lines))]
        ends, ids = [len(pieces.encode(each)) for each in texts], torch.tensor([[1, *pieces.encode(texts[-1])]])
        assert set(ids[0, ends].tolist()) == {pieces.encode("ки")[-1]}
        return model(ids).logits[0, ends][:, pieces.encode("+ -")].softmax(-1)[:, 0]

    return recipe


def _tiles(image):
    """InternVL's tiling, for a picture that is twice as wide as high: two tiles and a thumbnail."""
    wide = image.resize((112, 56), Image.BICUBIC)
    parts = [wide.crop((0, 0, 56, 56)), wide.crop((56, 0, 112, 56)), image.resize((56, 56), Image.BICUBIC)]
    pixels = (np.stack(parts) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).float()


def _internvl(folder, *, marker=False, qwen=False):
    """A function from turns and images to logits and ids, and one from a token to its id."""
    model = write_original(folder, marker, [line for text in _TEXTS for line in text.split("\n")], pieces=400)
    if qwen:
        (folder / "tokenizer.model").unlink()
        tokenizer = _qwen_tokenizer(folder, ["<img>", "</img>", "<IMG_CONTEXT>", "<quad>"])
        added = {index: {"content": str(token)} for index, token in tokenizer.added_tokens_decoder.items()}
        (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
        config = json.loads((folder / "config.json").read_text())
        text = config["llm_config"] | {"architectures": ["Qwen2ForCausalLM"], "vocab_size": len(tokenizer)}
        (folder / "config.json").write_text(json.dumps(config | {"llm_config": text}))
        language = _decoder(
            "qwen2", tokenizer, **{k: v for k, v in text.items() if k.startswith(("num", "hid", "int", "voc"))}
        )
        weights = {k: v for k, v in load_file(folder / "model.safetensors").items() if not k.startswith("language")}
        save_file(weights | language.state_dict(prefix="language_model."), folder / "model.safetensors")
        model.model.language_model, model.lm_head = language.model, language.lm_head
        encode, id_of = tokenizer.encode, tokenizer.convert_tokens_to_ids
    else:
        pieces = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
        listed = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
        added = {token["content"]: int(index) for index, token in listed.items()}

        def id_of(token):
            return added.get(token) or pieces.piece_to_id(token)

        def encode(text):
            parts = transformers.tokenization_python.Trie(added).split(text)
            return [1, *(each for part in parts for each in ([added[part]] if part in added else pieces.encode(part)))]

    def run(turns, images):
        text = "".join(
            f"<|im_start|>{role}\n{content}" + "<|im_end|>\n" * (content != "\0")
            for role, content in [("system", _INTERNVL_SYSTEM), *turns]
        )
        ids = torch.tensor([encode(text.removesuffix("\0").replace("<image>", f"<img>{'<IMG_CONTEXT>' * 12}</img>"))])
        model.config.image_token_id = id_of("<IMG_CONTEXT>")
        return model.eval()(ids, pixel_values=torch.cat(list(map(_tiles, images))) if images else None).logits[0], ids[
            0
        ]

    return run, id_of


def visualprm(folder, qwen=False):
    run, id_of = _internvl(folder, qwen=qwen)
    _with_remote_code(folder, "InternVLRewardModel")

    def recipe(question, steps, images):
        turns, scores = [], []
        first = "### Question:\n" + "<image>\n" * len(images) + f"{question}\n\n### Solution Process:\n{steps[0]}"
        for step in [first, *steps[1:]]:
            logits, _ = run([*turns, ("user", step), ("assistant", "\0")], images)
            scores.append(logits[-1, [id_of("+"), id_of("-")]].softmax(-1)[0])
            turns += [("user", step), ("assistant", "+")]
        return torch.stack(scores)

    return recipe


def mm_prm(folder):
    run, id_of = _internvl(folder, marker=True)

    def recipe(question, steps, images):
        text = "<image>\n" * len(images) + f"Question: {question}\nProcess: {'<prm>'.join(steps)}<prm>"
        logits, ids = run([("user", ""), ("assistant", text)], images)
        return logits[ids == id_of("<prm>")][:, [id_of("Yes"), id_of("No")]].softmax(-1)[:, 0]

    return recipe


# A Hub id's preset, and what writes its stand-in and returns its recipe.
PUBLISHED = {
    "OpenGVLab/VisualPRM-8B": ("visualprm", visualprm),
    "OpenGVLab/VisualPRM-8B-v1_1": ("visualprm", lambda folder: visualprm(folder, qwen=True)),
    "Cierra0506/MM-PRM": ("mm-prm", mm_prm),
    "Qwen/Qwen2.5-Math-PRM-7B": ("qwen-math", qwen_math),
    "RLHFlow/Llama3.1-8B-PRM-Deepseek-Data": ("rlhflow", rlhflow),
    "peiyi9979/math-shepherd-mistral-7b-prm": ("math-shepherd", math_shepherd),
    "Skywork/Skywork-o1-Open-PRM-Qwen-2.5-1.5B": ("skywork", skywork),
}


def write_published(repo_id, folder: Path):
    folder.mkdir(parents=True)
    return torch.no_grad()(PUBLISHED[repo_id][1](folder))
