"""A scorer from whatever a user passes as a model."""

import os
from typing import Any

from hf_bis.errors import InputError, require_extra
from hf_bis.images.inputs import public_url, refuse_bare_address


def as_scorer(model: Any, **loading: Any) -> Any:
    """A `StepScorer` as it is, a client for a URL, or for a Hub id or a folder a model that loads on first use."""
    if public_url(model):
        if loading:
            raise InputError(f"{min(loading)} is for a model in this process. Give it to hf-bis serve.")
        from hf_bis.serving.client import RemoteRewardModel

        return RemoteRewardModel(model)
    if isinstance(model, str | os.PathLike):
        refuse_bare_address(os.fspath(model))
        require_extra("train")
        from hf_bis.modeling.stored import StoredModel

        return StoredModel(os.fspath(model), **loading)
    if not (hasattr(model, "score") or hasattr(model, "score_many")):
        raise InputError(
            "A model is a ProcessRewardModel, its Hub id, folder or URL, or an object with a score method like its "
            f"own; got {type(model).__name__}."
        )
    return model


def loaded(scorer: Any) -> Any:
    """What `as_scorer` gave, ready to score. Raises now if it cannot be loaded or reached."""
    return scorer.open_scorer() if hasattr(type(scorer), "open_scorer") else scorer
