"""The base of the algorithms that learn from each rollout once: an actor-critic, its normalisers, and minibatches."""

import abc
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any, ClassVar, override

import torch
from torch import Tensor, nn

from fulmen.algorithms.base import Algorithm, NetworkDefaults
from fulmen.algorithms.execution import MIN_CALLS_TO_COMPILE
from fulmen.algorithms.footprint import check_networks_fit
from fulmen.algorithms.losses import Loss, Metrics, call_with_autocast
from fulmen.algorithms.minibatches import MinibatchLayout, choose_sequence_length, map_rows
from fulmen.algorithms.statistics import is_merge_due
from fulmen.algorithms.training_mode import enable_training
from fulmen.batches import RolloutBatch, compute_variances, normalize_weight
from fulmen.buffers.rollout import RolloutBuffer
from fulmen.buffers.steps import Steps
from fulmen.compilation.executor import ExecutionMode
from fulmen.errors import UsageError
from fulmen.functional.tree import map_leaves
from fulmen.nn.actor_critic import ActorCritic
from fulmen.nn.model import Model
from fulmen.nn.normalizer import Obs
from fulmen.nn.reward_normalizer import RewardNormalizer, normalize_reward
from fulmen.protocol import DataRequest, DataSpec, Rollout
from fulmen.runtime.threads import use_threads
from fulmen.settings import NonNegative, PositiveCount, SettingError, validate_arguments
from fulmen.spaces import Spaces

log = logging.getLogger(__name__)

_MAX_INITIAL_KL = 0.02  # about as far as PPO moves the policy on one rollout
# In the widest layer, when the values of a whole rollout are computed.
_MAX_HOST_CHUNK_FLOATS, _MAX_DEVICE_CHUNK_FLOATS = 2**23, 2**25
# The time that compiling the value pass saves, in units of the time that compiling saves on one call for acting.
_CALLS_SAVED_PER_ROLLOUT, _ACTIVATIONS_PER_SAVED_CALL = 5, 8000


class OnPolicy(Algorithm):
    """A subclass states `loss`, and may override `update_from_rollout`. One optimizer trains all of its modules.

    Updates run in evaluation mode, as acting does, so that the first probability ratio on a rollout is 1. Dropout
    therefore has no effect, and batch norm updates its running statistics between rollouts.

    Settings:
        batch_size: Samples per update. None is the whole rollout.
        minibatches: The number of minibatches per epoch, as an alternative to `batch_size`.
        sequence_length: With memory, the steps per training sequence. None is about 32.
        value_coef: The weight of the value loss.
        entropy_coef: The weight of the entropy bonus.
        critic_lr: The learning rate of the critic's own layers. None is `lr`.
        normalize_rewards: Whether to scale rewards by the standard deviation of the discounted return.
    """

    buffer_types: ClassVar[tuple[type, ...]] = (RolloutBuffer,)
    default_network = NetworkDefaults(hidden_sizes=(64, 64), activation="tanh")
    default_batch_size: ClassVar[int | None] = None
    policy: ActorCritic
    epochs = 1

    @validate_arguments
    def __init__(
        self,
        spaces: Spaces,
        model: Model | None = None,
        *,
        batch_size: PositiveCount | None = None,
        minibatches: PositiveCount | None = None,
        sequence_length: PositiveCount | None = None,
        value_coef: NonNegative = 0.5,
        entropy_coef: NonNegative = 0.0,
        critic_lr: NonNegative | None = None,
        normalize_rewards: bool = True,
        max_grad_norm: NonNegative | None = 0.5,
        **settings: Any,
    ) -> None:
        super().__init__(spaces, model, max_grad_norm=max_grad_norm, **settings)
        if batch_size and minibatches:
            raise SettingError(
                f"minibatches={minibatches} and batch_size={batch_size} both set the size of a minibatch. "
                "Set one of them to null."
            )
        self.batch_size, self.minibatches, self.sequence_length = batch_size, minibatches, sequence_length
        self.value_coef, self.entropy_coef, self.critic_lr = value_coef, entropy_coef, critic_lr
        output_size = sum(part.size if part.is_box else int(part.choice_counts.sum()) for part in spaces.action_parts)
        check_networks_fit(spaces, self.model, output_size, network_count=2)
        with use_threads(1):  # the orthogonal initialisation depends on the count
            self.policy = ActorCritic(spaces, self.model)
        self._should_normalize_rewards = normalize_rewards
        self.return_moments = RewardNormalizer(per_step=False) if normalize_rewards else None
        self.optimizer = self.make_optimizer(self)
        self._variances: Tensor | None = None
        """Of the value targets and of their errors, until they are reported."""

    # What a subclass provides.

    @abc.abstractmethod
    def loss(self, batch: RolloutBatch) -> Loss: ...

    def update_from_rollout(self, rollout: Rollout) -> None:
        """Make all updates on one rollout, whose rewards are normalised by now."""
        log_prob, value, next_value = self.evaluate_rollout(rollout)
        advantage, target = rollout.buffer.estimate(rollout.steps, value, next_value, self.gamma, log_prob)
        samples = self.make_batch(rollout, log_prob, value, advantage, target)
        for _ in range(self.epochs):
            for indices in self.iterate_minibatches(rollout):
                self.update_parameters(samples, indices)

    def compute_extras(self, rollout: Rollout) -> dict[str, Tensor]:
        """Return further [steps, envs, ...] tensors that `loss` needs. It finds their rows in `batch.extras`."""
        return {}

    @override
    def update_networks(self, batch: RolloutBatch, *static_arguments: Any) -> Metrics:
        return self.minimize(self.optimizer, self.loss, batch)

    @override
    def get_critic_modules(self) -> list[nn.Module]:
        return self.policy.get_critic_modules()

    # What a subclass uses.

    @torch.no_grad()
    def evaluate_rollout(self, rollout: Rollout) -> tuple[Tensor, Tensor, Tensor]:
        """Return the actions' log-probabilities and the values of `obs` and `next_obs`, each [steps, envs].

        They come from one pass after the rollout, so that acting runs the actor alone.
        """
        steps = rollout.steps
        evaluate_steps = self._compiled_functions.get("evaluate", self._evaluate_steps)
        if not any(part.is_cpu for part in steps.next_obs.values()):
            # Finding the truncated steps would wait for the device, so the critic runs on all of `next_obs`.
            return evaluate_steps(steps.obs, steps.state, steps.action, steps.next_obs, steps.next_state)
        last_obs = {name: part[-1:].to(self.device) for name, part in steps.next_obs.items()}
        log_prob, value, next_value = evaluate_steps(
            steps.obs, steps.state, steps.action, last_obs, steps.next_state[-1:]
        )
        if steps.truncated.any():  # there, the next step's observation belongs to the next episode
            rows = steps.truncated.flatten().nonzero()[:, 0]
            final_obs = {name: part.flatten(0, 1)[rows.cpu()].to(self.device) for name, part in steps.next_obs.items()}
            next_value.view(-1)[rows] = self.policy.predict_values(final_obs, steps.next_state.flatten(0, 1)[rows])
        return log_prob, value, next_value

    def make_batch(
        self, rollout: Rollout, log_prob: Tensor, value: Tensor, advantage: Tensor, target: Tensor
    ) -> RolloutBatch:
        """Flatten `rollout` and these [steps, envs] tensors into rows, and log the critic's explained variance."""
        steps, restarts, weight = rollout.steps, None, None
        if self.policy.state_size:
            restarts = torch.cat([torch.zeros_like(steps.reset[:1]), steps.reset[:-1]]).flatten()
        if rollout.may_skip:
            weight = normalize_weight((~steps.skipped).flatten().float())
        if self.context.is_attached and self.context.is_log_point:
            self._variances = compute_variances(torch.stack([target, target - value]).flatten(1), weight)
        with torch.no_grad():
            extras = self.compute_extras(rollout)
        for name, values in extras.items():
            if values.shape[:2] != steps.reward.shape:
                raise UsageError(
                    f"compute_extras returned {name!r} with the shape {list(values.shape)}. Its first two axes must "
                    f"be [steps, envs], which is {list(steps.reward.shape)}."
                )
        return RolloutBatch(
            obs={name: part.flatten(0, 1) for name, part in steps.obs.items()},
            action=steps.action.flatten(0, 1),
            log_prob=log_prob.flatten(),
            value=value.flatten(),
            advantage=advantage.flatten(),
            target=target.flatten(),
            state=steps.state.flatten(0, 1),
            restarts=restarts,
            weight=weight,
            extras={name: values.to(self.device).flatten(0, 1) for name, values in extras.items()} or None,
        )

    def iterate_minibatches(self, rollout: Rollout) -> Iterator[Tensor | None]:
        """Yield the `indices` for `update_parameters` of each minibatch of one epoch. None stands for all rows."""
        layout = self._make_layout(*rollout.steps.reward.shape)
        if layout.minibatch_count == 1 and not self.policy.state_size:
            yield None
        else:
            yield from layout.iterate_indices(rollout.steps.reward.device)

    # The value pass.

    def _evaluate_steps(
        self, obs: Obs, state: Tensor, action: Tensor, next_obs: Obs, next_state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`next_obs` and `next_state` cover the last steps. The earlier ones take the value of the following step."""
        log_prob, value = self._evaluate_actions(obs, state, action)
        (last_values,) = map_rows(self._predict_row_values, self._get_chunk_size(), next_obs, next_state)
        return log_prob, value, torch.cat([value[1 : len(value) + 1 - len(last_values)], last_values])

    def _evaluate_actions(self, obs: Obs, state: Tensor, action: Tensor) -> tuple[Tensor, ...]:
        """Return the log-probabilities and the values, both [steps, envs]."""
        evaluate_rows = self._compiled_functions.get("evaluate_chunk", self._evaluate_rows)
        return map_rows(evaluate_rows, self._get_chunk_size(), obs, state, action)

    def _predict_row_values(self, obs: Obs, state: Tensor) -> tuple[Tensor]:
        return (call_with_autocast(self._autocast_device, self.policy.predict_values, obs, state),)

    def _evaluate_rows(self, obs: Obs, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        distribution, value = call_with_autocast(self._autocast_device, self.policy.evaluate, obs, state)
        return distribution.assess(action)[0], value

    def _get_chunk_size(self) -> int:
        policy, input_size = self.policy, sum(part.size for part in self.spaces.input_parts)
        row_width = max(256, input_size, policy.encoder.size, policy.head.size, *(self.model.hidden_sizes or ()))
        return max((_MAX_HOST_CHUNK_FLOATS if self.device.type == "cpu" else _MAX_DEVICE_CHUNK_FLOATS) // row_width, 1)

    def _report_explained_variance(self) -> None:
        """It reads from the device, so it follows the updates."""
        if self._variances is not None:
            (target_variance, error_variance), self._variances = self._variances.tolist(), None
            if target_variance > 0:
                self.reporter.add_metric("train/explained_variance", 1 - error_variance / target_variance)

    # Statistics around the updates.

    @override
    def learn_from_item(self, rollout: Rollout) -> None:
        steps, obs_statistics, reward_statistics = rollout.steps, self._obs_statistics, self._reward_statistics
        obs_statistics.add_steps(steps)
        reward_statistics.add_steps(steps, rollout.collector_index, self.gamma)
        should_merge = is_merge_due(self.clock.rank_steps - steps.row_count, self.clock.rank_steps)
        if should_merge or reward_statistics.has_first_variation():
            reward_statistics.merge_pending()
        if steps.reward.device != self.device:  # few rows of `next_obs` are needed
            moved_steps = map_leaves(lambda tensor: tensor.to(self.device), dataclasses.replace(steps, next_obs={}))
            steps = dataclasses.replace(moved_steps, next_obs=steps.next_obs)
        if obs_statistics.is_uninitialized:
            steps = self._initialize_obs_normalizer(steps)
        self.update_from_rollout(dataclasses.replace(rollout, steps=self._normalize_rewards(steps)))
        self._report_explained_variance()
        # These follow the updates, which so use the statistics that the acting policy had.
        if should_merge:
            obs_statistics.merge_pending()
        if self._training_mode.batch_norms and self.lr:
            self._update_batch_norms(steps)

    def _normalize_rewards(self, steps: Steps) -> Steps:
        statistics = self._reward_statistics
        if statistics.normalizer is None:
            return steps
        discount = self.gamma * ~steps.terminated if statistics.offset else 1.0
        reward = normalize_reward(steps.reward, discount, statistics.offset, statistics.scale)
        return dataclasses.replace(steps, reward=reward)

    @torch.no_grad()
    def _initialize_obs_normalizer(self, steps: Steps) -> Steps:
        """Standardise the first rollout, which was collected on inputs of 0, with its own statistics.

        An untrained actor hardly depends on its inputs, so the rollout stays on-policy. If this one does, the first
        updates see inputs of 0 too.
        """
        acting_log_prob = self._evaluate_actions(steps.obs, steps.state, steps.action)[0]
        self._obs_statistics.merge_pending()
        recomputed = self._recompute_states(steps)
        log_ratio = self._evaluate_actions(steps.obs, recomputed.state, steps.action)[0] - acting_log_prob
        if self.ranks.reduce_mean(0.5 * log_ratio.square().mean()) <= _MAX_INITIAL_KL:
            return recomputed
        assert self.policy.normalizer is not None
        self.policy.normalizer.update_transform(use_moments=False)
        return steps

    def _recompute_states(self, steps: Steps) -> Steps:
        """The recurrent states under the current normaliser, so that the first probability ratio is 1."""
        if not self.policy.state_size:
            return steps
        state, next_state = steps.state.clone(), steps.next_state.clone()
        for t in range(steps.length):
            if t:
                state[t] = next_state[t - 1] * ~steps.reset[t - 1, :, None]
            obs = {name: part[t] for name, part in steps.obs.items()}
            next_state[t] = self.policy.select_action(obs, state[t], deterministic=True)[1]
        return dataclasses.replace(steps, state=state, next_state=next_state)

    @torch.no_grad()
    def _update_batch_norms(self, steps: Steps) -> None:
        """Run the policy on up to a chunk of evenly spaced rows, with its batch norm layers in training mode."""
        stride = 1 + (steps.row_count - 1) // self._get_chunk_size()
        obs, state = map_leaves(lambda tensor: tensor.flatten(0, 1)[::stride], (steps.obs, steps.state))
        if len(state) > 1:
            with enable_training(self._training_mode.batch_norms):
                self.policy.evaluate(obs, state)
            self._training_mode.average_statistics(self.ranks)

    @override
    def _compute_update_metrics(self, batch: RolloutBatch, indices: Tensor | None, *static_arguments: Any) -> Metrics:
        batch = batch if indices is None else batch.select_rows(indices)
        metrics = self.update_networks(batch, *static_arguments)
        if (weight := batch.weight) is None:
            return metrics
        return {name: value * weight if value.shape == weight.shape else value for name, value in metrics.items()}

    # The data.

    def _make_layout(self, rollout_length: int, num_envs: int) -> MinibatchLayout:
        rollout_size = rollout_length * num_envs
        batch_size = self.batch_size or min(self.default_batch_size or rollout_size, rollout_size)
        if self.minibatches:
            if self.minibatches > rollout_size:
                raise UsageError(
                    f"algo.minibatches={self.minibatches} is more than the {rollout_size} samples of a rollout "
                    "(env.num_envs times buffer.rollout_length)."
                )
            batch_size = rollout_size // self.minibatches
        sequence_length = 1
        if self.policy.state_size:
            sequence_length = choose_sequence_length(self.sequence_length, rollout_length, batch_size)
        return MinibatchLayout(rollout_length, num_envs, sequence_length, batch_size, self.minibatches)

    def _make_data_layout(self, data: DataSpec) -> MinibatchLayout:
        assert isinstance(data.buffer, RolloutBuffer)
        return self._make_layout(data.buffer.rollout_length, data.num_envs)

    @override
    def check_data(self, data: DataSpec, local_rank_count: int = 1) -> None:
        super().check_data(data, local_rank_count)
        rollout_length, num_envs, _, batch_size, _ = self._make_data_layout(data)
        if batch_size > rollout_length * num_envs:
            raise UsageError(
                f"algo.batch_size={batch_size} is more than a rollout holds: "
                f"env.num_envs={num_envs} times buffer.rollout_length={rollout_length} is {rollout_length * num_envs}."
            )

    @override
    def make_data_request(self, data: DataSpec) -> DataRequest:
        return DataRequest(self.policy, self.seed, self.gamma, self._make_data_layout(data).batch_size)

    @override
    def count_updates_per_step(self, data: DataSpec) -> float:
        layout = self._make_data_layout(data)
        return self.epochs * layout.minibatch_count / (layout.rollout_length * layout.num_envs)

    @override
    def prepare_training(self, data: DataSpec) -> None:
        super().prepare_training(data)
        if self._training_mode.has_dropout:
            log.warning(f"Dropout has no effect in {type(self).__name__}, whose updates run in evaluation mode.")
        self._compile_value_pass(self._make_data_layout(data).rollout_length * data.num_envs, data.total_steps)

    def _compile_value_pass(self, rollout_size: int, total_steps: int) -> None:
        executor, activation_count = self.context.executor, rollout_size * sum(self.model.hidden_sizes or ())
        saved_call_count = _CALLS_SAVED_PER_ROLLOUT + activation_count / _ACTIVATIONS_PER_SAVED_CALL
        is_worth_tracing = saved_call_count * total_steps / (rollout_size * self.ranks.size) >= MIN_CALLS_TO_COMPILE
        if executor.mode is ExecutionMode.CAPTURED or (is_worth_tracing and rollout_size <= self._get_chunk_size()):
            self._compiled_functions["evaluate"] = executor.compile_graph(self._evaluate_steps)
        elif is_worth_tracing:
            self._compiled_functions["evaluate_chunk"] = executor.compile_graph(self._evaluate_rows)
