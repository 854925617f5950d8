"""A run's output folder: one run at a time, nothing of another lost, and room for all that it will hold."""

import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from peft import PeftModel

from hf_bis.errors import InputError
from hf_bis.io.text_table import format_size
from hf_bis.modeling.checkpoints import check_keeps_base, is_weights_file
from hf_bis.modeling.model import ProcessRewardModel
from hf_bis.modeling.settings import SETTINGS_FILE
from hf_bis.training.arguments import PRMTrainingArguments
from hf_bis.training.memory_plan import frozen_bytes, optimizer_bytes, trained_parameters
from hf_bis.training.resuming import last_whole_checkpoint
from hf_bis.training.sharding import Sharding

_ELSEWHERE = "Choose another output_dir (--output-dir)."


class FolderLock:
    """Lets one process write to a folder. The system releases it when that process ends, however it ends."""

    def __init__(self, folder: Path, *, is_writer: bool) -> None:
        self._folder, self._is_writer, self._lock = folder, is_writer, FileLock(folder / ".lock", blocking=False)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Raise if another run holds it. Uses may nest."""
        if not self._is_writer:
            yield
            return
        try:
            acquired = self._lock.acquire()
        except Timeout:
            raise InputError(f"Another run is writing to {self._folder}. {_ELSEWHERE}") from None
        with acquired:
            yield


def check_keeps_source(folder: Path, model: ProcessRewardModel) -> None:
    """Raise if a run in `folder` would write over the model that it starts from."""
    check_keeps_base(folder, model.backbone)
    if model.source and Path(model.source) == folder.resolve():
        raise InputError(f"{folder} holds the model that this run starts from, which it would replace. {_ELSEWHERE}")


def check_holds_no_other_run(folder: Path, resume: str | bool | None) -> None:
    """Raise if a run that resumes from `resume` would remove another's checkpoints, or a model that is not ours."""
    if folder.is_file():
        raise InputError(f"{folder} is a file. {_ELSEWHERE}")
    if resume is True or (resume and Path(resume).resolve().parent == folder.resolve()):
        return
    if last_whole_checkpoint(folder):
        raise InputError(
            f"{folder} holds checkpoints of an earlier run, which this one would remove. Continue it with "
            f"resume_from_checkpoint=True (--resume-from-checkpoint true), or choose another output_dir (--output-dir)."
        )
    weights = [path for path in folder.glob("*model*") if is_weights_file(path.name)]
    if weights and not (folder / SETTINGS_FILE).is_file():
        raise InputError(f"{folder} holds {weights[0].name} of a model that this run would replace. {_ELSEWHERE}")


def disk_needed(model: ProcessRewardModel, args: PRMTrainingArguments, updates: int) -> tuple[int, int]:
    """The bytes of one checkpoint, and the most that the output folder holds during the run."""
    trained = trained_parameters(model)
    half = bool(args.deepspeed_plugin) and args.mixed_precision != "no"
    saved = trained * (2 if half else 4) + (0 if isinstance(model.backbone, PeftModel) else frozen_bytes(model))
    checkpoint = saved if args.save_only_model else saved + trained * optimizer_bytes(args)
    if args.deepspeed_plugin and not args.save_only_model:
        checkpoint += saved + 4 * trained
    elif Sharding.of(args).whole_state_dict and not args.save_only_model:
        checkpoint += saved
    every = args.save_steps if args.save_steps >= 1 else math.ceil(args.save_steps * updates)
    saves = {"no": 0, "epoch": math.ceil(args.num_train_epochs)}.get(
        args.save_strategy, math.ceil(updates / max(every, 1))
    )
    limit = max(args.save_total_limit, 2 * args.load_best_model_at_end) if args.save_total_limit else saves
    # A checkpoint is written before the oldest goes, and a push stages a copy of the model.
    at_the_end = min(saves, limit) * checkpoint + saved * (1 + args.push_to_hub)
    return checkpoint, max(min(saves, limit + 1) * checkpoint, at_the_end)


def disk_available(folder: Path) -> int:
    """The free bytes, and those of the folder's checkpoints, which later ones replace."""
    existing = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
    files = (path for path in folder.glob("checkpoint-*/**/*") if path.is_file())
    return shutil.disk_usage(existing).free + sum(path.stat().st_size for path in files)


def check_disk(model: ProcessRewardModel, args: PRMTrainingArguments, updates: int) -> None:
    """Raise now, and not hours into the run, if its checkpoints and its model will not fit."""
    (checkpoint, needed), available = disk_needed(model, args, updates), disk_available(Path(args.output_dir))
    if needed > available:
        raise InputError(
            f"This run needs {format_size(needed)} in {args.output_dir}, where {format_size(available)} are free. A "
            f"checkpoint takes {format_size(checkpoint)}: keep fewer with save_total_limit (--save-total-limit) "
            "or none with save_strategy (--save-strategy no), or choose another output_dir (--output-dir)."
        )
