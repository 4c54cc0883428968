# @package _global_
# GLM-5.2 on two nodes of 8 B200s: one trains and the other samples, which rollout.max_staleness lets them do at once.
defaults:
  - glm_nvfp4
  - _self_

run:
  name: glm_nvfp4_2node
cluster:
  address: auto
  colocate: false
