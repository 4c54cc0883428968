# @package _global_
# Qwen3-30B-A3B on one H100, which both engines share. The task and the learning settings are GLM-5.2's.
defaults:
  - glm_nvfp4
  - _self_

run:
  name: qwen3_30b_nvfp4
model:
  path: nvidia/Qwen3-30B-A3B-NVFP4
lora:
  targets: [attention, experts]
trainer:
  workers: 1
  tp: 1
  ep: 1
  micro_batch_tokens: 8192
  share_prompts: false # they are short beside the completions, and Transformer Engine can then do the attention
rollout:
  tp: 1
  expert_parallel: false
  prompts_per_step: 16
  max_prompt_tokens: 1024
  max_tokens: 4096
  batch_tokens: 8192
eval:
  size: 128
memory:
  gpu: H100
