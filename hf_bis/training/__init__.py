"""Training arguments, batching and `PRMTrainer`."""

from hf_bis.errors import require_extra

require_extra("train")
