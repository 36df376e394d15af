"""The records of tensors that updates compute on."""

from typing import NamedTuple

from torch import Tensor

from fulmen.nn.normalizer import Obs


class RolloutBatch(NamedTuple):
    """Samples of a rollout, one per row. With memory, the rows form sequences in time-major order."""

    obs: Obs
    """As the env gave them. `policy.evaluate` normalises them."""
    action: Tensor
    """[rows, action size], in the policy's units."""
    log_prob: Tensor
    """Of `action`, before the first update on this rollout."""
    value: Tensor
    """The critic's prediction, before the first update on this rollout."""
    advantage: Tensor
    target: Tensor
    """The value target, in units of the normalised reward."""
    state: Tensor
    """The recurrent state: in a minibatch, one row per sequence. It has no columns without memory."""
    restarts: Tensor | None = None
    """True in the first row of an episode, where the state is reset. None without memory."""
    weight: Tensor | None = None
    """0 in rows that a vector env spent on a reset, and with a mean of 1. None if every row counts."""
    extras: dict[str, Tensor] | None = None
    """The rows of what `OnPolicy.compute_extras` returned. None if that is empty."""

    def select_rows(self, indices: Tensor) -> "RolloutBatch":
        """Return the minibatch of the row `indices`, whose shape is [sequence length, sequences]."""
        rows, extras = indices.flatten(), self.extras
        return RolloutBatch(
            obs={name: part.index_select(0, rows) for name, part in self.obs.items()},
            action=self.action.index_select(0, rows),
            log_prob=self.log_prob.index_select(0, rows),
            value=self.value.index_select(0, rows),
            advantage=self.advantage.index_select(0, rows),
            target=self.target.index_select(0, rows),
            state=self.state if self.restarts is None else self.state.index_select(0, indices[0]),
            restarts=None if self.restarts is None else self.restarts.index_select(0, rows),
            weight=None if self.weight is None else normalize_weight(self.weight.index_select(0, rows)),
            extras={name: values.index_select(0, rows) for name, values in extras.items()} if extras else None,
        )


def normalize_weight(weight: Tensor) -> Tensor:
    """Scale `weight` to a mean of 1, so that the mean of a product with it is a weighted mean."""
    return weight / weight.mean().clamp(min=1e-8)


def compute_variances(values: Tensor, weight: Tensor | None) -> Tensor:
    """Return the variance along the last axis. `weight` has a mean of 1."""
    if weight is None:
        return (values - values.mean(-1, keepdim=True)).square().mean(-1)
    return ((values - (values * weight).mean(-1, keepdim=True)).square() * weight).mean(-1)


class ReplayBatch(NamedTuple):
    """Transitions from a replay, one per row."""

    obs: Obs
    """As the env gave them. Pass them through `policy.normalize`."""
    action: Tensor
    """[rows, action size], in the policy's units."""
    reward: Tensor
    """The discounted sum of the rewards from `obs` to `next_obs`. A loss gets it normalised."""
    next_obs: Obs
    discount: Tensor
    """The factor of the next value: gamma to the power of the steps to `next_obs`, or 0 after a termination."""
    weight: Tensor | None = None
    """The importance weights of prioritized replay, or None if all are 1."""


class SequenceBatch(NamedTuple):
    """Windows from a `TrajectoryBuffer`. Tensors are [steps, windows, ...], unless stated otherwise.

    A window has `burn_in` steps, then `sequence_length` steps to learn from, then `n_step - 1` for their targets.
    """

    obs: Obs
    """One step longer than the other tensors."""
    action: Tensor
    reward: Tensor
    terminated: Tensor
    valid: Tensor
    """False where a window extends beyond its block of steps."""
    state: Tensor
    """[windows, size]: the recurrent state before each window's first valid step."""
    weight: Tensor
    """[windows]: the importance weights."""
    burn_in: int
    n_step: int

    @property
    def sequence_length(self) -> int:
        return len(self.reward) - self.burn_in - self.n_step + 1


type Batch = RolloutBatch | ReplayBatch | SequenceBatch
