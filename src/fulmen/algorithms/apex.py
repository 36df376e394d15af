"""Ape-X DQN (Horgan et al. 2018)."""

import functools
from typing import Any, override

from fulmen.algorithms.dqn import DQN
from fulmen.compilation.traceable import traceable
from fulmen.nn.model import Model
from fulmen.nn.q_policy import compute_initial_priorities
from fulmen.protocol import DataRequest, DataSpec
from fulmen.settings import Fraction, NonNegative, PositiveCount, validate_arguments
from fulmen.spaces import Spaces


def compute_actor_epsilon(base: float, exponent: float, actor_index: int, actor_count: int) -> float:
    return base ** (1 + exponent * actor_index / max(actor_count - 1, 1))


@traceable
class ApeX(DQN):
    """DQN's update. Each actor explores at a fixed rate of its own, and computes its transitions' first priorities.

    Settings:
        epsilon_base: The epsilon of the first actor.
        epsilon_exponent: Actor i of N has the epsilon `epsilon_base ** (1 + epsilon_exponent * i / (N - 1))`.
    """

    unused_settings = ("epsilon_start", "epsilon_end", "exploration_fraction")

    @validate_arguments
    def __init__(
        self,
        spaces: Spaces,
        model: Model | None = None,
        *,
        epsilon_base: Fraction = 0.4,
        epsilon_exponent: NonNegative = 7.0,
        dueling: bool = True,
        batch_size: PositiveCount = 256,
        train_every_steps: PositiveCount = 16,
        target_every_steps: PositiveCount = 2000,
        max_grad_norm: NonNegative | None = 40.0,
        **settings: Any,
    ) -> None:
        super().__init__(
            spaces,
            model,
            dueling=dueling,
            batch_size=batch_size,
            train_every_steps=train_every_steps,
            target_every_steps=target_every_steps,
            max_grad_norm=max_grad_norm,
            **settings,
        )
        self.epsilon_base, self.epsilon_exponent = epsilon_base, epsilon_exponent

    @override
    def compute_epsilon(self, progress: float) -> float:
        return self.epsilon_base

    @override
    def make_data_request(self, data: DataSpec) -> DataRequest:
        request = super().make_data_request(data)
        return request._replace(
            compute_actor_epsilon=functools.partial(compute_actor_epsilon, self.epsilon_base, self.epsilon_exponent),
            compute_initial_priorities=compute_initial_priorities,
        )
