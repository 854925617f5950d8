"""`ProcessRewardModel`: a thin facade over a backbone, a prompt format and a head."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from huggingface_hub import CommitInfo
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import PreTrainedModel

from hf_bis.answers.steps import Candidate
from hf_bis.data.messages import Messages
from hf_bis.data.problems import Problem
from hf_bis.data.step_scores import discounted
from hf_bis.errors import InputError, check_choice
from hf_bis.images.inputs import ImageInput
from hf_bis.io.atomic import StrPath
from hf_bis.io.repo import Repo
from hf_bis.modeling import adapters
from hf_bis.modeling.backbones.families import family_of
from hf_bis.modeling.backbones.loading import quantization_of
from hf_bis.modeling.backbones.processors import Processor
from hf_bis.modeling.backbones.vocabulary import new_settings
from hf_bis.modeling.checkpoints import save_checkpoint
from hf_bis.modeling.devices import default_device
from hf_bis.modeling.engine.forward import Engine
from hf_bis.modeling.engine.inference import encode_problems, run_problems
from hf_bis.modeling.engine.runner import Runner
from hf_bis.modeling.engine.top_k import TopK
from hf_bis.modeling.fingerprints import loaded_fingerprint
from hf_bis.modeling.heads import install_head
from hf_bis.modeling.incremental import IncrementalPool, IncrementalScorer
from hf_bis.modeling.memory import TokenBytes, incremental_room, scoring_budget
from hf_bis.modeling.opening import Opener, full_name
from hf_bis.modeling.published_formats import PROMPT_FORMATS
from hf_bis.modeling.publishing import push_model_folder
from hf_bis.modeling.score_column import ScoreColumn
from hf_bis.modeling.settings import HeadName, PRMSettings
from hf_bis.ranking.ranking import Ranking, rank_scores
from hf_bis.ranking.rules import RULES, Rule
from hf_bis.ranking.scorers import OnOverflow, check_discount

Attention = Literal["auto", "portable", "varlen", "plain"]


class ProcessRewardModel:
    """Scores each step of a solution with the probability that it is right. Several threads may score at once.

    Args:
        backbone: A transformers image-text or text-only language model, with or without an adapter.
        processor: Its processor or tokenizer.
        settings: The stored settings. Without them, the step marker is added to the backbone and the processor.
            Weights that the head has of its own start anew; `from_pretrained` loads stored ones.
        attention: `auto` is `varlen`, one CUDA kernel call per layer in 16-bit precision, where that can run, and
            `portable` elsewhere. `plain` is padded batches that share nothing.

    Attributes:
        source: The folder or Hub id that it was loaded from, if any.
        weights_version: Counts the changes of its weights, so that nothing computed from earlier ones is used.
    """

    def __init__(
        self,
        backbone: PreTrainedModel | PeftModel,
        processor: Processor,
        settings: PRMSettings | None = None,
        *,
        attention: Attention = "auto",
    ) -> None:
        check_choice("attention", attention, ("auto", "portable", "varlen", "plain"))
        if attention == "varlen" and not torch.cuda.is_available():
            raise InputError('attention="varlen" needs a CUDA device; leave it out to use the portable attention.')
        stock = backbone.get_base_model() if isinstance(backbone, PeftModel) else backbone
        self.backbone, self.processor = backbone, processor
        self.settings = settings or new_settings(stock, processor)
        if (quantization := quantization_of(stock)) != self.settings.quantization:
            self.settings.quantization = quantization
            self.settings.training.pop("metrics", None)
        self.prompt_format = PROMPT_FORMATS[self.settings.prompt_format](processor, self.settings)
        self.head = install_head(stock, self.settings)
        family = family_of(stock.config, share=attention != "plain")
        self.engine = Engine(stock, family, "portable" if attention == "plain" else attention)
        self.source: str | None = None
        self.weights_version = 0
        self._revision: str | None = None

    @classmethod
    def from_backbone(
        cls,
        name: StrPath,
        *,
        preset: str | None = None,
        head: HeadName | None = None,
        processor_kwargs: dict[str, Any] | None = None,
        max_length: int | None = None,
        attention: Attention = "auto",
        **model_kwargs: Any,
    ) -> Self:
        """Start a reward model from a pretrained backbone, or from a saved reward model or adapter, to be trained.

        Args:
            name: A Hub id or a folder.
            preset: Train in the prompt format and with the head of a published model, such as `visualprm`.
            head: `beta-binomial` learns from the counts behind MC scores, and gives an uncertainty beside each score.
            processor_kwargs: Settings of the processor, such as the number of image tiles. They are saved. For Qwen
                and InternVL, images have the paper's resolution by default.
            max_length: The most tokens in a rollout. By default 8,192, or the backbone's context if that is shorter.
            attention: See the class.
            **model_kwargs: `load_in_4bit`, and what transformers takes: `dtype`, `device_map`, `revision`, `token`
                and so on. The default dtype is bfloat16 on a CUDA GPU that has it, and else float32.
        """
        opener = Opener(full_name(name), processor_kwargs or {}, model_kwargs, preset, head, trained=False)
        return cls._opened(opener, max_length, attention)

    @classmethod
    def from_pretrained(
        cls,
        name: StrPath,
        *,
        preset: str | None = None,
        device: str | None = None,
        processor_kwargs: dict[str, Any] | None = None,
        max_length: int | None = None,
        attention: Attention = "auto",
        **model_kwargs: Any,
    ) -> Self:
        """Load a trained reward model or adapter, ours or a published one, on a GPU if there is one.

        Args:
            name: A Hub id or a folder.
            preset: Which published model it is, for a copy that does not show that.
            processor_kwargs: Overrides stored settings of the processor.
            device: Where to load it; short for `device_map`.
            max_length: Overrides the stored limit on the tokens in a rollout.
            attention: See the class.
            **model_kwargs: As for `from_backbone`.
        """
        if device or default_device() != "cpu":
            model_kwargs.setdefault("device_map", device or default_device())
        opener = Opener(full_name(name), processor_kwargs or {}, model_kwargs, preset, None, trained=True)
        return cls._opened(opener, max_length, attention)

    @classmethod
    def _opened(cls, opener: Opener, max_length: int | None, attention: Attention) -> Self:
        if max_length is not None and max_length < 1:
            raise InputError(f"max_length is {max_length}; it must be at least 1.")
        parts = opener.open()
        model = cls(parts.backbone, parts.processor, parts.settings, attention=attention)
        if parts.head_weights:
            model.head.load_own_weights(parts.head_weights)
        model.settings.max_length = max_length or model.settings.max_length
        model.source, model._revision = opener.name, opener.model_kwargs.get("revision")
        return model

    @property
    def device(self) -> torch.device:
        """Where the backbone is."""
        return self.backbone.device

    @property
    def has_uncertainty(self) -> bool:
        """Whether its scores come with uncertainties."""
        return self.settings.has_uncertainty

    @property
    def fingerprint(self) -> str:
        """A hash of all that decides its scores, by which a run's folder knows it. This reads every weight."""
        return loaded_fingerprint(self.backbone, self.processor, self.settings)

    def score(
        self,
        question: str | Messages,
        candidates: Sequence[Candidate],
        *,
        images: Sequence[ImageInput] | None = None,
        on_overflow: OnOverflow = "error",
        token_budget: int | None = None,
    ) -> list[list[float]]:
        """Score every step of every candidate.

        Args:
            question: The problem's text, or chat messages.
            candidates: Solutions, each a list of steps or a text for `split_steps`.
            images: The problem's images, in any form that `load_image` takes.
            on_overflow: For a candidate past the length limit, raise (`error`) or score the excess steps `nan`.
            token_budget: The most tokens in one forward pass, which bounds memory. It does not change the scores.

        Returns:
            For each candidate, one probability per step. With the Beta-Binomial head, each list has the attribute
            `uncertainties`.
        """
        problem = Problem.of(question, candidates, images)
        (scores,) = self.score_many([problem], on_overflow=on_overflow, token_budget=token_budget)
        return scores

    def score_many(
        self, problems: Iterable[Problem], *, on_overflow: OnOverflow = "error", token_budget: int | None = None
    ) -> Iterator[list[list[float]]]:
        """Yield `score`'s result for each problem, in order. Small problems share a forward pass."""
        encoded = encode_problems(self.prompt_format, problems, on_overflow)
        for outputs in run_problems(self.runner(token_budget), encoded):
            yield list(map(self.head.scores, outputs))

    def incremental(
        self,
        question: str | Messages,
        *,
        images: Sequence[ImageInput] | None = None,
        max_memory: int | None = None,
        token_budget: int | None = None,
    ) -> IncrementalScorer:
        """A scorer for solutions that grow. Its `score(candidates)` computes only what it has not seen.

        Args:
            question: The problem's text, or chat messages.
            images: The problem's images.
            max_memory: The most bytes that it keeps between calls. By default 2 GiB, or a quarter of the GPU's free
                memory if that is less.
            token_budget: As for `score`.
        """
        return IncrementalScorer(self, Problem.of(question, [], images), max_memory, token_budget)

    def incremental_pool(self) -> IncrementalPool:
        """What `incremental` does, for as many questions as fit the memory side by side."""
        stock = self.engine.backbone
        sizes = TokenBytes.of(stock.config, stock.dtype)
        # Copied caches each hold the prefix again.
        tokens = self.settings.max_length * (1 if self.engine.family.sharing == "packed" else 2)
        return IncrementalPool(self, *incremental_room(sizes, tokens, stock.device))

    def rank(
        self,
        question: str | Messages,
        candidates: Sequence[Candidate],
        *,
        images: Sequence[ImageInput] | None = None,
        rule: Rule = "mean",
        top_k: int | None = None,
        discount: float = 0.0,
        on_overflow: OnOverflow = "error",
        token_budget: int | None = None,
    ) -> Ranking:
        """The `top_k` candidates (all by default), best first by `rule`. The other arguments are those of `score`.

        A candidate is scored only for as long as it can reach the top k, which changes nothing in the result.
        With the Beta-Binomial head, each step score counts less by `discount` times its uncertainty.
        """
        problems = [Problem.of(question, candidates, images)]
        return self.rank_many(
            problems, rule=rule, top_k=top_k, discount=discount, on_overflow=on_overflow, token_budget=token_budget
        )[0]

    def rank_many(
        self,
        problems: Iterable[Problem],
        *,
        rule: Rule = "mean",
        top_k: int | None = None,
        discount: float = 0.0,
        on_overflow: OnOverflow = "error",
        token_budget: int | None = None,
    ) -> list[Ranking]:
        """`rank`'s result for each problem, in order."""
        check_choice("rule", rule, tuple(RULES))
        if top_k is not None and not (isinstance(top_k, Integral) and top_k >= 0):
            raise InputError(f"top_k is {top_k!r}; it must be a whole number of at least 0.")
        check_discount(discount, self)
        problems, runner = list(problems), self.runner(token_budget)
        encoded = encode_problems(self.prompt_format, problems, on_overflow)
        top = TopK(top_k or 0, rule, lambda outputs: discounted(self.head.scores(outputs), discount))
        scores = [list(map(self.head.scores, each)) for each in top.outputs(runner, encoded)]
        threshold = self.settings.threshold
        return [
            Ranking(rank_scores(own, problem.steps, rule=rule, threshold=threshold, discount=discount)[:top_k])
            for problem, own in zip(problems, scores, strict=True)
        ]

    def hidden_states(self, problems: Iterable[Problem]) -> Iterator[list[np.ndarray]]:
        """Yield for each problem one array of shape (steps, hidden size) per candidate; NaN past the length limit."""
        return run_problems(self.runner(hidden=True), encode_problems(self.prompt_format, problems, "nan"))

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
        return self.add_adapter(LoraConfig(r=rank, lora_alpha=alpha or 2 * rank, lora_dropout=dropout))

    def add_adapter(self, peft_config: LoraConfig) -> Self:
        """Like `add_lora`, with any of PEFT's LoRA options. Without `target_modules` it covers the same layers."""
        if isinstance(self.backbone, PeftModel):
            raise InputError("This model already has an adapter; call merge_lora() first.")
        config = adapters.completed_config(peft_config, self.backbone, self.settings.marker_id)
        self.backbone = get_peft_model(self.backbone, config, revision=self._revision).train(self.backbone.training)
        self.head = install_head(self.engine.backbone, self.settings)
        for name in ("lora_rank", "lora_alpha"):
            # Those of an adapter that was merged.
            self.settings.training.get("arguments", {}).pop(name, None)
        self.weights_changed()
        return self

    def merge_lora(self) -> Self:
        """Fold the adapter into the backbone, so that the model saves as a full stock checkpoint.

        The result is float32, and loads so by default: in 16 bits, most of the adapter would be rounded away.
        """
        if not isinstance(self.backbone, PeftModel):
            raise InputError("This model has no adapter to merge.")
        self.backbone = adapters.merged(self.backbone)
        self.head = install_head(self.backbone, self.settings)
        self.settings.dtype, self.settings.quantization = "float32", None
        self.weights_changed()
        return self

    def weights_changed(self) -> None:
        """Call this after changing weights by hand. Incremental scorers then forget what they computed."""
        self.weights_version += 1
        if not isinstance(self.backbone, PeftModel):
            # A later adapter must not point at the stored copy.
            self.backbone.name_or_path = ""

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move or cast the backbone, like `torch.nn.Module.to`."""
        self.backbone.to(*args, **kwargs)
        self.weights_version += 1
        return self

    def save_pretrained(self, save_directory: StrPath) -> None:
        """Write the backbone or its adapter, the processor and the settings, as transformers and PEFT store them."""
        save_checkpoint(Path(save_directory), self.backbone, self.processor, self.settings, self.head.own_weights())
        self.weights_saved(save_directory)

    def weights_saved(self, folder: StrPath) -> None:
        """Note where weights that have changed are stored now, for a later adapter to point at."""
        if not isinstance(self.backbone, PeftModel) and not self.backbone.name_or_path:
            self.backbone.name_or_path, self._revision = full_name(folder), None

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
            save_checkpoint(Path(folder), self.backbone, self.processor, self.settings, self.head.own_weights())
            return push_model_folder(Path(folder), repo, commit_message=commit_message, base_model=base_model)

    def runner(self, token_budget: int | None = None, *, hidden: bool = False) -> Runner:
        """What runs the passes of a scoring call. By default their size follows the memory that is free now."""
        if token_budget is not None and token_budget < 1:
            raise InputError(f"token_budget is {token_budget}; it must be at least 1.")
        stock = self.engine.backbone
        budget = token_budget or scoring_budget(TokenBytes.of(stock.config, stock.dtype), stock.device)
        columns = stock.config.get_text_config().hidden_size if hidden else self.head.columns
        return Runner(self.backbone, self.engine, budget, columns, hidden)

    def __repr__(self) -> str:
        path = {"packed": "shared prefix", "copied": "copied prefix"}.get(self.engine.family.sharing, "plain")
        return f"ProcessRewardModel({self.backbone.config.model_type}, {self.backbone.device}, {path})"
