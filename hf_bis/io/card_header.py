"""The YAML header of a Hub card."""

import re
from typing import Any

from hf_bis.errors import InputError


def split_card(card: str) -> tuple[dict[str, Any], str]:
    """The header of a card, and the text after it."""
    match = re.match(r"\s*---[ \t]*\r?\n(.*?)^---[ \t]*(\r?\n|\Z)", card, re.DOTALL | re.MULTILINE)
    if not match:
        return {}, card
    import yaml

    try:
        header = yaml.safe_load(match[1])
    except yaml.YAMLError as error:
        raise InputError(f"The header of README.md is not valid YAML: {error}") from error
    return header if isinstance(header, dict) else {}, card[match.end() :]
