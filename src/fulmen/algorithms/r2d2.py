"""Recurrent replay distributed DQN (Kapturowski et al. 2019)."""

from typing import Any, override

import torch
from torch import Tensor

from fulmen.algorithms.base import NetworkDefaults
from fulmen.algorithms.dqn import DQN
from fulmen.algorithms.losses import Q_VALUE, TD_ERROR, Loss
from fulmen.batches import SequenceBatch
from fulmen.buffers.trajectory import TrajectoryBuffer
from fulmen.compilation.traceable import traceable
from fulmen.errors import UsageError
from fulmen.functional.losses import compute_squared_error
from fulmen.functional.n_step import compute_n_step_returns
from fulmen.functional.targets import compute_td_target, invert_value_rescaling, rescale_value
from fulmen.nn.model import Model
from fulmen.nn.normalizer import Obs
from fulmen.nn.q_policy import gather_q_values
from fulmen.protocol import DataSpec
from fulmen.settings import Fraction, NonNegative, PositiveCount, validate_arguments
from fulmen.spaces import Spaces


@traceable
class R2D2(DQN):
    """DQN on sequences. Each starts from the recurrent state that the actor had, refreshed over a burn-in.

    Settings:
        rescale_values: Whether the network predicts the square-root rescaling of values (Pohlen et al. 2018).
        priority_mix: A sequence's priority is this times its largest TD error, plus the rest times its mean error.
        batch_size: Transitions per update: a batch has `batch_size / buffer.sequence_length` sequences.
    """

    buffer_types = (TrajectoryBuffer,)
    default_network = NetworkDefaults(hidden_sizes=(64,), activation="relu", memory="lstm")
    unused_settings = ("td_loss_function",)
    can_trace_memory = False  # its burn-in would be unrolled step by step

    @validate_arguments
    def __init__(
        self,
        spaces: Spaces,
        model: Model | None = None,
        *,
        rescale_values: bool = True,
        priority_mix: Fraction = 0.9,
        dueling: bool = True,
        batch_size: PositiveCount = 256,
        train_every_steps: PositiveCount = 16,
        max_grad_norm: NonNegative | None = 40.0,
        **settings: Any,
    ) -> None:
        super().__init__(
            spaces,
            model,
            dueling=dueling,
            batch_size=batch_size,
            train_every_steps=train_every_steps,
            max_grad_norm=max_grad_norm,
            **settings,
        )
        self.rescale_values, self.priority_mix = rescale_values, priority_mix

    @override
    def loss(self, batch: SequenceBatch) -> Loss:  # type: ignore[override]
        """One value per sequence: the mean squared n-step TD error of its valid steps."""
        burn_in, length, window_count = batch.burn_in, batch.sequence_length, len(batch.weight)
        obs = self.policy.normalize({name: part.flatten(0, 1) for name, part in batch.obs.items()})
        q_online = self._unroll_network(self.policy.network, obs, batch)
        with torch.no_grad():
            target = self._compute_targets(q_online, obs, batch)

        action = batch.action[burn_in : burn_in + length].flatten(0, 1)
        value = gather_q_values(q_online[: length * window_count], action).view(length, window_count)
        mask = batch.valid[burn_in : burn_in + length].float()
        errors, step_count = (value.detach() - target).abs() * mask, mask.sum(0)
        priority = self.priority_mix * errors.amax(0) + (1 - self.priority_mix) * errors.sum(0) / step_count
        first_value = invert_value_rescaling(value[0].detach()) if self.rescale_values else value[0]
        per_sequence = 0.5 * (compute_squared_error(value, target) * mask).sum(0) / step_count
        return Loss(per_sequence, {Q_VALUE: first_value, TD_ERROR: priority})

    def _compute_targets(self, q_online: Tensor, obs: Obs, batch: SequenceBatch) -> Tensor:
        """Return the n-step targets [sequence_length, windows]."""
        burn_in, window_count = batch.burn_in, len(batch.weight)
        q_target = self._unroll_network(self.target.network, obs, batch)
        obs_after_burn_in = {name: part[burn_in * window_count :] for name, part in obs.items()}
        greedy_value = self.gather_greedy_values(q_target, q_online if self.double_q else q_target, obs_after_burn_in)
        n_step_return, discount, bootstrap_index = compute_n_step_returns(
            batch.reward[burn_in:], batch.terminated[burn_in:], batch.valid[burn_in:], batch.n_step, self.gamma
        )
        next_value = greedy_value.view(-1, window_count).gather(0, bootstrap_index)
        if not self.rescale_values:
            return compute_td_target(n_step_return, discount, next_value)
        return rescale_value(compute_td_target(n_step_return, discount, invert_value_rescaling(next_value)))

    def _unroll_network(self, network: Any, obs: Obs, batch: SequenceBatch) -> Tensor:
        """Return the outputs for the rows after the burn-in, which only advances the state and gets no gradient."""
        state, burn_in_rows = batch.state, batch.burn_in * len(batch.state)
        if burn_in_rows and self.policy.state_size:
            with torch.no_grad():
                features = network.encoder({name: part[:burn_in_rows] for name, part in obs.items()})
                for step_features, is_valid in zip(features.chunk(batch.burn_in), batch.valid, strict=False):
                    state = torch.where(is_valid[:, None], network.memory(step_features, state)[1], state)
        return network({name: part[burn_in_rows:] for name, part in obs.items()}, state)[0]

    @override
    def check_data(self, data: DataSpec, local_rank_count: int = 1) -> None:
        super().check_data(data, local_rank_count)
        assert isinstance(data.buffer, TrajectoryBuffer)
        if self.batch_size < data.buffer.sequence_length:
            raise UsageError(
                f"algo.batch_size={self.batch_size} counts transitions, and one sequence has "
                f"buffer.sequence_length={data.buffer.sequence_length}."
            )
