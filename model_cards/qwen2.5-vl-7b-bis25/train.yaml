# Not run by us. The optimizer, schedule and 512 rollouts per update are the trainer's defaults.
backbone: Qwen/Qwen2.5-VL-7B-Instruct
dataset: OpenGVLab/VisualPRM400K-v1.1-Raw
revision: 650e4b2f2af9754643f91f3eb44e56c373127c80
fraction: 0.25
output_dir: qwen2.5-vl-7b-bis25
processor_kwargs:
  min_pixels: 784
  max_pixels: 200704
fsdp: true
