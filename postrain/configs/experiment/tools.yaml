# @package _global_
# Granite learns to answer products with a native tool call. Run it from the repository's root.
defaults:
  - quickstart
  - _self_

run:
  name: tools
  steps: 8
rollout:
  prompts_per_step: 3
  max_prompt_tokens: 288
  max_tokens: 56
  kv_cache_gb: 0.3
trainer:
  micro_batch_tokens: 800
  skip_zero_advantage: true
data:
  train: reasoning_gym:products
  generator: {min_terms: 2, max_terms: 2, min_digits: 3, max_digits: 3}
  system_prompt: >-
    Always call the tool first, as in <|tool_call|>[{"name": "multiply", "arguments": {"a": 2, "b": 3}}].
    Then reply with the number only.
env:
  tools: [examples/multiply.py:multiply]
  max_turns: 2
eval:
  every: 0
  size: 32
