# @package _global_
# GLM-5.2 on one node of 8 H200s. The layout is that of the B200s, with a smaller KV cache.
defaults:
  - glm_nvfp4
  - _self_

run:
  name: glm_nvfp4_h200
memory:
  gpu: H200
