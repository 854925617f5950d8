"""Runs a model on tensors that have a shape, a dtype and a device but no data, and counts what it does."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import (
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    unset_fake_temporarily,
)
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from hf_bis.modeling.devices import without_planned_attention

# Fake tensors check that devices agree, but let these operations mix dtypes, which the real ones refuse.
_ONE_DTYPE = ("mm", "addmm", "bmm", "convolution", "index_copy", "index_copy_", "masked_scatter", "_varlen_attn")


class Counting(TorchDispatchMode):
    """Counts operations and memory. Integer tensors keep their values, since shapes depend on them.

    Attributes:
        calls: How often each operation ran.
        peak: The most bytes that fake tensors held at once.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()
        self.peak = self.held = 0
        self._values, self._storages = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def reset(self) -> None:
        """Start counting anew, from the memory that is held now."""
        self.calls.clear()
        self.peak = self.held

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        if operation.namespace == "prim":
            return operation(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        fakes = [each for each in tensors if isinstance(each, FakeTensor)]
        known = all(each in self._values for each in fakes)
        if name == "_local_scalar_dense":
            return self._real(operation, args, kwargs)
        if name in _ONE_DTYPE and len({each.dtype for each in tensors if each.is_floating_point()}) > 1:
            raise TypeError(f"{name} got {[each.dtype for each in tensors]}")
        if name == "index" and any(each is not None and each.dtype == torch.bool for each in args[1]) and not known:
            (mask,) = args[1]
            args = args[0], self._real(torch.Tensor.nonzero, (mask,), {"as_tuple": True})
        try:
            result = operation(*args, **kwargs)
        except DynamicOutputShapeException:
            device = fakes[0].device if fakes else "cpu"
            real = self._real(operation, args, kwargs)
            result = tree_map_only(torch.Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device=device), real)
        outputs = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        if known and outputs and not any(each.is_floating_point() for each in outputs):
            real = self._real(operation, args, kwargs)
            if not fakes and outputs[0].device.type == "cpu":
                return real
            self._values.update(zip(outputs, tree_leaves(real), strict=True))
        self.calls[name] += not operation.is_view
        for output in outputs:
            self._hold(output.untyped_storage())
        return result

    def _real(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = tree_map_only(FakeTensor, self._values.__getitem__, (args, kwargs))
        with unset_fake_temporarily():
            return operation(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))

    def _hold(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._storages:
            self._storages[storage] = weakref.finalize(storage, self._release, storage.nbytes())
            self.held += storage.nbytes()
            self.peak = max(self.peak, self.held)

    def _release(self, size: int) -> None:
        self.held -= size


@contextmanager
def on_fake_device(module: torch.nn.Module, device: str) -> Iterator[Counting]:
    """Move a module from the meta device to a fake one that has the fused attention kernel."""
    fused = mock.patch("hf_bis.modeling.engine.kernels.has_fused_kernel", lambda *_: True)
    with fused, without_planned_attention(), FakeTensorMode(allow_non_fake_inputs=True), Counting() as counting:
        for part in module.modules():
            for name, old in [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]:
                new = torch.empty(old.shape, dtype=old.dtype, device=device)
                setattr(part, name, torch.nn.Parameter(new, old.requires_grad) if name in part._parameters else new)
        yield counting


def outside_the_simulation(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function on real tensors, uncounted."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes():
            return function(*args, **kwargs)

    return run


@contextmanager
def autocast(device: str) -> Iterator[None]:
    """bfloat16 autocast, which `torch.autocast` would switch off for a device that is not there."""
    torch.set_autocast_dtype(device, torch.bfloat16)
    torch.set_autocast_enabled(device, True)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, False)
        torch.clear_autocast_cache()
