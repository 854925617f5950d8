# Not run by us. The optimizer, schedule and 512 rollouts per update are the trainer's defaults.
backbone: OpenGVLab/InternVL2_5-8B
dataset: OpenGVLab/VisualPRM400K-v1.1-Raw
revision: 650e4b2f2af9754643f91f3eb44e56c373127c80
fraction: 0.10
output_dir: internvl2.5-8b-bis10
processor_kwargs:
  max_patches: 6
fsdp: true
