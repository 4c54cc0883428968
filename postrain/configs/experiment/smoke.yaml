# @package _global_
# A tiny random model with GLM-5.2's structure learns to write digits. Nothing is downloaded.
run:
  name: smoke
  steps: 6
model:
  path: tiny-glm
  dtype: float32
lora:
  rank: 8
  alpha: 16
  targets: [attention, experts, shared_experts]
rollout:
  prompts_per_step: 4
  group_size: 8
  max_prompt_tokens: 32
  max_tokens: 8
trainer:
  micro_batch_tokens: 320
data:
  train: reasoning_gym:basic_arithmetic
  generator: {min_terms: 2, max_terms: 2, min_digits: 2, max_digits: 2, allow_parentheses: false}
reward:
  fn: digit_share
eval:
  every: 6
  size: 16
  temperature: 1.0
optim:
  lr: 1.0e-2
cluster:
  device: cpu # the GPU's kernels take neither float32 nor this model's sizes
