"""`ProcessRewardModel`: a backbone, a prompt format and a head, and the engine that runs them."""

from hf_bis.errors import require_extra

require_extra("train")
