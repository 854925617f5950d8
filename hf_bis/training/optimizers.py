"""Makes the learning rate that a run records the one at which it trains."""

import inspect
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer


def without_idle_start(scheduler: Any, warmup_updates: int) -> Any:
    """The same schedule, except that warm-up starts one update in. Stock warm-up spends its first at rate 0."""
    if not isinstance(scheduler, LambdaLR) or not warmup_updates or any(scheduler.get_last_lr()):
        return scheduler

    def started(stock: Callable[[int], float]) -> Callable[[int], float]:
        return lambda update: (update + 1) / warmup_updates if update < warmup_updates else stock(update)

    return LambdaLR(scheduler.optimizer, list(map(started, scheduler.lr_lambdas)))


def own_optimizer_settings(trainer: Trainer) -> dict[str, Any]:
    """The arguments that an optimizer from the user overrules, with the values that it has."""
    if trainer.optimizer is not None:
        kind, options = type(trainer.optimizer), trainer.optimizer.param_groups[0]
    elif trainer.optimizer_cls_and_kwargs:
        kind, given = trainer.optimizer_cls_and_kwargs
        options = {name: each.default for name, each in inspect.signature(kind).parameters.items()} | given
        # `Trainer` still sets the weight decay of its parameter groups.
        options["weight_decay"] = trainer.args.weight_decay
    else:
        return {}
    rate = options.get("initial_lr", options.get("lr"))
    known = float(rate) if hasattr(rate, "__float__") else "the optimizer's own"
    return {"optim": kind.__name__, "learning_rate": known, "weight_decay": options.get("weight_decay", 0.0)}
