# Stands in for Hydra's own settings, which nothing here reads and which are slow to load.
# Their groups are listed so that the `defaults` of a Hydra application may still override them.
defaults:
  - output: null
  - launcher: null
  - sweeper: null
  - help: null
  - hydra_help: null
  - hydra_logging: null
  - job_logging: null
  - callbacks: null
  - env: null
