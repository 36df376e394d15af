# The files here choose classes. Each default is written once, in its class's constructor:
# `python train.py --cfg job` prints them all.
defaults:
  - open_sections
  - _self_
  - buffer: gae
  - collector: local
  - env: null
  - trainer: auto
  - logger: none
  - algo: ppo # after these, so that an algorithm can select its own buffer and collector
  - hparams_search: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  searchpath: [gymnasium://] # makes every Gymnasium id an option of `env`
  callbacks:
    sweep_controller:
      _target_: fulmen.cli.sweeps.SweepController
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S}_sweep_${now:%f}
