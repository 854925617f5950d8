"""Text that changes whenever a model's scores could."""

import json
import re
from dataclasses import replace
from pathlib import Path

import torch
import xxhash

from hf_bis.io.atomic import stamp_of
from hf_bis.modeling.backbones.processors import Processor, tokenizer_of
from hf_bis.modeling.checkpoints import ADAPTER_FILE, find_file
from hf_bis.modeling.settings import SETTINGS_FILE, PRMSettings

# Not the optimizer's state, nor the results of a run that lie beside them.
_LOADED = re.compile(
    r"(?!optimizer|scheduler|training_args).*(\.safetensors|\.bin|\.index\.json|config\.json|\.jinja|\.model)|"
    r"(tokenizer|vocab|added_tokens|special_tokens_map|chat_template)\.json|merges\.txt"
)


def stored_fingerprint(name: str, revision: str | None, stamps: dict[Path, tuple[int, ...]]) -> str:
    """A hash of a folder's files, or the commit of a Hub repo; for an adapter, of its base too.

    `stamps` gets the `stamp_of` each file that was read.
    """
    hub = {"revision": revision}
    if Path(name).is_dir():
        digest = xxhash.xxh3_128()
        for path in sorted(path for path in Path(name).iterdir() if _LOADED.fullmatch(path.name)):
            stamps[path] = stamp_of(path)
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
        own = digest.hexdigest()
    else:
        found = find_file(name, SETTINGS_FILE, hub) or find_file(name, "config.json", hub)
        # The cache names a snapshot's folder for its commit.
        own = f"{name}@{found.parent.name if found else revision}"
    adapter = json.loads(path.read_bytes()) if (path := find_file(name, ADAPTER_FILE, hub)) else {}  # type: ignore[assignment]
    base = adapter.get("base_model_name_or_path")
    if not base or Path(base).resolve() == Path(name).resolve():
        return own
    return f"{own}+{stored_fingerprint(base, adapter.get('revision'), stamps)}"


def loaded_fingerprint(backbone: torch.nn.Module, processor: Processor, settings: PRMSettings) -> str:
    """A hash of the weights as they are now, and of how text and images become their input."""
    tokenizer, pictures = tokenizer_of(processor), getattr(processor, "image_processor", None)
    adapters = [
        (each.r, each.lora_alpha, each.use_rslora, each.alpha_pattern)
        for each in getattr(backbone, "peft_config", {}).values()
    ]
    shown = (
        replace(settings, threshold=0, training={}),
        adapters,
        processor.chat_template,
        pictures and pictures.to_dict(),
    )
    digest = xxhash.xxh3_128(f"{shown}{sorted(tokenizer.get_vocab().items())}".encode())
    for name, weight in backbone.state_dict().items():
        digest.update(name.encode())
        if isinstance(weight, torch.Tensor) and not weight.is_meta:
            digest.update(weight.detach().reshape(-1).view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()
