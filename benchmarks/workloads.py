"""The speed workloads: the same env, networks, batches and updates for Fulmen and for its peers."""

from typing import Any, NamedTuple


class Settings(NamedTuple):
    """An algorithm's settings, as Fulmen's overrides and as a peer's class name and arguments."""

    overrides: str
    algorithm: str
    peer_arguments: dict[str, Any]
    warmup_steps: int = 0

    def add_settings(self, overrides: str, algorithm: str = "", **peer_arguments: Any) -> "Settings":
        return Settings(
            f"{self.overrides} {overrides}",
            algorithm or self.algorithm,
            self.peer_arguments | peer_arguments,
            self.warmup_steps,
        )

    def set_hidden_sizes(self, *sizes: int) -> "Settings":
        return self.add_settings(
            f"model.hidden_sizes=[{','.join(map(str, sizes))}]", policy_kwargs={"net_arch": list(sizes)}
        )

    def add_lstm(self, size: int) -> "Settings":
        overrides = f"model.memory=lstm model.memory_size={size} model.hidden_sizes=[{size}]"
        return self.add_settings(
            overrides, "RecurrentPPO", policy_kwargs={"lstm_hidden_size": size, "net_arch": [size]}
        )


class Workload(NamedTuple):
    env: str
    num_envs: int
    settings: Settings
    steps: int = 10**7
    peer_steps: int = 10**7
    """Fewer than Fulmen's, since only the steady rate counts."""
    peers: tuple[str, ...] = ("sb3",)
    megaflop: float = 0
    """Per env step, in the matrix products and convolutions that the algorithm requires."""
    seconds: float = 3600

    @property
    def command(self) -> str:
        budget = f"total_steps={self.steps} stop.minutes={self.seconds / 60}"
        return f"env={self.env} env.num_envs={self.num_envs} {budget} {self.settings.overrides}"


def make_ppo_settings(rollout_length: int, batch_size: int = 256, epochs: int = 4) -> Settings:
    overrides = f"algo=ppo buffer.rollout_length={rollout_length} algo.batch_size={batch_size} algo.epochs={epochs}"
    return Settings(overrides, "PPO", {"n_steps": rollout_length, "batch_size": batch_size, "n_epochs": epochs})


def make_replay_settings(
    algo: str, batch_size: int, train_interval: int, num_envs: int = 1, update_count: int = 1, capacity: int = 100_000
) -> Settings:
    """`update_count` updates follow every `train_interval` vector steps."""
    overrides = f"algo={algo} algo.batch_size={batch_size} algo.train_every_steps={train_interval * num_envs}"
    overrides += f" algo.updates_per_train={update_count} algo.warmup_steps=500 buffer.capacity={capacity}"
    peer_arguments = {
        "batch_size": batch_size,
        "train_freq": train_interval,
        "gradient_steps": update_count,
        "buffer_size": capacity,
    }
    settings = Settings(overrides, algo.upper(), peer_arguments | {"learning_starts": 500}, warmup_steps=500)
    if algo == "dqn":  # the peers have no double Q-learning
        return settings.add_settings("algo.double=false algo.exploration_fraction=1e-5", exploration_fraction=1e-5)
    return settings


A2C = Settings("algo=a2c", "A2C", {})
_ALL_PEERS = ("sb3", "sbx")

WORKLOADS = {
    "ppo_cartpole": Workload("CartPole-v1", 8, make_ppo_settings(128), 400_000, 50_000, _ALL_PEERS, 0.23),
    "ppo_cheetah": Workload("HalfCheetah-v5", 1, make_ppo_settings(2048, 64, 10), 60_000, 8_192, _ALL_PEERS, 0.63),
    "a2c_cartpole": Workload("CartPole-v1", 8, A2C, 300_000, 40_000, megaflop=0.07),
    "ppo_lstm": Workload("CartPole-v1", 8, make_ppo_settings(32, 128).add_lstm(64), 160_000, 7_680, megaflop=1.1),
    "dqn_cartpole": Workload(
        "CartPole-v1", 1, make_replay_settings("dqn", 64, 4).set_hidden_sizes(64, 64), 80_000, 10_000, _ALL_PEERS, 0.57
    ),
    "sac_pendulum": Workload(
        "Pendulum-v1", 1, make_replay_settings("sac", 256, 1).set_hidden_sizes(256, 256), 2_500, 1_200, _ALL_PEERS, 537
    ),
    "td3_pendulum": Workload(
        "Pendulum-v1", 1, make_replay_settings("td3", 256, 1).set_hidden_sizes(256, 256), 3_500, 1_600, _ALL_PEERS, 385
    ),
    "ppo_pong": Workload(
        "ALE/Pong-v5", 8, make_ppo_settings(128).add_settings("compile=true"), 6_144, 3_072, megaflop=217
    ),
    "dqn_pong": Workload(
        "ALE/Pong-v5", 1, make_replay_settings("dqn", 32, 4).add_settings("compile=true"), 2_500, 1_300, megaflop=564
    ),
}


def _make_gpu_workload(workload: Workload, log_every_steps: int) -> Workload:
    """Limit `workload` by time instead of steps, since its rate on a GPU differs tenfold between execution modes."""
    settings = workload.settings.add_settings(
        f"trainer.accelerator=gpu log_every_steps={log_every_steps}", device="cuda"
    )
    return workload._replace(settings=settings, steps=10**7, peer_steps=10**7, seconds=8)


_GPU_LOG_INTERVALS = {"sac_pendulum": 50, "ppo_pong": 1024, "dqn_pong": 100, "ppo_cartpole": 4096}
GPU_WORKLOADS = {
    f"{name}_gpu": _make_gpu_workload(WORKLOADS[name], steps) for name, steps in _GPU_LOG_INTERVALS.items()
}
