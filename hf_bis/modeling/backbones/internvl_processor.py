"""A native processor from the tokenizer files of an InternVL checkpoint in the original layout."""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from transformers import (
    GotOcr2ImageProcessor,
    InternVLConfig,
    InternVLProcessor,
    InternVLVideoProcessor,
    PreTrainedTokenizerFast,
    Qwen2Tokenizer,
)

from hf_bis.errors import InputError

IMAGE_TOKEN = "<IMG_CONTEXT>"

_ROLES = {
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "context_image_token": IMAGE_TOKEN,
    "video_token": "<video>",
}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
# The system prompt that InternVL2.5 was trained with.
_SYSTEM = "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"  # noqa: RUF001
_TURNS = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' }}"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{{ '<IMG_CONTEXT>\\n' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{{ '<|im_end|>\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_PROBE = "Question: Is 12.5% of $\\frac{3}{40}$ > x²?\nProcess:  Yes,\tNo.\n\n图中有 2 个三角形 🙂"


def added_tokens(folder: Path) -> dict[str, int]:
    """The ids of the tokens that the checkpoint adds to its tokenizer's vocabulary."""
    listed = _tokenizer_config(folder).get("added_tokens_decoder", {})
    tokens = {token["content"]: int(index) for index, token in listed.items()}
    if IMAGE_TOKEN not in tokens:
        raise InputError(f"{folder / 'tokenizer_config.json'} is missing or does not list {IMAGE_TOKEN}.")
    return tokens


def build_processor(folder: Path, stored: dict[str, Any], config: InternVLConfig, **options: Any) -> InternVLProcessor:
    """The processor, with the tiling of the `stored` original config unless `options` say otherwise."""
    tokens, settings = added_tokens(folder), _tokenizer_config(folder)
    if (folder / "tokenizer.model").is_file():
        backend = _from_sentencepiece(folder / "tokenizer.model", tokens)
        bos = "<s>" if settings.get("add_bos_token", True) else ""
    else:
        backend = Qwen2Tokenizer(vocab=str(folder / "vocab.json"), merges=str(folder / "merges.txt")).backend_tokenizer
        bos = ""
    backend.add_special_tokens(
        [AddedToken(token, normalized=False) for token in sorted(tokens, key=tokens.__getitem__)]
    )
    if moved := [token for token, index in tokens.items() if backend.token_to_id(token) != index]:
        raise InputError(f"The tokenizer in {folder} does not convert: {moved[0]} would get another id.")
    # Spare ids go to the marker, and a video token that is never used must not take one.
    roles = _ROLES if _ROLES["video_token"] in tokens else _ROLES | {"video_token": "<quad>"}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|im_end|>", extra_special_tokens=roles
    )
    height, width = config.vision_config.image_size
    tiling = {
        "size": {"height": height, "width": width},
        "min_patches": stored.get("min_dynamic_patch", 1),
        "max_patches": stored.get("max_dynamic_patch", 6) if stored.get("dynamic_image_size") else 1,
    }
    system = json.dumps(f"{bos}<|im_start|>system\n{stored.get('system_message') or _SYSTEM}<|im_end|>\n")
    return InternVLProcessor(
        image_processor=GotOcr2ImageProcessor(**(_IMAGENET | tiling | options)),
        tokenizer=tokenizer,
        video_processor=InternVLVideoProcessor(),
        image_seq_length=config.image_seq_length,
        chat_template="{{ " + system + " }}" + _TURNS,
    )


def _tokenizer_config(folder: Path) -> dict[str, Any]:
    path = folder / "tokenizer_config.json"
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _from_sentencepiece(path: Path, tokens: dict[str, int]) -> Tokenizer:
    from sentencepiece import sentencepiece_model_pb2

    proto: Any = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    # InternLM2 gives chat tokens the ids of pieces that its SentencePiece model holds in reserve.
    names = {index: token for token, index in tokens.items()}
    vocab = {names.get(index, piece.piece): index for index, piece in enumerate(proto.pieces)}
    kinds = type(proto).SentencePiece
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == kinds.NORMAL and piece.piece in vocab}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    backend = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    whole = [piece.piece for piece in proto.pieces if piece.type == kinds.USER_DEFINED and piece.piece in vocab]
    backend.add_tokens([AddedToken(piece, normalized=True) for piece in whole])
    _check_against_sentencepiece(backend, path)
    return backend


def _check_against_sentencepiece(backend: Tokenizer, path: Path) -> None:
    from sentencepiece import SentencePieceProcessor

    if backend.encode(_PROBE).ids != SentencePieceProcessor(model_file=str(path)).encode(_PROBE):
        raise InputError(f"{path} does not convert: the converted tokenizer splits text differently.")
