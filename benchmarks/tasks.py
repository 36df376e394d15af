"""The rows of the score table. Presets were tuned on seeds below 100."""

from typing import NamedTuple


class Task(NamedTuple):
    algo: str
    env: str
    threshold: float | None
    published: str = ""
    overrides: str = ""
    seeds: tuple[int, ...] = (101, 102, 103, 104, 105)
    episodes: int = 100
    title_suffix: str = ""
    is_compared_with_sb3: bool = False
    """Whether Stable-Baselines3 runs the same settings and seeds."""

    @property
    def title(self) -> str:
        return f"{self.algo}, {self.env}{self.title_suffix}"

    def make_overrides(self, seed: int) -> list[str]:
        return [f"algo={self.algo.lower()}", f"env={self.env}", f"seed={seed}", *self.overrides.split()]


def _make_mujoco_task(env: str, cleanrl_score: int, zoo_score: int) -> Task:
    return Task(
        "PPO", env, cleanrl_score, f"{cleanrl_score} (CleanRL), {zoo_score}", seeds=(101, 102, 103), episodes=20
    )


def _make_short_cheetah_task(algo: str, *seeds: int) -> Task:
    return Task(algo, "HalfCheetah-v4", None, "", "total_steps=1e5 threads=1", seeds, 20, is_compared_with_sb3=True)


def _make_tensor_task(env: str, threshold: int) -> Task:
    """The policy trains on the `TensorEnv`, and is scored on Gymnasium's env."""
    return Task("PPO", f"fulmen/{env}", threshold, overrides=f"eval.env={env}")


_NO_VELOCITIES = "model.memory=lstm env.wrappers=[partial_envs.NoVelocities]"
_PONG = "env.sticky_actions=0 total_steps=3e6 stop.eval_return=12 eval.every_steps=5e4 eval.episodes=2 threads=1"
_PONG += " env.num_envs=16 algo.epochs=3 algo.clip_range=0.2 algo.lr=5e-4 trainer.precision=bf16-mixed"

TASKS = {
    "ppo-cartpole": Task("PPO", "CartPole-v1", 475, "500"),
    "a2c-cartpole": Task("A2C", "CartPole-v1", 475, "500"),
    "dqn-cartpole": Task("DQN", "CartPole-v1", 475, "500"),
    "rainbow-cartpole": Task("Rainbow", "CartPole-v1", 475, "481 (CleanRL's C51)"),
    "ppo-blind-cartpole": Task("PPO", "CartPole-v1", 475, "500", _NO_VELOCITIES, title_suffix=", LSTM, no velocities"),
    "ppo-acrobot": Task("PPO", "Acrobot-v1", -90, "-74"),
    "a2c-acrobot": Task("A2C", "Acrobot-v1", -90, "-83"),
    "dqn-acrobot": Task("DQN", "Acrobot-v1", -90, "-77"),
    "dqn-mountaincar": Task("DQN", "MountainCar-v0", -115, "-101"),
    "ppo-pendulum": Task("PPO", "Pendulum-v1", -220, "-172"),
    "sac-pendulum": Task("SAC", "Pendulum-v1", -175, "-157"),
    "td3-pendulum": Task("TD3", "Pendulum-v1", -175, "-152"),
    "ppo-tensor-cartpole": _make_tensor_task("CartPole-v1", 475),
    "ppo-tensor-acrobot": _make_tensor_task("Acrobot-v1", -90),
    "ppo-tensor-pendulum": _make_tensor_task("Pendulum-v1", -220),
    "ppo-lunarlander": Task("PPO", "LunarLander-v3", 230, "242 (v2)"),
    "dqn-lunarlander": Task("DQN", "LunarLander-v3", 150, "154 (v2)"),
    "ppo-halfcheetah": _make_mujoco_task("HalfCheetah-v4", 1443, 5819),
    "ppo-hopper": _make_mujoco_task("Hopper-v4", 2383, 2410),
    "ppo-walker2d": _make_mujoco_task("Walker2d-v4", 2288, 3479),
    "sac-halfcheetah": _make_short_cheetah_task("SAC", 101, 102),
    "td3-halfcheetah": _make_short_cheetah_task("TD3", 101),
    "ppo-pong": Task("PPO", "ALE/Pong-v5", 0, "21 (after 10M)", _PONG, (101,), 10, ", no sticky actions"),
}
