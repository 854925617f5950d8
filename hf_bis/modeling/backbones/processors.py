"""Loads a backbone's processor, and sets the resolution of its images."""

import copy
import inspect
from collections.abc import Collection
from typing import Any, TypeAlias

from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)

from hf_bis.errors import InputError
from hf_bis.modeling.backbones import internvl
from hf_bis.modeling.backbones.internvl_processor import build_processor
from hf_bis.modeling.backbones.loading import hub_arguments

Processor: TypeAlias = ProcessorMixin | PreTrainedTokenizerBase

PAPER_MIN_PIXELS, PAPER_MAX_PIXELS, PAPER_MAX_TILES = 784, 200_704, 6


def tokenizer_of(processor: Processor) -> PreTrainedTokenizerBase:
    """The tokenizer of a processor. A text-only model's processor is its tokenizer."""
    return getattr(processor, "tokenizer", processor)


def load_processor(name: str, config: PreTrainedConfig, **processor_kwargs: Any) -> Processor:
    """Load the processor of an image-text model, or the tokenizer of a text-only one."""
    hub = hub_arguments(processor_kwargs)
    options = copy.deepcopy({key: value for key, value in processor_kwargs.items() if key not in hub})
    if config.model_type.startswith("qwen") and "size" in options:
        # The min_pixels and max_pixels in Qwen's published settings would win over the size.
        edges = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
        options = {name: options["size"][edge] for name, edge in edges.items() if edge in options["size"]} | options
    if stored := internvl.original_config(name, hub):
        folder = internvl.original_folder(name, hub, internvl.TOKENIZER_FILES)
        processor = build_processor(folder, stored, config, **options)
    else:
        auto = AutoProcessor if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else AutoTokenizer
        processor = auto.from_pretrained(name, **(hub | options | {"trust_remote_code": False}))
    if images := getattr(processor, "image_processor", None):
        known = {*images.valid_kwargs.__annotations__, *inspect.signature(type(processor)).parameters, "backend"}
        if unknown := [key for key in options if key not in known and not hasattr(type(tokenizer_of(processor)), key)]:
            raise InputError(f"{type(processor).__name__} has no setting {unknown[0]!r}, so it would have no effect.")
    return processor


def lower_to_paper_resolution(processor: Processor, config: PreTrainedConfig, given: Collection[str]) -> None:
    """Limit Qwen's and InternVL's images as the paper does, unless the settings in `given` chose a limit."""
    images: Any = getattr(processor, "image_processor", None)
    if config.model_type == "internvl" and "max_patches" not in given:
        images.max_patches = max(min(images.max_patches, PAPER_MAX_TILES), images.min_patches)
    elif images and config.model_type.startswith("qwen") and not {"size", "max_pixels"} & {*given}:
        least = images.size.shortest_edge if "min_pixels" in given else PAPER_MIN_PIXELS
        if least <= PAPER_MAX_PIXELS < images.size.longest_edge:
            images.size.shortest_edge, images.size.longest_edge = least, PAPER_MAX_PIXELS
