# @package _global_
# Granite learns to report its tool's result as the number alone. Run it from the repository's root.
defaults:
  - quickstart
  - _self_

run:
  name: tools
  steps: 6
rollout:
  prompts_per_step: 3
  max_prompt_tokens: 288
  max_tokens: 80
  kv_cache_gb: 0.3
trainer:
  micro_batch_tokens: 800
  skip_zero_advantage: true
data:
  train: reasoning_gym:products
  generator: {min_terms: 2, max_terms: 2, min_digits: 3, max_digits: 3}
  system_prompt: >-
    When a tool is required to answer the user's query, respond with <|tool_call|> followed by a JSON list of tools
    used. After the tool's reply, give only the number.
env:
  tools: [examples/multiply.py:multiply]
  max_turns: 2
eval:
  every: 0
  size: 32
