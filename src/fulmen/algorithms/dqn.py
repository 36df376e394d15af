"""Deep Q-learning (Mnih et al. 2015), with double Q-learning (van Hasselt et al. 2016) and dueling heads."""

from typing import Annotated, Any, Literal, override

import torch
from torch import Tensor

from fulmen.algorithms.action_spaces import check_discrete_actions
from fulmen.algorithms.base import NetworkDefaults, UpdateResult
from fulmen.algorithms.footprint import check_networks_fit
from fulmen.algorithms.losses import Q_VALUE, TD_ERROR, Loss, Metrics
from fulmen.algorithms.off_policy import OffPolicy
from fulmen.batches import Batch, ReplayBatch
from fulmen.compilation.traceable import traceable
from fulmen.functional.losses import compute_huber_loss, compute_squared_error
from fulmen.functional.schedules import interpolate_linearly
from fulmen.functional.targets import compute_td_target
from fulmen.nn.model import Model
from fulmen.nn.normalizer import Obs
from fulmen.nn.q_policy import QPolicy, gather_q_values, select_greedy_action
from fulmen.nn.target import TargetNetwork
from fulmen.protocol import DataSpec, ReplayRound
from fulmen.runtime.clock import count_crossings
from fulmen.runtime.threads import use_threads
from fulmen.settings import AnyCase, Fraction, NonNegative, PositiveCount, PositiveFraction, validate_arguments
from fulmen.spaces import Spaces


@traceable
class DQN(OffPolicy):
    """Regresses action values on a target network's one-step or n-step estimate, and explores epsilon-greedily.

    Settings:
        double: Whether the online network chooses the next action, whose value the target network gives.
        dueling: Whether action values are a state value plus centred advantages.
        td_loss_function: `huber` or `mse`.
        target_every_steps: Steps between two updates of the target network. With no env, an update counts as
            `train_every_steps / updates_per_train` steps.
        tau: The Polyak coefficient of such an update. 1 is a copy.
        epsilon_start: The initial probability of a random action. After a warm start, 1 is read as `epsilon_end`.
        epsilon_end: The final probability of a random action.
        exploration_fraction: The fraction of the run over which epsilon falls.
    """

    default_network = NetworkDefaults(hidden_sizes=(128, 128), activation="relu")
    policy: QPolicy

    @validate_arguments
    def __init__(
        self,
        spaces: Spaces,
        model: Model | None = None,
        *,
        double: bool = True,
        dueling: bool = False,
        td_loss_function: Annotated[Literal["huber", "mse"], AnyCase] = "huber",
        target_every_steps: PositiveCount = 500,
        tau: PositiveFraction = 1.0,
        epsilon_start: Fraction = 1.0,
        epsilon_end: Fraction = 0.05,
        exploration_fraction: Fraction = 0.2,
        lr: NonNegative = 5e-4,
        batch_size: PositiveCount = 64,
        train_every_steps: PositiveCount = 4,
        max_grad_norm: NonNegative | None = 10.0,
        **settings: Any,
    ) -> None:
        super().__init__(
            spaces,
            model,
            lr=lr,
            batch_size=batch_size,
            train_every_steps=train_every_steps,
            max_grad_norm=max_grad_norm,
            **settings,
        )
        check_discrete_actions(self, spaces)
        self.double_q, self.target_every_steps, self.tau = double, target_every_steps, tau
        self.epsilon_start, self.epsilon_end = epsilon_start, epsilon_end
        self.exploration_fraction, self.td_loss_function = exploration_fraction, td_loss_function
        with use_threads(1):
            self.policy = self.make_policy(dueling)
        self.target = TargetNetwork(self.policy.network)
        self.optimizer = self.make_optimizer(self)
        self._target_steps = 0
        """The step count up to which the target network's updates have been made."""

    def make_policy(self, dueling: bool) -> QPolicy:
        check_networks_fit(self.spaces, self.model, int(self.spaces.action_parts[0].choice_counts[0]))
        return QPolicy(self.spaces, self.model, dueling)

    @override
    def update_parameters(self, batch: Batch, indices: Tensor | None = None) -> UpdateResult:
        """Make the target network's updates that are due, and then the gradient step."""
        step_count = self.clock.rank_steps
        if not self.context.is_attached:
            step_count += self.clock.updates * self.train_every_steps // self.updates_per_train
        due_count = count_crossings(self._target_steps, step_count, self.target_every_steps)
        if due_count > 0:
            self.target.polyak_update(self.policy.network, 1 - (1 - self.tau) ** due_count)
        self._target_steps = step_count
        return super().update_parameters(batch, indices)

    @override
    def update_networks(self, batch: ReplayBatch, *static_arguments: Any) -> Metrics:
        return self.minimize(self.optimizer, self.loss, batch)

    def loss(self, batch: ReplayBatch) -> Loss:
        """Network outputs are [batch, actions, atoms]. DQN has one atom, the action value."""
        with torch.no_grad():
            next_obs = self.policy.normalize(batch.next_obs)
            next_q_target = self.target(next_obs)[0]
            next_q_selector = self.policy.network(next_obs)[0] if self.double_q else next_q_target
            next_q = self.gather_greedy_values(next_q_target, next_q_selector, next_obs)
        q_values = self.policy.network(self.policy.normalize(batch.obs))[0]
        return self.compute_td_loss(gather_q_values(q_values, batch.action), next_q, batch)

    def gather_greedy_values(self, q_values: Tensor, q_selector: Tensor, obs: Obs) -> Tensor:
        """Return `q_values` at the allowed action that has the highest value under `q_selector`."""
        return gather_q_values(q_values, select_greedy_action(self.policy.compute_q_values(q_selector), obs))

    def compute_td_loss(self, q_taken: Tensor, next_q: Tensor, batch: ReplayBatch) -> Loss:
        """From the outputs [batch, atoms] for the action taken and for the greedy action after it."""
        value, target = q_taken.squeeze(1), compute_td_target(batch.reward, batch.discount, next_q.squeeze(1))
        compute_loss = compute_huber_loss if self.td_loss_function == "huber" else compute_squared_error
        return Loss(compute_loss(value, target), {Q_VALUE: value, TD_ERROR: (value - target).abs()})

    @override
    def compute_epsilon(self, progress: float) -> float:
        # An epsilon of 1 would discard the policy of a warm start.
        start = self.epsilon_end if self.is_warm_started and self.epsilon_start == 1 else self.epsilon_start
        return interpolate_linearly(start, self.epsilon_end, progress, self.exploration_fraction)

    @override
    def merge_statistics(self, replay_round: ReplayRound) -> None:
        super().merge_statistics(replay_round)
        if self.reward_normalizer is not None:  # Ray actors compute priorities from their copy of the policy
            self.policy.value_transform.copy_(self.reward_normalizer.transform)

    @override
    def prepare_training(self, data: DataSpec) -> None:
        super().prepare_training(data)
        self._target_steps = self.clock.rank_steps

    @override
    def rank_state(self) -> dict[str, Any]:
        return super().rank_state() | {"target_steps": self._target_steps}

    @override
    def load_rank_state(self, state: dict[str, Any]) -> None:
        super().load_rank_state(state)
        self._target_steps = state.get("target_steps", self.clock.rank_steps)  # without the key, none was pending
