"""Results as JSON."""

from typing import Any

import msgspec


class AsJson:
    """For a dataclass. NaN and infinities, which JSON lacks, become null."""

    def to_json(self) -> str:
        """The result as JSON text."""
        return msgspec.json.encode(self._json_value()).decode()

    def to_dict(self) -> dict[str, Any]:
        """The same in Python's types."""
        return msgspec.json.decode(self.to_json())

    def _json_value(self) -> object:
        return self
