# @package _global_
# The quickstart's model learns from a teacher alone. First: make quickstart ARGS=run.dir=runs/teacher
defaults:
  - quickstart
  - _self_

run:
  name: distill
rollout: # no sample is compared with its group, so more prompts are worth more than more samples of each
  prompts_per_step: 16
  group_size: 2
reward:
  fn: null
teacher:
  adapter: runs/teacher
optim:
  schedule: {decay: linear} # the gradient is noisy, so the last steps should be small
