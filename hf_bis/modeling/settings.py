"""The block of settings that makes a stock backbone a process reward model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from hf_bis.errors import InputError

FORMAT_VERSION = 1
MARKER = "<prm>"


@dataclass
class PRMSettings:
    """What scoring needs beyond the backbone and its processor.

    Attributes:
        marker_id: The token after each step, at which the step is scored.
        yes_id: The language head's row for a right step.
        no_id: The language head's row for a wrong step.
        question_prefix: Text before the question.
        process_prefix: Text between the question and the first step.
        step_separator: Text between a marker and the next step.
        images_in: The turn that holds the images. The paper's authors' code puts them in the assistant's.
        max_length: The most tokens in one rollout, its images and question included.
        threshold: A step that scores at least this is predicted right.
        training: What the trainer recorded for the model card.
    """

    marker_id: int
    yes_id: int
    no_id: int
    question_prefix: str = "Question: "
    process_prefix: str = "\nProcess: "
    step_separator: str = "\n\n"
    images_in: str = "user"
    max_length: int = 8192
    threshold: float = 0.5
    training: dict[str, Any] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION


def read_settings(path: Path) -> PRMSettings:
    """Read a settings file, refusing one from a later release."""
    try:
        stored = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        if stored.get("format_version") != FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {stored.get('format_version')}, and this release of hf_bis reads "
                f"version {FORMAT_VERSION}. Upgrade hf_bis."
            )
        return msgspec.convert(stored, PRMSettings)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is damaged: {error}.") from error
