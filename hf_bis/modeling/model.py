"""`ProcessRewardModel`: a thin facade over a stock backbone and its processor."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from huggingface_hub import CommitInfo
from peft import PeftModel, get_peft_model
from transformers import PreTrainedModel

from hf_bis.data.images import ImageInput
from hf_bis.data.problems import Problem
from hf_bis.data.steps import Candidate
from hf_bis.errors import InputError, check_choice
from hf_bis.io.atomic import StrPath
from hf_bis.io.repo import Repo
from hf_bis.modeling.backbones import loading
from hf_bis.modeling.backbones.families import packing_family
from hf_bis.modeling.checkpoints import find_settings, load_checkpoint, save_checkpoint
from hf_bis.modeling.engine.attention import Kernel
from hf_bis.modeling.engine.forward import StepForward
from hf_bis.modeling.engine.inference import OnOverflow, run_problems
from hf_bis.modeling.lora import lora_config
from hf_bis.modeling.prompts import Processor, PromptEncoder
from hf_bis.modeling.publishing import SETTINGS_FILE, push_model_folder
from hf_bis.modeling.score_column import ScoreColumn
from hf_bis.modeling.settings import PRMSettings
from hf_bis.ranking.ranking import Ranking, rank_scores
from hf_bis.ranking.rules import RULES, Rule


class ProcessRewardModel:
    """Scores each step of a solution with the probability that it is right.

    Args:
        backbone: A transformers image-text or text-only language model, with or without an adapter.
        processor: Its processor or tokenizer.
        settings: The stored settings. Without them, the step marker is added to the backbone and the processor.
        attention: `portable`; `varlen`, one CUDA kernel call per layer in 16-bit precision; or `plain`, padded
            batches that share nothing. A backbone on which sharing is not exact always takes `plain`.
    """

    def __init__(
        self,
        backbone: PreTrainedModel | PeftModel,
        processor: Processor,
        settings: PRMSettings | None = None,
        *,
        attention: str = "portable",
    ) -> None:
        check_choice("attention", attention, ("portable", "varlen", "plain"))
        if attention == "varlen" and not torch.cuda.is_available():
            raise InputError('attention="varlen" needs a CUDA device; leave it out to use the portable attention.')
        self.backbone = backbone
        self.processor = processor
        self._revision: str | None = None
        stock = backbone.get_base_model() if isinstance(backbone, PeftModel) else backbone
        self.settings = settings or loading.add_marker(stock, processor)
        self.encoder = PromptEncoder(processor, self.settings)
        family = None if attention == "plain" else packing_family(stock.config)
        kernel: Kernel = "varlen" if attention == "varlen" else "portable"
        self.step_forward = StepForward(stock, self.settings, family, kernel)

    @classmethod
    def from_backbone(
        cls,
        name: StrPath,
        *,
        processor_kwargs: dict[str, Any] | None = None,
        max_length: int | None = None,
        attention: str = "portable",
        **model_kwargs: Any,
    ) -> Self:
        """Start a reward model from a pretrained backbone, to be trained.

        Args:
            name: A Hub id or a folder.
            processor_kwargs: Settings of the processor, such as the number of image tiles. They are saved.
            max_length: The most tokens in a rollout. By default 8,192, or the backbone's context if that is shorter.
            attention: See the class.
            **model_kwargs: Passed to transformers: `dtype`, `device_map`, `revision`, `token` and so on. The default
                dtype is bfloat16 with a GPU and float32 without.
        """
        name = _full_name(name)
        backbone = loading.load_backbone(name, **model_kwargs)
        processor_kwargs = {**loading.hub_arguments(model_kwargs), **(processor_kwargs or {})}
        processor = loading.load_processor(name, backbone.config, **processor_kwargs)
        model = cls(backbone, processor, attention=attention)
        model._loaded(max_length, model_kwargs)
        if loading.is_authors_checkpoint(name, loading.hub_arguments(model_kwargs)):
            model.settings.images_in = "assistant"
        if not Path(name).is_dir():
            model.settings.training = {"base_model": name}
        return model

    @classmethod
    def from_pretrained(
        cls,
        name: StrPath,
        *,
        device: str | None = None,
        max_length: int | None = None,
        attention: str = "portable",
        **model_kwargs: Any,
    ) -> Self:
        """Load a trained reward model or adapter, on a GPU if there is one.

        Args:
            name: A Hub id or a folder.
            device: Where to load it; short for `device_map`.
            max_length: Overrides the stored limit on the tokens in a rollout.
            attention: See the class.
            **model_kwargs: As for `from_backbone`.
        """
        if device or torch.cuda.is_available():
            model_kwargs.setdefault("device_map", device or loading.default_device())
        name, hub = _full_name(name), loading.hub_arguments(model_kwargs)
        settings = find_settings(name, hub)
        if settings is None and loading.is_authors_checkpoint(name, hub):
            return cls.from_backbone(name, max_length=max_length, attention=attention, **model_kwargs)
        if settings is None:
            raise InputError(
                f"{name} has no {SETTINGS_FILE}, so it is not a whole process reward model and its scores would mean "
                f"nothing. To start training from it, use ProcessRewardModel.from_backbone({name!r})."
            )
        backbone, processor = load_checkpoint(name, settings, **model_kwargs)
        return cls(backbone, processor, settings, attention=attention)._loaded(max_length, model_kwargs)

    @property
    def device(self) -> torch.device:
        """Where the backbone is."""
        return self.backbone.device

    def score(
        self,
        question: str,
        candidates: Sequence[Candidate],
        *,
        images: Sequence[ImageInput] | None = None,
        on_overflow: OnOverflow = "error",
        token_budget: int | None = None,
    ) -> list[list[float]]:
        """Score every step of every candidate.

        Args:
            question: The problem's text.
            candidates: Solutions, each a list of steps or a string that is split at blank lines.
            images: The problem's images, as PIL images or paths.
            on_overflow: For a candidate past the length limit, raise (`error`) or score the excess steps `nan`.
            token_budget: The most tokens in one forward pass, which bounds memory. It does not change the scores.

        Returns:
            For each candidate, one probability per step.
        """
        problem = Problem(question, candidates, () if images is None else images)
        (scores,) = self.score_many([problem], on_overflow=on_overflow, token_budget=token_budget)
        return scores

    def score_many(
        self, problems: Iterable[Problem], *, on_overflow: OnOverflow = "error", token_budget: int | None = None
    ) -> Iterator[list[list[float]]]:
        """Yield `score`'s result for each problem, in order. Small problems share a forward pass."""
        for outputs in self._run(problems, [self.settings.yes_id, self.settings.no_id], on_overflow, token_budget):
            yield [torch.from_numpy(logits).double().softmax(dim=1)[:, 0].tolist() for logits in outputs]

    def rank(
        self,
        question: str,
        candidates: Sequence[Candidate],
        *,
        images: Sequence[ImageInput] | None = None,
        rule: Rule = "mean",
        top_k: int | None = None,
        **score_kwargs: Any,
    ) -> Ranking:
        """The `top_k` candidates (all by default), best first by `rule`. The other arguments are those of `score`."""
        problem = Problem(question, candidates, () if images is None else images)
        (ranking,) = self.rank_many([problem], rule=rule, **score_kwargs)
        return Ranking(ranking[:top_k])

    def rank_many(self, problems: Iterable[Problem], *, rule: Rule = "mean", **score_kwargs: Any) -> list[Ranking]:
        """One ranking for each problem, in order."""
        check_choice("rule", rule, tuple(RULES))
        problems = list(problems)
        return [
            rank_scores(scores, problem.steps, rule=rule, threshold=self.settings.threshold)
            for problem, scores in zip(problems, self.score_many(problems, **score_kwargs), strict=True)
        ]

    def hidden_states(self, problems: Iterable[Problem]) -> Iterator[list[np.ndarray]]:
        """Yield for each problem one array of shape (steps, hidden size) per candidate; NaN past the length limit."""
        return self._run(problems, None, "nan", None)

    @property
    def add_scores(self) -> ScoreColumn:
        """A function for `dataset.map` that adds the column `step_scores`."""
        return ScoreColumn(self)

    def add_lora(self, rank: int = 16, *, alpha: int | None = None, dropout: float = 0.0) -> Self:
        """Freeze the backbone and add a LoRA adapter to the language model, the projector and the marker's embedding.

        Args:
            rank: The adapter's rank.
            alpha: Its scale; twice the rank by default.
            dropout: Dropout on its input.
        """
        if isinstance(self.backbone, PeftModel):
            raise InputError("This model already has an adapter; call merge_lora() first.")
        config = lora_config(self.backbone, self.settings.marker_id, rank, alpha or 2 * rank, dropout)
        self.backbone = get_peft_model(self.backbone, config, revision=self._revision)
        return self

    def merge_lora(self) -> Self:
        """Fold the adapter into the backbone, so that the model saves as a full stock checkpoint."""
        if not isinstance(self.backbone, PeftModel):
            raise InputError("This model has no adapter to merge.")
        self.backbone = self.backbone.merge_and_unload().requires_grad_(True)
        self.weights_changed()
        return self

    def weights_changed(self) -> None:
        """Note that the backbone no longer equals its stored copy, at which a later adapter would otherwise point."""
        self.backbone.name_or_path = ""

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move or cast the backbone, like `torch.nn.Module.to`."""
        self.backbone.to(*args, **kwargs)
        return self

    def save_pretrained(self, save_directory: StrPath) -> None:
        """Write the backbone or its adapter, the processor and the settings. Stock transformers loads the folder."""
        save_checkpoint(Path(save_directory), self.backbone, self.processor, self.settings)

    def push_to_hub(
        self, repo_id: str, *, commit_message: str | None = None, base_model: str | None = None, **repo_options: Any
    ) -> CommitInfo:
        """Upload the model and its card in one commit. A new repo is private unless `private=False`.

        Args:
            repo_id: The model repo, such as `me/mprm`.
            commit_message: The commit's message.
            base_model: The Hub id of the backbone, if it was loaded from a folder.
            **repo_options: `private`, `token` and `revision`.
        """
        repo = Repo(repo_id, "model", **repo_options)
        with tempfile.TemporaryDirectory() as folder:
            self.save_pretrained(folder)
            return push_model_folder(Path(folder), repo, commit_message=commit_message, base_model=base_model)

    def _loaded(self, max_length: int | None, model_kwargs: dict[str, Any]) -> Self:
        if max_length is not None and max_length < 1:
            raise InputError(f"max_length is {max_length}; it must be at least 1.")
        self.settings.max_length = max_length or self.settings.max_length
        self._revision = model_kwargs.get("revision")
        return self

    def _run(
        self, problems: Iterable[Problem], head_rows: list[int] | None, on_overflow: OnOverflow, budget: int | None
    ) -> Iterator[list[np.ndarray]]:
        return run_problems(
            self.backbone,
            self.encoder,
            self.step_forward,
            problems,
            head_rows=head_rows,
            token_budget=budget or default_token_budget(self.backbone.device),
            on_overflow=on_overflow,
        )

    def __repr__(self) -> str:
        path = "shared prefix" if self.step_forward.family else "plain"
        return f"ProcessRewardModel({self.backbone.config.model_type}, {self.backbone.device}, {path})"


def _full_name(name: StrPath) -> str:
    """A Hub id, or a folder's absolute path, which an adapter can find from anywhere."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else os.fspath(name)


def default_token_budget(device: torch.device) -> int:
    """Tokens per forward pass: enough to fill a GPU, or few enough for a CPU's cache."""
    return 2048 if device.type == "cpu" else 16384
