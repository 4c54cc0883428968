# @package _global_
# The quickstart's model works through word problems, with answers of real lengths. The speed benchmarks use it.
run:
  name: word_problems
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
  max_prompt_tokens: 160
  max_tokens: 256
  kv_cache_gb: 0.45 # a group's samples share the prompt's part
trainer:
  micro_batch_tokens: 1024
  logit_chunk_tokens: 128
  skip_zero_advantage: false # as in TRL, which computes every sample
data:
  train: reasoning_gym:gsm_symbolic
  system_prompt: Work through the problem, and end with the answer.
reward:
  fn: math
optim:
  lr: 2.0e-5
algo:
  routing_replay: true
eval:
  every: 6
