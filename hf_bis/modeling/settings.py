"""The block of settings that makes a stock backbone a process reward model."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from hf_bis.errors import InputError
from hf_bis.io.atomic import check_version
from hf_bis.ranking.rules import DEFAULT_THRESHOLD

FormatName = Literal["marker", "visualprm", "mm-prm", "qwen-math", "rlhflow", "math-shepherd", "skywork"]
HeadName = Literal["yes-no", "beta-binomial", "two-layer", "value"]

SETTINGS_FILE = "prm_config.json"
FORMAT_VERSION = 2
MARKER = "<prm>"
METRIC_NAMES = {"overall_f1": "Overall F1", "pooled_macro_f1": "Pooled macro-F1", "auc": "Step AUC", "loss": "Loss"}


@dataclass
class PRMSettings:
    """What scoring needs beyond the backbone and its processor.

    Attributes:
        marker_id: The control token after each step, in formats that have one.
        yes_id: The language head's row for a right step, for heads that read rows.
        no_id: The language head's row for a wrong step.
        head: How a hidden state becomes a step's score.
        prompt_format: How a question and steps become tokens. The next four settings are for `marker`.
        question_prefix: Text before the question.
        process_prefix: Text between the question and the first step.
        step_separator: Text between a marker and the next step.
        images_in: The turn that holds the images. The paper's authors' code puts them in the assistant's.
        max_length: The most tokens in one rollout, its images and question included.
        threshold: A step that scores at least this is predicted right. Training sets it back to 0.5.
        dtype: The precision in which to load weights that 16 bits would spoil, as those of a merged adapter.
        quantization: The bitsandbytes settings of the base under an adapter.
        training: What the trainer recorded for the model card.
    """

    marker_id: int | None
    yes_id: int | None
    no_id: int | None
    prompt_format: FormatName = "marker"
    head: HeadName = "yes-no"
    question_prefix: str = "Question: "
    process_prefix: str = "\nProcess: "
    step_separator: str = "\n\n"
    images_in: str = "user"
    max_length: int = 8192
    threshold: float = DEFAULT_THRESHOLD
    dtype: Literal["float32"] | None = None
    quantization: dict[str, Any] | None = None
    training: dict[str, Any] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION

    @property
    def has_uncertainty(self) -> bool:
        """Whether the head gives an uncertainty beside each score."""
        return self.head == "beta-binomial"


def read_settings(path: Path) -> PRMSettings:
    """Read a settings file of this or an earlier format version."""
    try:
        stored = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        check_version(path, stored.get("format_version"), FORMAT_VERSION)
        # Version 1 had one prompt format and one head, which are the defaults of the fields that it lacks.
        return replace(msgspec.convert(stored, PRMSettings), format_version=FORMAT_VERSION)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is damaged: {error}.") from error
