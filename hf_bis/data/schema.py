"""The rollout row."""

import pyarrow as pa

from hf_bis.images.columns import IMAGE

SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("source", pa.string()),
        ("question", pa.string()),
        ("images", pa.list_(IMAGE)),
        ("steps", pa.list_(pa.string())),
        ("mc_scores", pa.list_(pa.float64())),
        ("mc_samples", pa.list_(pa.int32())),
        ("answer", pa.string()),
    ]
)
BIS_COLUMNS = ("bis", "bis_p_pos", "bis_mixture", "bis_reliability")
