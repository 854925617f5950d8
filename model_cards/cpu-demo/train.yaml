# The training that `hf-bis demo --output demo-output` does, on the subset that it writes.
backbone: HuggingFaceTB/SmolVLM-256M-Instruct
dataset: demo-output/subset.parquet
output_dir: demo-output/model-from-recipe
processor_kwargs:
  do_image_splitting: false
  size: {longest_edge: 256}
  max_image_size: {longest_edge: 256}
  image_seq_len: 16
learning_rate: 1e-4
rollouts_per_update: 16
seed: 0
