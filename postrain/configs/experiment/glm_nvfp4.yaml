# @package _global_
# GLM-5.2 on one node of 8 B200s, which both engines share, with one copy of the packed experts.
run:
  name: glm_nvfp4
  steps: 500
model:
  path: nvidia/GLM-5.2-NVFP4
lora:
  rank: 16
  alpha: 32
  targets: [attention, experts, shared_experts]
  expert_layout: shared_outer
trainer:
  workers: 8
  tp: 8
  ep: 8
  micro_batch_tokens: 16384
  recompute: true
rollout:
  # tp is 1 and dp is 8. If you set rollout.tp, dp is 1 unless you set that too.
  tp: ${postrain.preset:1}
  dp: ${postrain.with_preset:tp,8,1}
  preset_dp: ${postrain.with_preset:tp,8,null} # where the plan does not fit with dp=8, the run tries tp=8
  expert_parallel: true
  prompts_per_step: 32
  group_size: 8
  max_prompt_tokens: 2048
  max_tokens: 8192
  batch_tokens: ${postrain.max:${postrain.with_preset:tp,1024,8192},${rollout.max_sequences}} # on each DP rank
data:
  train: trl-lib/DeepMath-103K
  eval: ${data.train}
  system_prompt: Solve the problem, and put the final answer in \boxed{}.
reward:
  fn: math
  answer_column: solution
eval:
  every: 20
  size: 256
  temperature: 1.0
optim:
  lr: 1.0e-5
algo:
  clip_low: 0.2
  clip_high: 0.28
  routing_replay: true
  importance: {mode: truncate}
checkpoint:
  every: 5
cluster:
  device: cuda
memory:
  gpu: B200
