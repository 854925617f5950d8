"""Heads: from the hidden state at a step to its probability and its loss."""

import numpy as np
import torch
from accelerate.hooks import add_hook_to_module
from peft.utils import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, linear
from transformers import PreTrainedModel

from hf_bis.errors import InputError
from hf_bis.modeling.settings import PRMSettings


class YesNoHead(nn.Linear):
    """The language head's rows for Yes and No, in float32. In bfloat16 many candidates would tie.

    It takes the language head's place and its very parameters, so checkpoints keep their names and ties, and FSDP,
    DeepSpeed and offloading gather the weight for it.
    """

    columns = 2

    def __init__(self, language_head: nn.Linear, settings: PRMSettings) -> None:
        super().__init__(language_head.in_features, language_head.out_features, bias=False, device="meta")
        self.weight, self.bias = language_head.weight, language_head.bias
        self.rows = [settings.yes_id, settings.no_id]

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        """The logits of Yes and No, shape (steps, 2), for hidden states of shape (steps, hidden size).

        Whole sequences, shape (batch, tokens, hidden size), get the whole vocabulary, so the backbone still generates.
        """
        if hidden.ndim != 2:
            return super().forward(hidden)
        bias = None if self.bias is None else self.bias[self.rows].float()
        with torch.autocast(hidden.device.type, enabled=False):
            return linear(hidden.float(), self.weight[self.rows].float(), bias)

    @staticmethod
    def scores(outputs: np.ndarray) -> list[float]:
        """The probability that each step is right, from `forward`'s outputs."""
        return torch.from_numpy(outputs).double().softmax(dim=1)[:, 0].tolist()

    @staticmethod
    def summed_loss(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Two-way cross-entropy over Yes and No, summed over steps.

        Args:
            outputs: Those of `forward`, shape (steps, 2).
            targets: The probability of Yes, or NaN for a step without loss, shape (steps,).
        """
        log_odds, targets = outputs[:, 0].float() - outputs[:, 1].float(), targets.to(outputs.device)
        weights = targets.isfinite().float()
        return binary_cross_entropy_with_logits(log_odds, targets.nan_to_num(), weights, reduction="sum")


HEADS = {"yes-no": YesNoHead}


def install_head(backbone: PreTrainedModel, settings: PRMSettings) -> YesNoHead:
    """Put the head that `settings` name in the place of the language head. Call it again after adding an adapter."""
    place = backbone.get_output_embeddings()
    if isinstance(place, TrainableTokensWrapper) and place.token_adapter.tied_adapter:
        # PEFT would copy and apply the whole tied matrix for the marker's row, which no score reads.
        place = place.token_adapter.get_base_layer()
    if isinstance(place, ModulesToSaveWrapper):
        heads = {name: _head_for(copy, settings) for name, copy in place.modules_to_save.items()}
        place.modules_to_save.update(heads)
        return next(iter(heads.values()))
    head = _head_for(place, settings)
    backbone.set_output_embeddings(head)
    return head


def _head_for(language_head: nn.Module, settings: PRMSettings) -> YesNoHead:
    kind = HEADS[settings.head]
    if not isinstance(language_head, nn.Linear) or type(language_head) not in (nn.Linear, kind):
        raise InputError(
            "Scores are two rows of the language head, which must not be quantized or have a LoRA of its own; it is "
            f"a {type(language_head).__module__}.{type(language_head).__name__}. Put lm_head in "
            "llm_int8_skip_modules, or leave it out of target_modules."
        )
    head = kind(language_head, settings).train(language_head.training)
    # With a device map, this hook brings the input and an offloaded weight to the head's device.
    if hook := getattr(language_head, "_hf_hook", None):
        add_hook_to_module(head, hook)
    return head
