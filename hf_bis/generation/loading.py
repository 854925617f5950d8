"""`load_policy`."""

import os
from collections.abc import Sequence
from typing import Any

from hf_bis.errors import InputError, require_extra
from hf_bis.generation.policy import Policy
from hf_bis.generation.sampling import INSTRUCTION, Sampling, StepsIn
from hf_bis.images.inputs import public_url, refuse_bare_address
from hf_bis.io.atomic import StrPath


def load_policy(
    name: StrPath | Sequence[str],
    *,
    instruction: str = INSTRUCTION,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    max_new_tokens: int | None = None,
    steps_in: StepsIn = "auto",
    concurrency: int | None = None,
    **options: Any,
) -> Policy:
    """A model that writes solutions, for `annotate` and `solve`.

    Args:
        name: The URL of an OpenAI-compatible server, or a list of URLs that serve the same model. Or a Hub id or a
            folder, which transformers runs in this process.
        instruction: What follows the question in the user's turn.
        temperature: By default 1, and 0.7 in `solve`. These and the next are VisualPRM's and the BIS authors' settings.
        top_p: By default 1, and 0.9 in `solve`.
        top_k: By default 50, and 30 in `solve`. 0 is no limit.
        max_new_tokens: The length limit of one sample. By default 4,096, and 2,048 in `solve`.
        steps_in: Where a solution's beginning goes. `auto` begins the assistant's turn with it, and refuses a server
            that does not continue from there; `assistant` trusts the server. `user` asks for the rest in the user's
            turn, which any server can do, but which lets the model correct the steps.
        concurrency: Requests in flight to each server (256), or samples in a batch of a local model (16).
        **options: For a server, `model` if it has several, `api_key`, `max_retries` (8), `timeout` (3,600 s), and
            `extra_body` with further fields of each request. For a local model, `processor_kwargs`, and what
            transformers takes, such as `dtype`, `device_map` and `revision`.
    """
    settings = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "max_new_tokens": max_new_tokens}
    chosen: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    sampling = Sampling(instruction, steps_in=steps_in, chosen=frozenset(chosen), **chosen)
    names = [os.fspath(name)] if isinstance(name, str | os.PathLike) else list(name)
    if concurrency is not None and concurrency < 1:
        raise InputError(f"concurrency is {concurrency}; it must be at least 1.")
    if names and all(map(public_url, names)):
        from hf_bis.generation.server import ServerPolicy

        return ServerPolicy(names, sampling, concurrency or 256, **options)
    if len(names) != 1:
        raise InputError("A policy is one model, or URLs that each start with http:// or https://.")
    refuse_bare_address(names[0])
    if for_servers := {"model", "api_key", "max_retries", "timeout", "extra_body"} & options.keys():
        raise InputError(f"{min(for_servers)} is for a server, and {names[0]} is not a URL.")
    require_extra("train")
    from hf_bis.generation.local import LocalPolicy

    return LocalPolicy(names[0], sampling, concurrency or 16, **options)
