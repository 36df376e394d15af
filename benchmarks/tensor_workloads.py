"""The PPO workloads on tensor envs: the same env, networks, batches and updates for Fulmen and for a peer."""

from typing import Literal, NamedTuple

MINIBATCH_COUNT = 4
CLIP_RANGE = 0.2
"""Both peers clip the probability ratio and the value at the same distance."""
ENTROPY_COEF = 0.01


class TensorWorkload(NamedTuple):
    peer: Literal["rejax", "rsl_rl"]
    env: str
    num_envs: int
    rollout_length: int
    epochs: int
    hidden_sizes: tuple[int, ...]
    activation: str
    rollout_count: int
    """Fulmen's run is long enough for `compile=auto` to compile all of it. A peer's run is limited by time."""
    overrides: str = ""

    @property
    def rollout_size(self) -> int:
        return self.num_envs * self.rollout_length

    @property
    def command(self) -> str:
        return (
            f"algo=ppo env={self.env} env.num_envs={self.num_envs} buffer.rollout_length={self.rollout_length} "
            f"total_steps={self.rollout_count * self.rollout_size} algo.epochs={self.epochs} "
            f"algo.batch_size={self.rollout_size // MINIBATCH_COUNT} algo.entropy_coef={ENTROPY_COEF} "
            f"algo.clip_range={CLIP_RANGE} algo.value_clip_range={CLIP_RANGE} model.activation={self.activation} "
            f"model.hidden_sizes=[{','.join(map(str, self.hidden_sizes))}] {self.overrides}"
        )


_ROBOT_RECIPE = (
    "algo.lr=1e-3 algo.lr_schedule=adaptive algo.value_coef=1 algo.max_grad_norm=1 env.randomize_episode_ages=true"
)
_CARTPOLE = TensorWorkload("rejax", "fulmen/CartPole-v1", 256, 32, 4, (64, 64), "tanh", 300, "algo.value_coef=0.25")
_ROBOT = TensorWorkload("rsl_rl", "robot_env:Robot", 128, 24, 5, (512, 256, 128), "elu", 60, _ROBOT_RECIPE)

TENSOR_WORKLOADS = {
    "cpu": {
        "cartpole_8": _CARTPOLE._replace(num_envs=8, rollout_length=128, rollout_count=1000),
        "cartpole_256": _CARTPOLE,
        "robot_128": _ROBOT,
    },
    "gpu": {
        "cartpole_4096": _CARTPOLE._replace(num_envs=4096, rollout_count=1000),
        "robot_4096": _ROBOT._replace(num_envs=4096, rollout_count=150),
    },
}
"""By device and name."""
