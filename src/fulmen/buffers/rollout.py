"""On-policy storage: one preallocated rollout, and the estimators of its advantages and value targets."""

import abc
import math
from typing import Annotated, Any, Literal, NamedTuple, override

import numpy as np
import torch
from torch import Tensor

from fulmen.buffers.ram import check_memory_fits
from fulmen.buffers.steps import StepArrays, Steps
from fulmen.functional.returns import compute_gae, compute_td_errors, compute_vtrace
from fulmen.settings import AnyCase, ArgumentRecorder, Fraction, Positive, PositiveCount, validate_arguments
from fulmen.spaces import Spaces

_FLOAT_BYTES = 4
_SCALARS_PER_ROW = 8  # the reward and the flags, and the values and estimates that a learner computes


class Estimates[Array: (Tensor, np.ndarray)](NamedTuple):
    advantage: Array
    target: Array
    """The critic's regression target."""


class RolloutBuffer(ArgumentRecorder, abc.ABC):
    """Holds `rollout_length` steps of each env in `steps`. A subclass implements `_compute_estimates`."""

    default_num_envs = 8
    steps: Steps

    def __init__(self, rollout_length: int) -> None:
        self.rollout_length = rollout_length

    @property
    def store(self) -> StepArrays:
        """NumPy views of `steps`, for filling a buffer on the CPU by hand."""
        return self.steps.arrays

    def check_size(self, spaces: Spaces, num_envs: int, state_size: int, copies: int) -> None:
        """Raise a `UsageError` unless `copies` such rollouts, one per rank on this machine, fit into its memory."""
        obs_bytes = sum(part.size * part.dtype.itemsize for part in spaces.stored_parts)
        row_bytes = 2 * obs_bytes + _FLOAT_BYTES * (spaces.action_size + 2 * state_size + _SCALARS_PER_ROW)
        check_memory_fits("buffer.rollout_length", self.rollout_length, num_envs * row_bytes, copies)

    def allocate(
        self, spaces: Spaces, num_envs: int, state_size: int = 0, copies: int = 1, device: torch.device | str = "cpu"
    ) -> None:
        if torch.device(device).type == "cpu":
            self.check_size(spaces, num_envs, state_size, copies)
        self.steps = Steps.allocate(spaces, self.rollout_length, num_envs, state_size, device)

    def estimate[Array: (Tensor, np.ndarray)](
        self, steps: Steps | StepArrays, value: Array, next_value: Array, gamma: float, log_prob: Array | None = None
    ) -> Estimates[Array]:
        """Return the advantages and value targets of any number of steps, such as `store.head(filled)`.

        `value` and `next_value` are the values of `steps.obs` and `steps.next_obs`, and `log_prob` holds the actions'
        log-probabilities under the learner's weights. All are [steps, envs]. The results have no gradient. They are
        tensors if `value` is one, and otherwise NumPy arrays.
        """
        steps = steps.convert_to_tensors() if isinstance(steps, StepArrays) else steps
        value_tensor = _convert_to_tensor(value, steps.reward)
        next_value_tensor = _convert_to_tensor(next_value, steps.reward)
        log_prob_tensor = None if log_prob is None else _convert_to_tensor(log_prob, steps.reward)
        td_error = compute_td_errors(steps.reward, value_tensor, next_value_tensor, steps.terminated, gamma)
        estimates = self._compute_estimates(steps, value_tensor, td_error, gamma, log_prob_tensor)
        if isinstance(value, Tensor):
            return estimates
        return Estimates(estimates.advantage.numpy(force=True), estimates.target.numpy(force=True))

    @abc.abstractmethod
    def _compute_estimates(
        self, steps: Steps, value: Tensor, td_error: Tensor, gamma: float, log_prob: Tensor | None
    ) -> Estimates[Tensor]: ...


def _convert_to_tensor(values: Any, reward: Tensor) -> Tensor:
    """Return `values` as a tensor without gradient, and raise a ValueError if it would broadcast against `reward`."""
    if not isinstance(values, Tensor):
        values = torch.from_numpy(np.array(values, np.float32)).to(reward.device)
    if values.shape != reward.shape:
        raise ValueError(
            f"value, next_value and log_prob must have the shape [steps, envs] = {list(reward.shape)}, "
            f"but one has the shape {list(values.shape)}."
        )
    return values.detach() if values.requires_grad else values


class GAEBuffer(RolloutBuffer):
    """Generalised advantage estimation (Schulman et al. 2016)."""

    @validate_arguments
    def __init__(
        self,
        rollout_length: PositiveCount = 128,
        gae_lambda: Fraction = 0.95,
        value_target: Annotated[Literal["lambda_return", "discounted_return"], AnyCase] = "lambda_return",
    ) -> None:
        super().__init__(rollout_length)
        self.gae_lambda, self.value_target = gae_lambda, value_target

    @override
    def _compute_estimates(
        self, steps: Steps, value: Tensor, td_error: Tensor, gamma: float, log_prob: Tensor | None
    ) -> Estimates[Tensor]:
        advantage = compute_gae(td_error, steps.ended, gamma, self.gae_lambda)
        if self.value_target == "lambda_return":
            return Estimates(advantage, value + advantage)
        return Estimates(advantage, value + compute_gae(td_error, steps.ended, gamma, gae_lambda=1.0))


class ReturnsBuffer(RolloutBuffer):
    """The advantage is the bootstrapped discounted return minus the value."""

    @validate_arguments
    def __init__(self, rollout_length: PositiveCount = 128) -> None:
        super().__init__(rollout_length)

    @override
    def _compute_estimates(
        self, steps: Steps, value: Tensor, td_error: Tensor, gamma: float, log_prob: Tensor | None
    ) -> Estimates[Tensor]:
        advantage = compute_gae(td_error, steps.ended, gamma, gae_lambda=1.0)
        return Estimates(advantage, value + advantage)


class VTraceBuffer(RolloutBuffer):
    """V-trace (Espeholt et al. 2018): the lambda-return, corrected for actors whose weights lag the learner's."""

    @validate_arguments
    def __init__(
        self,
        rollout_length: PositiveCount = 128,
        gae_lambda: Fraction = 0.95,
        rho_clip: Positive = 1.0,
        trace_clip: Positive = 1.0,
    ) -> None:
        super().__init__(rollout_length)
        self.gae_lambda, self.rho_clip, self.trace_clip = gae_lambda, rho_clip, trace_clip

    @override
    def _compute_estimates(
        self, steps: Steps, value: Tensor, td_error: Tensor, gamma: float, log_prob: Tensor | None
    ) -> Estimates[Tensor]:
        log_ratio = torch.zeros_like(value)  # without both log-probabilities, the rollout counts as on-policy
        if steps.log_prob is not None and log_prob is not None:
            log_ratio = log_prob - steps.log_prob
        rho = log_ratio.clamp(max=math.log(self.rho_clip)).exp()
        trace = log_ratio.clamp(max=math.log(self.trace_clip)).exp()
        advantage, correction = compute_vtrace(td_error, steps.ended, rho, trace, gamma, self.gae_lambda)
        return Estimates(advantage, value + correction)
