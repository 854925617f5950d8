"""The prompt encoder, the shared-prefix forward pass and `ProcessRewardModel`."""

from hf_bis.errors import require_train_extra

require_train_extra()
