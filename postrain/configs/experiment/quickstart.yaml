# @package _global_
# A real pretrained MoE, quantized to NVFP4 on first use, learns to answer sums with the number alone.
run:
  name: quickstart
  steps: 12
model:
  path: ibm-granite/granite-3.1-1b-a400m-instruct
  quantize: true
lora:
  rank: 8
  alpha: 16
  targets: [attention, experts]
rollout:
  prompts_per_step: 4
  group_size: 8
  max_prompt_tokens: 128
  max_tokens: 16
  kv_cache_gb: 0.1
trainer:
  micro_batch_tokens: 256
  logit_chunk_tokens: 64
  skip_zero_advantage: false # so that the mismatch is measured on every token
data:
  train: reasoning_gym:chain_sum
  generator: {min_terms: 2, max_terms: 2, min_digits: 2, max_digits: 2}
  system_prompt: Reply with the answer only.
reward:
  fn: exact_match
optim:
  lr: 1.0e-4
algo:
  routing_replay: true
eval:
  every: 6
