# Not run by us. The paper trains no adapter, so the rank and the learning rate are common values, not tuned ones.
backbone: Qwen/Qwen2.5-VL-7B-Instruct
dataset: OpenGVLab/VisualPRM400K-v1.1-Raw
revision: 650e4b2f2af9754643f91f3eb44e56c373127c80
fraction: 0.10
output_dir: qwen2.5-vl-7b-lora
processor_kwargs:
  min_pixels: 784
  max_pixels: 200704
lora_rank: 16
learning_rate: 1e-4
rollouts_per_update: 128
