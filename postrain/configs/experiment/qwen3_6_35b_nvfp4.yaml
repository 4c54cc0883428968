# @package _global_
# Qwen3.6-35B-A3B on one H100, which both engines share. It is trained as a text model.
defaults:
  - qwen3_30b_nvfp4
  - _self_

run:
  name: qwen3_6_35b_nvfp4
model:
  path: nvidia/Qwen3.6-35B-A3B-NVFP4
lora:
  targets: [attention, experts, shared_experts]
