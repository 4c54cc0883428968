# @package _global_
# GLM-5.2 on two nodes of 8 H100s. Both engines spread the experts over all 16, and share one copy of them.
defaults:
  - glm_nvfp4
  - _self_

run:
  name: glm_nvfp4_h100
trainer:
  workers: 16
  ep: 16
rollout:
  tp: 4
  dp: 4
  batch_tokens: 2048
cluster:
  address: auto
memory:
  gpu: H100
