"""A model that is loaded only if there is something left for it to score."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from hf_bis.data.problems import Problem
from hf_bis.errors import InputError, refusals_as_input_errors
from hf_bis.io.atomic import stamp_of
from hf_bis.modeling.checkpoints import find_settings
from hf_bis.modeling.fingerprints import stored_fingerprint
from hf_bis.modeling.model import ProcessRewardModel
from hf_bis.modeling.opening import full_name
from hf_bis.modeling.settings import PRMSettings


class StoredModel:
    """Stands for `ProcessRewardModel.from_pretrained(name, **options)`."""

    def __init__(self, name: str, **options: Any) -> None:
        self._name, self.options = full_name(name), options
        self._stamps: dict[Path, tuple[int, ...]] = {}

    @cached_property
    def fingerprint(self) -> str:
        """Changes when its files do."""
        return stored_fingerprint(self._name, self.options.get("revision"), self._stamps)

    @cached_property
    def settings(self) -> PRMSettings | None:
        """Those that are stored with it."""
        return find_settings(self._name, {"revision": self.options.get("revision")})

    @property
    def has_uncertainty(self) -> bool:
        """No published model has."""
        return bool(self.settings and self.settings.has_uncertainty)

    def open_scorer(self) -> ProcessRewardModel:
        """The model itself."""
        return self._model

    @cached_property
    def _model(self) -> ProcessRewardModel:
        with refusals_as_input_errors(f"load {self._name}"):
            model = ProcessRewardModel.from_pretrained(self._name, **self.options)
        if any(stamp_of(path) != stamp for path, stamp in self._stamps.items()):
            raise InputError(f"{self._name} was replaced while it was being loaded; run the command again.")
        return model

    def score_many(self, problems: Iterable[Problem], **options: Any) -> Iterator[list[list[float]]]:
        """Load the model, and score with it."""
        return self._model.score_many(problems, **options)
