"""What the machine has: a device, its precision and its memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hf_bis.errors import InputError


class OutOfMemoryError(InputError, torch.OutOfMemoryError):
    """A forward or backward pass did not fit the device."""


def default_device() -> str:
    """This process's GPU, Apple's, or else the CPU."""
    if torch.cuda.is_available():
        return f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def has_bfloat16_gpu() -> bool:
    """Whether there is a GPU that computes bfloat16 natively."""
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def free_memory(device: torch.device) -> int | None:
    """The bytes that new tensors can take on a GPU. None for the CPU."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return None


def to_device(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Copy without waiting for the device, where that is safe: only CUDA keeps the source alive until it is read."""
    return tensor.to(device, dtype, non_blocking=device.type == "cuda")


@contextmanager
def without_planned_attention() -> Iterator[None]:
    """Keep torch's SDPA from cuDNN, which recent cards prefer and which builds a plan for every new length."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        # The switch is the process's. A thread that found it off may have found another thread's doing.
        if before:
            torch.backends.cuda.enable_cudnn_sdp(True)


@contextmanager
def naming_the_budget(tokens: int, token_budget: int) -> Iterator[None]:
    """Around a pass of `tokens` tokens: if it runs out of memory, say which option helps."""
    try:
        yield
    except RuntimeError as error:
        # Apple's backend raises no error of its own kind.
        if not isinstance(error, torch.OutOfMemoryError) and "out of memory" not in str(error):
            raise
        advice = f"Lower token_budget (--token-budget), which is {token_budget}"
        if tokens > token_budget:
            advice = (
                f"One rollout is longer than token_budget (--token-budget), which is {token_budget}, so lower "
                "max_length (--max-length) or the images' resolution"
            )
        raise OutOfMemoryError(f"Out of memory in a pass of {tokens:,} tokens. {advice}. ({error})") from error
