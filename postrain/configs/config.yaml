# The defaults are in postrain/config.py, and docs/configuration.md describes every key.
defaults:
  - schema
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

# postrain makes its own folders, once it knows that the config is good.
hydra:
  run:
    dir: .
  sweep:
    dir: ${postrain.expanduser:${run.dir}}
    subdir: .
  output_subdir: null
