"""Settings for finding slow corner cases. They run eagerly, which is Fulmen's worst case."""

from workloads import A2C, Settings, Workload, make_ppo_settings, make_replay_settings


def _make_case(env: str, num_envs: int, settings: Settings, has_peer: bool = True, seconds: float = 2.5) -> Workload:
    eager_settings = settings.add_settings("compile=false log_every_steps=128")
    return Workload(env, num_envs, eager_settings, peers=("sb3",) if has_peer else (), seconds=seconds)


def _make_off_policy_case(algo: str, num_envs: int, width: int, capacity: int) -> Workload:
    env, batch_size, train_interval = ("Acrobot-v1", 64, 4) if algo == "dqn" else ("MountainCarContinuous-v0", 256, 1)
    if num_envs == 1:
        settings = make_replay_settings(algo, batch_size, train_interval, capacity=capacity)
    else:
        settings = make_replay_settings(algo, batch_size, 1, num_envs, update_count=4, capacity=capacity)
    return _make_case(env, num_envs, settings.set_hidden_sizes(width, width), seconds=8 if width > 64 else 2.5)


def _make_case_without_peer(overrides: str, seconds: float = 2.5) -> Workload:
    return _make_case("Acrobot-v1", 16, Settings(overrides, "", {}, 1000), has_peer=False, seconds=seconds)


_PPO, _DQN = make_ppo_settings(128), make_replay_settings("dqn", 64, 4).set_hidden_sizes(64, 64)
_SIZES = ((1, 64, 10**4), (16, 512, 10**6), (256, 64, 10**6))

CORNERS = {
    **{
        f"ppo, {num_envs} envs, width {width}": _make_case(
            "Acrobot-v1", num_envs, make_ppo_settings(2048 // num_envs).set_hidden_sizes(width, width)
        )
        for num_envs in (1, 16, 256)
        for width in (64, 512)
    },
    **{
        f"a2c, {num_envs} envs, width {width}": _make_case("Acrobot-v1", num_envs, A2C.set_hidden_sizes(width, width))
        for num_envs, width, _ in _SIZES
    },
    **{
        f"{algo}, {num_envs} envs, width {width}, {capacity:,} rows": _make_off_policy_case(
            algo, num_envs, width, capacity
        )
        for algo in ("dqn", "sac", "td3")
        for num_envs, width, capacity in _SIZES
    },
    "ppo, lstm, 1 env": _make_case("Acrobot-v1", 1, make_ppo_settings(512).add_lstm(64)),
    "ppo, lstm, 256 envs": _make_case("Acrobot-v1", 256, make_ppo_settings(8).add_lstm(64), seconds=4),
    "ppo, lstm, width 512": _make_case("Acrobot-v1", 16, make_ppo_settings(32).add_lstm(512), seconds=5),
    "ppo, Discrete observations": _make_case("FrozenLake-v1", 16, _PPO),
    "ppo, masks": _make_case("Taxi-v4", 16, _PPO.add_settings("", "MaskablePPO")),
    "ppo, Dict and MultiDiscrete": _make_case("synthetic_envs:DictSpaces-v0", 16, _PPO),
    "ppo, MultiBinary": _make_case("synthetic_envs:BinarySpaces-v0", 16, _PPO),
    "ppo, colour images": _make_case("synthetic_envs:ColorImages-v0", 16, make_ppo_settings(32), seconds=4),
    "dqn, colour images": _make_case(
        "synthetic_envs:ColorImages-v0", 1, make_replay_settings("dqn", 32, 4, capacity=10**4), seconds=4
    ),
    "ppo, async envs": _make_case("Acrobot-v1", 16, _PPO.add_settings("env.vectorization=async", subprocesses=True)),
    "ppo, evaluation": _make_case(
        "Acrobot-v1", 16, _PPO.add_settings("eval.episodes=10 eval.every_steps=4096", evaluate=4096)
    ),
    "dqn, checkpoints": _make_case("Acrobot-v1", 1, _DQN.add_settings("checkpoint.every_steps=512", save=512)),
    "ppo, TensorBoard": _make_case("Acrobot-v1", 16, _PPO.add_settings("logger=tensorboard", tensorboard_log=True)),
    "ppo, W&B offline": _make_case_without_peer(f"{_PPO.overrides} logger=wandb"),
    "ppo, returns": _make_case_without_peer(f"{_PPO.overrides} buffer=returns"),
    "ppo, gru": _make_case_without_peer(f"{_PPO.overrides} model.memory=gru"),
    "ppo, two ranks": _make_case_without_peer(f"{_PPO.overrides} trainer.devices=2"),
    "dqn, prioritized": _make_case_without_peer("algo=dqn buffer=prioritized"),
    "rainbow": _make_case_without_peer("algo=rainbow"),
    "r2d2": _make_case_without_peer("algo=r2d2"),
    "apex, on Ray": _make_case_without_peer("algo=apex collector.actors=2", seconds=10),
    "impala, on Ray": _make_case_without_peer("algo=impala collector.actors=2", seconds=10),
}
