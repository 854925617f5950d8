"""Heads: from the hidden state at a step to its probability and its loss."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from accelerate.hooks import add_hook_to_module
from peft.utils import ModulesToSaveWrapper, TrainableTokensWrapper
from peft.utils.integrations import gather_params_ctx
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, layer_norm, linear, pad, softplus
from transformers import PreTrainedModel

from hf_bis.data.step_scores import UncertainScores
from hf_bis.errors import InputError
from hf_bis.modeling.beta_binomial import summed_count_loss
from hf_bis.modeling.settings import PRMSettings

OWN = "prm_"


class Head(nn.Linear):
    """Takes the language head's place and its very parameters, and computes in float32, where few candidates tie.

    So checkpoints keep their names and ties, and FSDP, DeepSpeed and offloading gather the weights for it. The first
    two of its outputs are the logits of a right and of a wrong step. Weights of its own have names that begin with
    `prm_`, and are no layers, which an adapter would cover.

    Attributes:
        reads_rows: Whether it uses the language head's weights.
    """

    columns, reads_rows = 2, True

    def __init__(self, language_head: nn.Linear, settings: PRMSettings) -> None:
        super().__init__(language_head.in_features, language_head.out_features, bias=False, device="meta")
        self.weight, self.bias = language_head.weight, language_head.bias
        self.rows = [settings.yes_id, settings.no_id]
        earlier = language_head.own_parameters() if type(language_head) is type(self) else {}
        for name, start in self._starting_weights().items():
            own = earlier[name] if earlier else nn.Parameter(start.to(self.weight.device))
            own.requires_grad = True
            self.register_parameter(OWN + name, own)

    def forward(self, hidden: Tensor) -> Tensor:
        """Its outputs, shape (steps, columns), for hidden states of shape (steps, hidden size).

        Whole sequences, shape (batch, tokens, hidden size), get the whole vocabulary, so the backbone still generates.
        """
        if hidden.ndim != 2:
            return super().forward(hidden)
        with torch.autocast(hidden.device.type, enabled=False):
            return self._outputs(hidden.float(), {name: each.float() for name, each in self.own_parameters().items()})

    def own_parameters(self) -> dict[str, nn.Parameter]:
        """Those that a stock backbone does not have."""
        names = [name for name, _ in self.named_parameters() if name.startswith(OWN)]
        return {name.removeprefix(OWN): getattr(self, name) for name in names}

    def own_weights(self) -> dict[str, Tensor]:
        """Whole copies of those on the CPU. With sharded weights, every process must call this."""
        parameters = self.own_parameters()
        with gather_params_ctx(list(parameters.values()), modifier_rank=None):
            whole = {name: getattr(each, "full_tensor", each.detach)() for name, each in parameters.items()}
            return {name: each.detach().to("cpu", torch.float32, copy=True) for name, each in whole.items()}

    def load_own_weights(self, weights: Mapping[str, Tensor]) -> None:
        """The reverse."""
        parameters = self.own_parameters()
        with gather_params_ctx(list(parameters.values())), torch.no_grad():
            if {name: each.shape for name, each in weights.items()} != {n: p.shape for n, p in parameters.items()}:
                raise InputError("The stored weights of the head do not fit it.")
            for name, parameter in parameters.items():
                value = weights[name].to(parameter.device, parameter.dtype)
                if hasattr(parameter, "device_mesh"):
                    from torch.distributed.tensor import distribute_tensor

                    value = distribute_tensor(value, parameter.device_mesh, parameter.placements)  # type: ignore[attr-defined]
                parameter.copy_(value)

    def scores(self, outputs: np.ndarray) -> list[float]:
        """The probability that each step is right, from `forward`'s outputs."""
        return torch.from_numpy(outputs[:, :2]).double().softmax(dim=1)[:, 0].tolist()

    def summed_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Two-way cross-entropy, summed over steps.

        Args:
            outputs: Those of `forward`, shape (steps, columns).
            targets: The probability of a right step, or NaN for a step without loss, shape (steps,).
        """
        log_odds, targets = outputs[:, 0].float() - outputs[:, 1].float(), targets.to(outputs.device)
        weights = targets.isfinite().float()
        return binary_cross_entropy_with_logits(log_odds, targets.nan_to_num(), weights, reduction="sum")

    def _starting_weights(self) -> dict[str, Tensor]:
        return {}

    def _outputs(self, hidden: Tensor, own: dict[str, Tensor]) -> Tensor:
        bias = None if self.bias is None else self.bias[self.rows].float()
        return linear(hidden, self.weight[self.rows].float(), bias)

    def _random(self, rows: int) -> Tensor:
        """The same in every process, whatever its seed."""
        generator = torch.Generator().manual_seed(rows)
        return torch.randn(rows, self.in_features, generator=generator, device="cpu") / self.in_features**0.5


class BetaBinomialHead(Head):
    """BetaPRM's head: a step's success rate has a Beta distribution, with Yes against No as its mean.

    The third output gives the concentration. It starts at 4, and is a linear function of the normalised hidden state.
    """

    columns = 3
    _LEAST, _START = 1e-3, 4.0
    # Under Adam, weights that count tenfold learn as they would at ten times the rate.
    _PACE = 10

    def concentration(self, outputs: Tensor) -> Tensor:
        """Shape (steps,)."""
        return softplus(outputs[:, 2] + math.log(math.expm1(self._START - self._LEAST))) + self._LEAST

    def scores(self, outputs: np.ndarray) -> UncertainScores:
        means = np.array(super().scores(outputs))
        concentration = self.concentration(torch.from_numpy(outputs).double()).numpy()
        return UncertainScores(means.tolist(), np.sqrt(means * (1 - means) / (concentration + 1)).tolist())

    def count_loss(self, outputs: Tensor, counts: Tensor, evidence_weight: float) -> Tensor:
        """`summed_count_loss` for `forward`'s outputs."""
        outputs, counts = outputs.float(), counts.to(outputs.device)
        return summed_count_loss(outputs[:, 0] - outputs[:, 1], self.concentration(outputs), counts, evidence_weight)

    def _starting_weights(self) -> dict[str, Tensor]:
        return {"weight": torch.zeros(1, self.in_features), "bias": torch.zeros(1)}

    def _outputs(self, hidden: Tensor, own: dict[str, Tensor]) -> Tensor:
        third = self._PACE * linear(layer_norm(hidden, hidden.shape[1:]), own["weight"], own["bias"])
        return torch.cat([super()._outputs(hidden, own), third], dim=1)


class TwoLayerHead(Head):
    """Qwen2.5-Math-PRM's classifier, whose second class is a right step."""

    reads_rows = False

    def _starting_weights(self) -> dict[str, Tensor]:
        inner = {"inner_weight": self._random(self.in_features), "inner_bias": torch.zeros(self.in_features)}
        return inner | {"weight": self._random(2) / 10, "bias": torch.zeros(2)}

    def _outputs(self, hidden: Tensor, own: dict[str, Tensor]) -> Tensor:
        inner = linear(hidden, own["inner_weight"], own["inner_bias"]).relu()
        return linear(inner, own["weight"], own["bias"]).flip(1)


class ValueHead(Head):
    """Skywork's: one number, the log-odds of a right step."""

    reads_rows = False

    def _starting_weights(self) -> dict[str, Tensor]:
        return {"weight": self._random(1) / 10, "bias": torch.zeros(1)}

    def _outputs(self, hidden: Tensor, own: dict[str, Tensor]) -> Tensor:
        return pad(linear(hidden, own["weight"], own["bias"]), (0, 1))


HEADS: dict[str, type[Head]] = {
    "yes-no": Head,
    "beta-binomial": BetaBinomialHead,
    "two-layer": TwoLayerHead,
    "value": ValueHead,
}


def install_head(backbone: PreTrainedModel, settings: PRMSettings) -> Head:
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


def _head_for(language_head: nn.Module, settings: PRMSettings) -> Head:
    if not isinstance(language_head, nn.Linear) or type(language_head) not in (nn.Linear, *HEADS.values()):
        raise InputError(
            "Scores are two rows of the language head, which must not be quantized or have a LoRA of its own; it is "
            f"a {type(language_head).__module__}.{type(language_head).__name__}. Put lm_head in "
            "llm_int8_skip_modules, or leave it out of target_modules."
        )
    head = HEADS[settings.head](language_head, settings).train(language_head.training)
    # With a device map, this hook brings the input and an offloaded weight to the head's device.
    if hook := getattr(language_head, "_hf_hook", None):
        if getattr(hook, "offload", False) and head.own_parameters():
            raise InputError(f"The {settings.head} head cannot be offloaded. Keep lm_head on a device in device_map.")
        add_hook_to_module(head, hook)
    return head
