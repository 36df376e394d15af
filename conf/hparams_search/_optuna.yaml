# @package _global_
# Settings common to all searches. They maximise the final evaluation return.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  callbacks:
    best_command:
      _target_: fulmen.cli.sweeps.BestCommand
  sweeper:
    direction: maximize
    n_trials: 30
    n_jobs: 1
    max_failure_rate: 1.0 # a trial that diverges does not end the search
    sampler:
      seed: 0
