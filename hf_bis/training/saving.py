"""The part of `PRMTrainer` that saves, restores and pushes a reward model."""

import re
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from peft import PeftModel
from safetensors.torch import save
from transformers import Trainer

from hf_bis.io.atomic import write_bytes, write_json, write_text
from hf_bis.io.repo import Repo
from hf_bis.modeling.checkpoints import HEAD_FILE, load_head_weights, save_checkpoint
from hf_bis.modeling.model import ProcessRewardModel
from hf_bis.modeling.publishing import check_adapter_base, model_card, push_model_folder
from hf_bis.modeling.settings import SETTINGS_FILE
from hf_bis.training.output_folder import FolderLock
from hf_bis.training.resuming import check_restored


class SavingTrainer(Trainer):
    """A `Trainer` whose checkpoints `from_pretrained` opens.

    `_save` and `_issue_warnings_after_load` are private to `Trainer`, which has no public hook that gets the gathered
    weights or the result of restoring them. A test fails if either name goes away.
    """

    reward_model: ProcessRewardModel
    output_lock: FolderLock
    # For `_save`, which `Trainer` may call in one process alone.
    _for_resuming: bool
    _head_weights: dict[str, Any]

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if _internal_call:
            self._save_for_resuming(Path(output_dir or self.args.output_dir))
            return
        with self.output_lock.held():
            self._export(output_dir)
        self.reward_model.weights_saved(output_dir or self.args.output_dir)
        if self.args.push_to_hub:
            self.push_to_hub()

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """Write the card that a push would make into the output folder."""
        if self.is_world_process_zero():
            path = Path(self.args.output_dir, "README.md")
            name = re.sub(r"[^\w./-]", "-", self.args.hub_model_id or path.parent.resolve().name)
            card, settings = path.read_text("utf-8-sig") if path.is_file() else "", asdict(self.reward_model.settings)
            write_text(path, model_card(card, name, settings, adapter=isinstance(self.model, PeftModel)))

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Check that the push at the end can work. The repo is created only then."""
        repo = self._repo(None, token, private, None)
        if isinstance(self.model, PeftModel):
            check_adapter_base(self.model.active_peft_config.base_model_name_or_path, repo)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        *,
        repo_id: str | None = None,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        base_model: str | None = None,
    ) -> CommitInfo | None:
        """Upload the model and its card to `repo_id`, `hub_model_id`, or a repo named as the output folder.

        A new repo is private. Checkpoints, logs and the pickled arguments are not uploaded.
        """
        repo = self._repo(repo_id, token, private, revision)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=self.args.output_dir) as folder:
            self._export(folder)
            if not self.is_world_process_zero():
                return None
            return push_model_folder(Path(folder), repo, commit_message=commit_message, base_model=base_model)

    def restore_head(self, checkpoint: str | None) -> None:
        """`Trainer` restores an adapter, and with it nothing else that trains."""
        if checkpoint and self.reward_model.head.own_parameters():
            self.accelerator.wait_for_everyone()
            self.reward_model.head.load_own_weights(load_head_weights(checkpoint, {}))

    def _save_for_resuming(self, folder: Path) -> None:
        if self.args.should_save:
            # An old state file would make a checkpoint that is being overwritten pass for whole.
            (folder / "trainer_state.json").unlink(missing_ok=True)
        self._for_resuming, self._head_weights = True, self.reward_model.head.own_weights()
        super().save_model(str(folder), _internal_call=True)
        if self.is_fsdp_enabled and self.args.should_save:
            # Beside FSDP's shards, `Trainer` saves nothing.
            if self._head_weights:
                write_bytes(folder / HEAD_FILE, save(self._head_weights))
            write_json(folder / SETTINGS_FILE, self.reward_model.settings)

    def _export(self, output_dir: str | None) -> None:
        self._for_resuming, self._head_weights = False, self.reward_model.head.own_weights()
        if self.is_fsdp_enabled:
            # With a sharded state dict, `Trainer` would save nothing.
            self._save(output_dir, self.accelerator.get_state_dict(self.model))
        else:
            super().save_model(output_dir, _internal_call=True)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if self.args.should_save:
            model, folder = self.reward_model, Path(output_dir or self.args.output_dir)
            parts = (model.backbone, model.processor, model.settings, self._head_weights)
            save_checkpoint(folder, *parts, state_dict=state_dict, for_resuming=self._for_resuming)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        check_restored(self.model, load_result)

    def _repo(self, repo_id: str | None, token: str | None, private: bool | None, revision: str | None) -> Repo:
        args = self.args
        return Repo(
            repo_id or args.hub_model_id or Path(args.output_dir).resolve().name,
            "model",
            private=args.hub_private_repo if private is None else private,
            token=token or args.hub_token,
            revision=revision or args.hub_revision,
        )
