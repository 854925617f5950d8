"""Publishes a saved reward model with its card."""

import json
import re
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo

from hf_bis.errors import InputError
from hf_bis.images.references import ABSOLUTE_PATH
from hf_bis.io.card_header import split_card
from hf_bis.io.cards import join_card, render_section, with_section
from hf_bis.io.repo import Repo
from hf_bis.modeling.checkpoints import ADAPTER_FILE, is_weights_file
from hf_bis.modeling.settings import METRIC_NAMES, SETTINGS_FILE

_PRIVATE_KEYS = ("token", "use_auth_token", "_name_or_path", "name_or_path", "cache_dir")


def check_adapter_base(base: str | None, repo: Repo) -> None:
    """Raise unless whoever loads an adapter from `repo` can load its base too."""
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", base or ""):
        raise InputError(
            "This adapter's base model is a local folder, which nobody else could load. Pass its Hub id as "
            "base_model= to push_to_hub, or call merge_lora() and push the whole model."
        )
    if str(base).lower() == repo.id.lower():
        raise InputError(f"{repo.id} holds this adapter's base model; push the adapter to another repo.")


def push_model_folder(
    folder: Path, repo: Repo, *, commit_message: str | None = None, base_model: str | None = None
) -> CommitInfo:
    """Upload a freshly saved checkpoint. `base_model` is the Hub id of a backbone that was loaded from a folder."""
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    files: dict[str, Path | bytes] = {path.relative_to(folder).as_posix(): path for path in paths}
    configs = {path.name: json.loads(path.read_bytes()) for path in folder.glob("*config.json")}
    training = configs[SETTINGS_FILE]["training"]
    training["base_model"] = base_model or training.get("base_model")
    if adapter := configs.get(ADAPTER_FILE):
        training["base_model"] = base_model or adapter["base_model_name_or_path"]
        check_adapter_base(training["base_model"], repo)
        adapter["base_model_name_or_path"] = training["base_model"]
    configs = _public(configs)
    files |= {name: json.dumps(config, indent=2).encode() for name, config in configs.items()}

    def update_card(card: str, _: list[str]) -> str:
        return model_card(card, repo.id, configs[SETTINGS_FILE], adapter=bool(adapter))

    return repo.commit(files, update_card, is_weights_file, commit_message or "Upload model")


def model_card(card: str, repo_id: str, settings: dict[str, Any], *, adapter: bool) -> str:
    """The README `card`, which may be empty, with our section for a model with these settings."""
    header, body = split_card(card)
    values = {"repo_id": repo_id, "settings": settings, "adapter": adapter, "names": METRIC_NAMES}
    section = render_section("modeling/templates/model.md", **values)
    header = _model_header(header, repo_id, settings["training"], adapter)
    return join_card(header, with_section(body, "model", section), ["hf_bis", "process-reward-model"])


def _model_header(header: dict[str, Any], repo_id: str, training: dict[str, Any], adapter: bool) -> dict[str, Any]:
    header["library_name"] = "peft" if adapter else "transformers"
    if training.get("base_model"):
        header["base_model"] = training["base_model"]
    if repos := [each["repo_id"] for each in training.get("data", {}).get("inputs", []) if "repo_id" in each]:
        header["datasets"] = repos
    # Results of the weights that this push replaces no longer hold; those that the owner added are theirs to edit.
    source = {"name": "hf_bis", "url": f"https://huggingface.co/{repo_id}"}
    index = header.pop("model-index", None) or [{"name": repo_id.rpartition("/")[2], "results": []}]
    index[0]["results"] = [each for each in index[0].get("results", []) if each.get("source") != source]
    for name, metrics in training.get("metrics", {}).items():
        values = [
            {"type": key, "name": title, "value": metrics[key]} for key, title in METRIC_NAMES.items() if key in metrics
        ]
        index[0]["results"].append(
            {
                "task": {"type": "token-classification", "name": "Step correctness"},
                "dataset": {"type": "unknown", "name": name},
                "metrics": values,
                "source": dict(source),
            }
        )
    return header | {"model-index": index} if index[0]["results"] else header


def _public(value: Any) -> Any:
    """A config without the tokens and local paths that loading leaves in it."""
    if isinstance(value, list):
        return [_public(each) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _public(each)
        for key, each in value.items()
        if key not in _PRIVATE_KEYS
        and not (isinstance(each, str) and re.search("file|path|dir|folder", key) and re.match(ABSOLUTE_PATH, each))
    }
