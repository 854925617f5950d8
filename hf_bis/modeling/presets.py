"""Other people's process reward models, each as a prompt format and a head."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hf_bis.errors import check_choice
from hf_bis.modeling.settings import MARKER, FormatName, HeadName


@dataclass(frozen=True)
class Preset:
    """What a published checkpoint does not say about itself.

    Attributes:
        marker: The control token that follows each step, if one does.
        answers: The words for a right and a wrong step, whose rows of the language head give the score.
        head_weights: From the names of the head's own weights to those in the published files.
        repos: Its Hub ids.
        classes: The class names by which a config gives it away.
        images_in: The turn that holds the images, in the format `marker`.
        paper_resolution: Whether images are limited as in the BIS paper, and not as the checkpoint says.
    """

    prompt_format: FormatName = "marker"
    head: HeadName = "yes-no"
    marker: str | None = MARKER
    answers: tuple[str, str] = ("Yes", "No")
    head_weights: Mapping[str, str] = field(default_factory=dict)
    repos: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    images_in: str = "user"
    paper_resolution: bool = True


OURS = Preset()
PRESETS = {
    "bis-authors": Preset(images_in="assistant", paper_resolution=False),
    "visualprm": Preset(
        "visualprm",
        marker=None,
        answers=("+", "-"),
        repos=("OpenGVLab/VisualPRM-8B", "OpenGVLab/VisualPRM-8B-v1_1"),
        classes=("InternVLRewardModel",),
        paper_resolution=False,
    ),
    "mm-prm": Preset("mm-prm", repos=("Cierra0506/MM-PRM",)),
    "qwen-math": Preset(
        "qwen-math",
        "two-layer",
        "<extra_0>",
        head_weights={
            "inner_weight": "score.0.weight",
            "inner_bias": "score.0.bias",
            "weight": "score.2.weight",
            "bias": "score.2.bias",
        },
        repos=("Qwen/Qwen2.5-Math-PRM-7B", "Qwen/Qwen2.5-Math-PRM-72B"),
        classes=("Qwen2ForProcessRewardModel",),
    ),
    "rlhflow": Preset(
        "rlhflow",
        marker=None,
        answers=("+", "-"),
        repos=("RLHFlow/Llama3.1-8B-PRM-Deepseek-Data", "RLHFlow/Llama3.1-8B-PRM-Mistral-Data"),
    ),
    "math-shepherd": Preset(
        "math-shepherd", marker=None, answers=("+", "-"), repos=("peiyi9979/math-shepherd-mistral-7b-prm",)
    ),
    "skywork": Preset(
        "skywork",
        "value",
        marker=None,
        head_weights={"weight": "v_head.summary.weight", "bias": "v_head.summary.bias"},
        repos=("Skywork/Skywork-o1-Open-PRM-Qwen-2.5-1.5B", "Skywork/Skywork-o1-Open-PRM-Qwen-2.5-7B"),
        classes=("Qwen2ForPrmModel",),
    ),
}


def preset_named(name: str) -> Preset:
    """Raises for an unknown name."""
    check_choice("preset", name, tuple(PRESETS))
    return PRESETS[name]


def recognised_preset(name: str, config: Mapping[str, Any]) -> Preset | None:
    """That of a model with this Hub id or this stored config, if there is one."""
    named = [*(config.get("architectures") or ()), *map(str, (config.get("auto_map") or {}).values())]
    classes = {each.rpartition(".")[2] for each in named}
    by_repo = (each for each in PRESETS.values() if name.lower() in map(str.lower, each.repos))
    return next(by_repo, None) or next((each for each in PRESETS.values() if classes & {*each.classes}), None)
