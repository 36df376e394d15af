"""Rainbow (Hessel et al. 2018): DQN with categorical values and noisy layers.

Its other two parts, n-step returns and priorities, belong to the buffer.
"""

import logging
import math
from collections.abc import Iterator
from typing import Any, cast, override

import torch
from torch import Tensor

from fulmen.algorithms.dqn import DQN
from fulmen.algorithms.footprint import check_networks_fit
from fulmen.algorithms.losses import Q_VALUE, TD_ERROR, Loss
from fulmen.algorithms.value_range import ReturnRange, change_support
from fulmen.batches import ReplayBatch
from fulmen.compilation.traceable import traceable
from fulmen.errors import UsageError
from fulmen.functional.losses import compute_cross_entropy
from fulmen.functional.targets import compute_td_target, project_distribution
from fulmen.nn.model import Model
from fulmen.nn.q_policy import QNetwork, QPolicy
from fulmen.protocol import DataSpec, ReplayRound, ReplaySampler
from fulmen.settings import Finite, Positive, PositiveCount, validate_arguments
from fulmen.spaces import Spaces

log = logging.getLogger(__name__)

_CALIBRATION_ROWS = 512


@traceable
class Rainbow(DQN):
    """DQN's update, with a cross-entropy loss on value distributions, and noisy layers for exploration.

    The atoms are in the env's reward units, so `normalize_rewards` applies only with `categorical=False`.

    Settings:
        categorical: Whether to learn distributions (Bellemare et al. 2017). False gives DQN's loss.
        atoms: The size of the distributions' support.
        value_min: The lowest atom. None lets the support follow the discounted returns that the env gives.
        value_max: The highest atom. A given range stays, and there is a warning if returns fall outside it.
        noisy: Whether to explore by noisy layers (Fortunato et al. 2018). False explores epsilon-greedily.
        noise_sigma: The initial scale of their noise.
    """

    @validate_arguments
    def __init__(
        self,
        spaces: Spaces,
        model: Model | None = None,
        *,
        categorical: bool = True,
        atoms: PositiveCount = 51,
        value_min: Finite | None = None,
        value_max: Finite | None = None,
        noisy: bool = True,
        noise_sigma: Positive = 0.5,
        dueling: bool = True,
        **settings: Any,
    ) -> None:
        self.atoms, self.noisy, self.noise_sigma = atoms, noisy, noise_sigma
        self.categorical = categorical and atoms > 1
        super().__init__(spaces, model, dueling=dueling, **settings)
        self.value_min, self.value_max = value_min, value_max
        has_range = value_min is not None and value_max is not None and value_min < value_max
        if not has_range and (value_min, value_max) != (None, None):
            raise UsageError("Set both algo.value_min and a larger algo.value_max, or neither.")
        self._return_range = ReturnRange(self.ranks, collector_count=0)
        self._has_warned = False
        if self.categorical:
            self.return_moments = None
            self._apply_given_range()

    @override
    def make_policy(self, dueling: bool) -> QPolicy:
        atoms, action_count = self.atoms if self.categorical else 1, int(self.spaces.action_parts[0].choice_counts[0])
        check_networks_fit(self.spaces, self.model, atoms * action_count, network_count=1 + self.noisy, atoms=atoms)
        return QPolicy(self.spaces, self.model, dueling, atoms, self.noise_sigma if self.noisy else None)

    @override
    def compute_td_loss(self, q_taken: Tensor, next_q: Tensor, batch: ReplayBatch) -> Loss:
        """The cross-entropy from the projected target distribution. The outputs are logits."""
        if not self.categorical:
            return super().compute_td_loss(q_taken, next_q, batch)
        support, log_probs = self.policy.support, q_taken.log_softmax(1)
        target_atoms = compute_td_target(batch.reward[:, None], batch.discount[:, None], support)
        target = project_distribution(support, target_atoms, next_q.softmax(1))
        loss = compute_cross_entropy(log_probs, target)
        kl_divergence = loss - compute_cross_entropy(target.clamp(min=1e-30).log(), target)  # the paper's priority
        value = (log_probs.detach().exp() * support).sum(1)
        return Loss(loss, {Q_VALUE: value, TD_ERROR: kl_divergence.clamp(min=0)})

    @override
    def compute_epsilon(self, progress: float) -> float:
        return 0.0 if self.noisy else super().compute_epsilon(progress)

    # The support.

    @override
    def process_collected_steps(self, replay_round: ReplayRound) -> None:
        if self.categorical:
            self._return_range.add_steps(replay_round.steps, replay_round.collector_index)
        super().process_collected_steps(replay_round)

    @override
    def learn_from_item(self, rounds: Iterator[ReplayRound]) -> None:
        super().learn_from_item(rounds)
        if self.categorical and self.context.is_log_point:
            low, high = self._get_support_range()
            self.reporter.add_metric("train/value_min", low)
            self.reporter.add_metric("train/value_max", high)

    @override
    def _has_first_reward(self, replay_round: ReplayRound) -> bool:
        if self.categorical:
            return self._return_range.has_first_variation(replay_round.steps)
        return super()._has_first_reward(replay_round)

    @override
    def merge_statistics(self, replay_round: ReplayRound) -> None:
        super().merge_statistics(replay_round)
        if not self.categorical:
            return
        returns = self._return_range
        returns.merge_pending(self.gamma)
        if self.value_min is not None and self.value_max is not None:
            self._warn_if_clipped(self.value_min, self.value_max)
        elif not self._is_trained or (self.lr and returns.needs_new_support(*self._get_support_range())):
            self._set_support(*returns.propose_support(), replay_round.replay)

    @property
    def _is_trained(self) -> bool:
        return self.clock.updates > 0 or self.is_warm_started

    def _get_support_range(self) -> tuple[float, float]:
        return float(self.policy.support[0]), float(self.policy.support[-1])

    def _warn_if_clipped(self, value_min: float, value_max: float) -> None:
        returns = self._return_range
        if self.ranks.rank == 0 and not self._has_warned and not returns.is_within_range(value_min, value_max):
            self._has_warned = True
            log.warning(
                f"Discounted returns reach from {returns.low:.3g} to {returns.high:.3g}, beyond algo.value_min="
                f"{value_min:g} and algo.value_max={value_max:g}, so values are being clipped. "
                "Widen the range, or set both to null and it follows the returns."
            )

    def _apply_given_range(self) -> None:
        if self.value_min is not None and self.value_max is not None:
            self._set_support(self.value_min, self.value_max, replay=None)

    def _set_support(self, low: float, high: float, replay: ReplaySampler | None) -> None:
        """Trained networks keep their predictions, more exactly so with observations from `replay`."""
        old_support = self.policy.support
        support = torch.linspace(low, high, len(old_support)).to(old_support)
        if self._is_trained and not torch.equal(support, old_support):
            obs_batches = []
            if replay is not None and replay.is_ready:
                batch_count = math.ceil(_CALIBRATION_ROWS / self.batch_size)
                obs_batches = [self.policy.normalize(replay.sample_batch().obs) for _ in range(batch_count)]
            for network in (self.policy.network, cast(QNetwork, self.target.network)):
                change_support(network, old_support, support, obs_batches, self.ranks)
        self.policy.support.copy_(support)

    @override
    def prepare_training(self, data: DataSpec) -> None:
        super().prepare_training(data)
        if self.categorical:
            self._apply_given_range()  # a checkpoint may have had another
        self._return_range = ReturnRange(self.ranks, data.collector_count)
        if self.is_warm_started and self.value_min is None:
            self._return_range.include_range(*self._get_support_range())

    @override
    def rank_state(self) -> dict[str, Any]:
        return super().rank_state() | {"return_range": self._return_range.state_dict()}

    @override
    def load_rank_state(self, state: dict[str, Any]) -> None:
        super().load_rank_state(state)
        if "return_range" in state:
            self._return_range.load_state_dict(state["return_range"])
        else:  # format 1
            self._return_range.include_range(*self._get_support_range())
