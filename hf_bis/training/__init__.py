"""Training arguments, batching and `PRMTrainer`."""

from hf_bis.errors import require_train_extra

require_train_extra()
