# @package _global_
# The quickstart's model on a harder task, for sweeps. First: python examples/second_largest.py runs/second_largest_data
defaults:
  - quickstart
  - _self_

run:
  name: second_largest
  steps: 24
lora:
  targets: [attention] # with the experts too, four prompts a step are too few: it collapses unregularized
rollout:
  max_prompt_tokens: 64
  max_tokens: 3
trainer:
  micro_batch_tokens: 384
  skip_zero_advantage: true
data:
  train: runs/second_largest_data/train.jsonl
  eval: runs/second_largest_data/eval.jsonl
  system_prompt: Reply with one digit.
optim:
  lr: 5.0e-5
eval:
  every: 12
  size: 96
checkpoint:
  every: 2
