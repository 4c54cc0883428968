# @package _global_
# The task of the experiment `tools`, played and rewarded by an agent. Run it from the repository's root.
defaults:
  - tools
  - _self_

run:
  name: agent
env:
  tools: null
  agent: examples/agent.py:agent
reward:
  fn: null
