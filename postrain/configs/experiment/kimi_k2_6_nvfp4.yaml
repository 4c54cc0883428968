# @package _global_
# Kimi K2.6 on 6 B200s, which both engines share. It is trained as a text model, with GLM-5.2's task and settings.
defaults:
  - glm_nvfp4
  - _self_

run:
  name: kimi_k2_6_nvfp4
model:
  path: nvidia/Kimi-K2.6-NVFP4
trainer:
  workers: 6
  tp: 2
  ep: 6
  micro_batch_tokens: 10240
  share_prompts: false # few completions fit beside one, and Transformer Engine can then do the attention
rollout:
  # tp is 1 and dp is 6. If you set rollout.tp, dp is 1 unless you set that too.
  dp: ${postrain.with_preset:tp,6,1}
  preset_dp: null # 6 does not divide the heads, so there is no tensor-parallel layout to fall back to
