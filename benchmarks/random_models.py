"""Backbones with random weights and their real processor classes, from tiny to the shape of the paper's models.

Their tokenizer has one token per byte, so a text's length in tokens is its length in bytes.
"""

from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

PACKED = ("qwen2_5_vl", "qwen3_vl", "internvl", "idefics3", "llama")
FAMILIES = (*PACKED, "qwen3_5", "gemma2", "gemma3", "gemma4", "llava_onevision")
TEXT_ONLY = ("llama", "gemma2")

TINY_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 320,
    # Large enough that a token which attends to the wrong place changes a score visibly.
    "initializer_range": 0.1,
}
_TINY_VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]


def make_tokenizer(special: list[str] | None = None, **roles: str) -> Any:
    """A byte-level tokenizer in which Yes and No are single tokens."""
    merges = [("Y", "e"), ("Ye", "s"), ("N", "o")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in merges)]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", "<pad>", *(special or []), *roles.values()])
    backend.add_tokens(["<think>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<pad>", extra_special_tokens=roles
    )


def chat_template(image: str) -> str:
    """ChatML, with `image` standing for each image."""
    return (
        "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' }}{% if turn.content is string %}"
        "{{ turn.content }}{% else %}{% for part in turn.content %}"
        f"{{{{ '{image}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    )


def random_backbone(family: str, *, full_size: bool = False, device: str = "cpu", dtype: Any = torch.float32) -> tuple:
    """A backbone and its processor. `full_size` gives the shape of Qwen2.5-VL-7B, InternVL2.5-8B or Qwen3-8B."""
    config, processor = globals()[f"_{family}"](full_size)
    auto = transformers.AutoModelForCausalLM if family in TEXT_ONLY else transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    with torch.device(device):
        return auto.from_config(config, dtype=dtype).eval(), processor


def _sizes(hidden: int, intermediate: int, layers: int, heads: int, **more: Any) -> dict[str, Any]:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    return dict(zip(names, (hidden, intermediate, layers, heads), strict=True), **more)


def _token_ids(tokenizer: Any) -> dict[str, Any]:
    return {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}


def _qwen_parts(processor_class: Any, video: Any, patch_size: int, max_pixels: int) -> tuple:
    tokenizer = make_tokenizer(_QWEN_TOKENS)
    size = {"shortest_edge": (2 * patch_size) ** 2, "longest_edge": max_pixels}
    images = transformers.Qwen2VLImageProcessor(size=size, patch_size=patch_size)
    template = chat_template("<|vision_start|><|image_pad|><|vision_end|>")
    names = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(_QWEN_TOKENS), strict=True))
    return processor_class(images, tokenizer, video, chat_template=template), ids, _token_ids(tokenizer)


def _qwen2_5_vl(full_size: bool) -> tuple:
    video, pixels = transformers.Qwen2VLVideoProcessor(), 200_704 if full_size else 84 * 84
    processor, ids, text_ids = _qwen_parts(transformers.Qwen2_5_VLProcessor, video, 14, pixels)
    if full_size:
        text, sections = _sizes(3584, 18944, 28, 28, num_key_value_heads=4, vocab_size=152064), [16, 24, 24]
        vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}
    else:
        text, sections = TINY_TEXT, [2, 3, 3]
        vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "fullatt_block_indexes": [0]}
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}
    text, vision = text | text_ids | {"rope_parameters": rope}, vision | {"out_hidden_size": text["hidden_size"]}
    return transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **ids), processor


def _qwen3_vl(full_size: bool) -> tuple:
    video = transformers.Qwen3VLVideoProcessor()
    processor, ids, text_ids = _qwen_parts(transformers.Qwen3VLProcessor, video, 16, 96 * 96)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    text = TINY_TEXT | text_ids | {"head_dim": 16, "rope_parameters": rope}
    if full_size:
        text |= _sizes(4096, 12288, 36, 32, num_key_value_heads=8, vocab_size=151936, head_dim=128)
        rope["mrope_section"], vision["out_hidden_size"] = [24, 20, 20], 4096
    return transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **ids), processor


def _qwen3_5(_: bool) -> tuple:
    video = transformers.Qwen3VLVideoProcessor()
    processor, ids, text_ids = _qwen_parts(transformers.Qwen3VLProcessor, video, 16, 96 * 96)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    text = TINY_TEXT | text_ids | {"head_dim": 16, "rope_parameters": rope}
    text |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
    text |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    vision |= {"num_position_embeddings": 16}
    return transformers.Qwen3_5Config(text_config=text, vision_config=vision, **ids), processor


def _internvl(full_size: bool) -> tuple:
    tokenizer = make_tokenizer(
        start_image_token="<img>", end_image_token="</img>", context_image_token="<IMG_CONTEXT>", video_token="<video>"
    )
    side = 448 if full_size else 56
    text = _sizes(4096, 14336, 32, 32, num_key_value_heads=8, vocab_size=92553) if full_size else TINY_TEXT
    text = text | _token_ids(tokenizer) | {"model_type": "llama" if full_size else "qwen2"}
    config = transformers.InternVLConfig(
        text_config=text | {"max_position_embeddings": 32768},
        vision_config=(_sizes(1024, 4096, 24, 16) if full_size else _TINY_VISION) | {"image_size": side},
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=(side // 28) ** 2,
        tie_word_embeddings=False,
    )
    images = transformers.GotOcr2ImageProcessor(size={"height": side, "width": side}, max_patches=6 if full_size else 2)
    video, template = transformers.InternVLVideoProcessor(), chat_template("<IMG_CONTEXT>\\n")
    return config, transformers.InternVLProcessor(images, tokenizer, video, config.image_seq_length, template)


def _idefics3(_: bool) -> tuple:
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer = make_tokenizer(["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles])
    config = transformers.Idefics3Config(
        # Like SmolVLM's, this vocabulary has no spare row.
        text_config=TINY_TEXT | _token_ids(tokenizer) | {"model_type": "llama", "vocab_size": len(tokenizer)},
        vision_config=_TINY_VISION | {"image_size": 32, "patch_size": 8},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    images = transformers.Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    return config, transformers.Idefics3Processor(images, tokenizer, 4, chat_template("<image>"))


def _llama(_: bool) -> tuple:
    tokenizer = make_tokenizer()
    tokenizer.chat_template = chat_template("")
    sizes = TINY_TEXT | _token_ids(tokenizer) | {"vocab_size": len(tokenizer), "max_position_embeddings": 32768}
    return transformers.LlamaConfig(**sizes, tie_word_embeddings=True), tokenizer


def _gemma2(_: bool) -> tuple:
    tokenizer = make_tokenizer()
    tokenizer.chat_template = chat_template("")
    capping = {"final_logit_softcapping": 1.5, "attn_logit_softcapping": None}
    sizes = TINY_TEXT | _token_ids(tokenizer) | {"head_dim": 16, "sliding_window": 16}
    return transformers.Gemma2Config(**sizes, **capping), tokenizer


def _gemma4(_: bool) -> tuple:
    roles = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    roles |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    tokenizer = make_tokenizer(["<|video|>"], **roles)
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 16}
    layers |= {"head_dim": 16, "global_head_dim": 32, "num_kv_shared_layers": 2, "final_logit_softcapping": 30.0}
    inputs = {"vocab_size": len(tokenizer), "vocab_size_per_layer_input": len(tokenizer)}
    inputs |= {"hidden_size_per_layer_input": 8, "use_bidirectional_attention": "vision"}
    vision = {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "position_embedding_size": 512}
    config = transformers.Gemma4Config(
        text_config=TINY_TEXT | _token_ids(tokenizer) | layers | inputs,
        vision_config=_TINY_VISION | vision,
        image_token_id=tokenizer.image_token_id,
    )
    images = transformers.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70)
    audio, video = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4VideoProcessor()
    return config, transformers.Gemma4Processor(audio, images, tokenizer, video, chat_template("<|image|>"), 70)


def _gemma3(_: bool) -> tuple:
    tokenizer = make_tokenizer(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft>")
    layers = {"head_dim": 16, "sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(
        text_config=TINY_TEXT | _token_ids(tokenizer) | layers,
        vision_config=_TINY_VISION | {"image_size": 32, "patch_size": 8},
        mm_tokens_per_image=4,
        image_token_index=tokenizer.image_token_id,
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    return config, transformers.Gemma3Processor(images, tokenizer, chat_template("<start_of_image>"), 4)


def _llava_onevision(_: bool) -> tuple:
    tokenizer, grids = make_tokenizer(["<image>", "<video>"]), [[32, 32], [32, 64]]
    vision = {"model_type": "siglip_vision_model", "image_size": 32, "patch_size": 8, "vision_use_head": False}
    config = transformers.LlavaOnevisionConfig(
        text_config=TINY_TEXT | _token_ids(tokenizer) | {"model_type": "qwen2"},
        vision_config=_TINY_VISION | vision,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_grid_pinpoints=grids,
    )
    images = transformers.LlavaOnevisionImageProcessor(size={"height": 32, "width": 32}, image_grid_pinpoints=grids)
    video, template = transformers.LlavaOnevisionVideoProcessor(), chat_template("<image>")
    return config, transformers.LlavaOnevisionProcessor(images, tokenizer, video, 16, "full", template)
