# @package _global_
# Granite learns to hand products that it cannot work out to a calculator. Run it from the repository's root.
defaults:
  - quickstart
  - _self_

run:
  name: calculator
  steps: 6
rollout:
  max_tokens: 44
  prompts_per_step: 3
data:
  train: reasoning_gym:products
  generator: {min_terms: 2, max_terms: 2, min_digits: 3, max_digits: 3}
  system_prompt: null
env:
  cls: examples/calculator.py:Calculator
  max_turns: 2
eval:
  every: 0
  size: 32
