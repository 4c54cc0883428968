# The resolved config of a postrain run.
run:
  name: smoke
  dir: runs/format_1
  steps: 2
  seed: 0
  rehearsal: false
model:
  path: tiny-glm
  dtype: float32
  quantize: false
  layers: null
lora:
  rank: 1
  alpha: 2.0
  targets:
  - o_proj
  - experts
  expert_layout: per_expert
  init_from: null
  refuse_unserved: true
trainer:
  workers: 2
  ep: 2
  tp: 1
  pp: 1
  micro_batch_tokens: 320
  recompute: false
  logit_chunk_tokens: 256
  fused_kernels: true
  share_prompts: true
  skip_zero_advantage: true
rollout:
  workers: 1
  tp: 1
  expert_parallel: false
  prompts_per_step: 2
  group_size: 8
  max_prompt_tokens: 32
  max_tokens: 8
  temperature: 1.0
  top_p: 1.0
  max_sequences: 256
  batch_tokens: 2048
  kv_cache_gb: null
  max_staleness: 0
data:
  train: tests/format_1/prompts.jsonl
  weights: null
  eval: null
  prompt_column: null
  template_args: {}
  subset: null
  train_split: train
  eval_split: test
  system_prompt: null
  chat: false
  too_long: drop
  generator:
    min_terms: 2
    max_terms: 2
    min_digits: 2
    max_digits: 2
    allow_parentheses: false
  generator_size: 10000
reward:
  fn: digit_share
  weights: null
  answer_column: null
  pattern: null
  workers: 4
  timeout_s: 60.0
  max_failures: 0.1
env:
  cls: null
  max_turns: 8
  timeout_s: 60.0
eval:
  every: 6
  size: 0
  temperature: 1.0
optim:
  lr: 0.01
  schedule:
    warmup: 0
    decay: none
    end: null
    floor: 0.0
  betas:
  - 0.9
  - 0.98
  eps: 1.0e-08
  weight_decay: 0.0
  weight_decay_schedule:
    warmup: 0
    decay: none
    end: null
    floor: 0.0
  max_grad_norm: 1.0
algo:
  loss: grpo
  ratio: null
  surrogate: null
  clip_low: null
  clip_high: null
  normalize: null
  scale_advantages: null
  resample: null
  overlong_tokens: null
  overlong_penalty: 1.0
  minibatches: 1
  epochs: 1
  kl:
    coef: 0.0
    schedule:
      warmup: 0
      decay: none
      end: null
      floor: 0.0
    estimator: k3
    place: loss
  entropy:
    coef: 0.0
    schedule:
      warmup: 0
      decay: none
      end: null
      floor: 0.0
  importance:
    mode: auto
    level: token
    low: 0.0
    high: 2.0
  routing_replay: false
guard:
  action: warn
  window: 3
  tries: 3
wandb:
  project: null
  entity: null
checkpoint:
  every: 10
  keep: 3
cluster:
  address: null
  device: cpu
  colocate: true
  offload: false
  sync: auto
  wait_s: 300.0
  timeout_s: 7200.0
  silence_s: 120.0
  restarts: 3
memory:
  gpu: null
  gpus_per_node: 8
  host_gb: null
  try_anyway: false
checks:
  serving: true
  longest_step: true
  audit: true
  weights: true
