# @package _global_
# GLM-5.3 on one node of 8 B200s. It has GLM-5.2's sizes, and FP8 in its dense layers.
defaults:
  - glm_nvfp4
  - _self_

run:
  name: glm_5_3_nvfp4
model:
  path: nvidia/GLM-5.3-NVFP4
