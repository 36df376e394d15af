"""The help screens."""

from fulmen.config.groups import list_options


def _format_choices() -> str:
    groups = ("algo", "buffer", "collector", "trainer", "logger")
    lines = [f"  {group:<10} {' '.join(list_options(group))}" for group in groups]
    return "\n".join([*lines, "  env        any Gymnasium id, or module:Id-v0 for your own"])


def format_main_help() -> str:
    return f"""\
  fulmen train [KEY=VALUE ...]        train an agent, or sweep with -m
  fulmen eval RUN_DIR [--video FILE]  evaluate a run's policy, or record a video
  fulmen report DIR...                compare runs: a page, figures and tables
  fulmen export RUN_DIR --out FILE    write the policy as ONNX

Choices for train:
{_format_choices()}

Examples:
  fulmen train algo=sac env=Pendulum-v1 run_dir=runs/sac
  fulmen eval runs/sac --episodes 100 --video pendulum.gif
  fulmen train -m algo=ppo,a2c seed=1,2,3 run_dir=runs/sweep
  fulmen report runs/sweep

`fulmen COMMAND --help` lists its options. `--version` prints the version."""


def format_train_help() -> str:
    return f"""\
usage: python train.py [-m] [KEY=VALUE ...]      (or: fulmen train ...)

{_format_choices()}

Common keys: seed total_steps run_dir algo.lr env.num_envs env.kwargs.NAME
  model.hidden_sizes model.memory trainer.devices compile preset=none

Examples:
  python train.py                                    PPO on CartPole-v1
  python train.py algo=ppo buffer=gae trainer.devices=2
  python train.py algo=dqn buffer=prioritized env=ALE/Pong-v5
  python train.py -m algo=ppo,a2c seed=1,2,3         a sweep
  python train.py resume=RUN_DIR [total_steps=2e6]   resume a run

--cfg job prints every key and its value. --config-dir DIR adds your own files."""
