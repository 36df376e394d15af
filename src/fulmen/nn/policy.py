"""The base class of policies, which map observations and recurrent states to actions."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, override

import numpy as np
import torch
from torch import Tensor, nn

from fulmen.compilation.tape import Tape
from fulmen.compilation.traceable import is_traceable
from fulmen.errors import NonFiniteError, UsageError
from fulmen.import_paths import describe_callable
from fulmen.nn.actions import ActionDecoder
from fulmen.nn.evaluation_mode import call_in_evaluation_mode
from fulmen.nn.model import Model
from fulmen.nn.normalizer import Obs, ObsNormalizer
from fulmen.nn.snapshot import ModuleSnapshot
from fulmen.nn.structure import Structure, describe_structure, find_structure_changes
from fulmen.runtime.arguments import bind_arguments, serialize_arguments
from fulmen.settings import ArgumentRecorder
from fulmen.spaces import MASK, Arrays, Spaces, nest_values
from fulmen.spaces.arrays import convert_to_array

# A runner keeps its inputs and some activations allocated. For larger batches it would also save little time.
_MAX_REPLAYED_BATCH_SIZE = 4096
_MAX_REPLAYED_OBS_BYTES = 4 << 20


class _PolicyMeta(abc.ABCMeta):
    @override
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        """Record the layers once the outermost constructor has returned."""
        policy = super().__call__(*args, **kwargs)
        policy._constructed_structure = describe_structure(policy)
        return policy


class Policy(ArgumentRecorder, nn.Module, metaclass=_PolicyMeta):
    """A network with all that acting needs: the observation normaliser, and the scaling of actions to their space.

    `act` and `act_batch` take observations as an env gives them. Algorithms pass `Obs`, a dict of batched tensors.

    A subclass builds its networks from `self.model` and implements `select_action`. With memory, it sets `state_size`.
    Its constructor takes `spaces` and `model` first. Checkpoints record its other arguments, so `load_policy` can
    rebuild it if they are plain data, classes or functions.
    """

    stored_name: ClassVar[str] = "Policy"
    """The name by which checkpoints identify one of Fulmen's own policy classes. It never changes."""
    default_hidden_sizes: ClassVar[tuple[int, ...]] = (256, 256)
    default_activation: ClassVar[str] = "relu"
    can_select_parts: ClassVar[bool] = False
    """Whether `model.actor_keys` and `model.critic_keys` apply. The actor is then built on `actor_spaces`."""

    state_size = 0
    """The length of the recurrent state of one env."""
    _constructed_structure: Structure

    def __init__(self, spaces: Spaces, model: Model | None = None) -> None:
        super().__init__()
        args, kwargs = vars(self).pop("constructor_call")  # copies and pickles need only `_options`
        arguments = bind_arguments(self.__init__, *args, **kwargs)  # type: ignore[misc]
        self._options = serialize_arguments(
            {name: value for name, value in arguments.items() if not _is_spaces_or_model(name, value)}
        )
        self.spaces = spaces
        self.model = (model or Model()).apply_defaults(spaces, self.default_hidden_sizes, self.default_activation)
        if (self.model.actor_keys or self.model.critic_keys) and not self.can_select_parts:
            raise UsageError(
                "model.actor_keys and model.critic_keys need a separate actor and critic, which a "
                f"{type(self).__name__} does not have. Select its inputs with env.obs_keys."
            )
        self.actor_spaces = self.model.select_actor_spaces(spaces)
        self._actor_part_names = tuple(part.name for part in self.actor_spaces.input_parts)
        self.normalizer = ObsNormalizer(spaces, self.model) if self.model.normalize_obs else None
        self.decoder = ActionDecoder(spaces)
        self._runners = _RunnerCache()

    @abc.abstractmethod
    def select_action(self, obs: Obs, state: Tensor, deterministic: bool) -> tuple[Tensor, Tensor]:
        """Return float32 actions [batch, spaces.action_size] and the next state, for observations not yet normalised.

        An action holds the indices of its discrete elements, and then its Box elements with their bounds at -1 and 1.
        """

    @override
    def forward(self, obs: Obs, state: Tensor, deterministic: bool) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """Return the actions of `select_action`, the same in the env's units by part name, and the next state."""
        action, state = self.select_action(obs, state, deterministic)
        return action, self.decoder(action), state

    def normalize(self, obs: Obs) -> Obs:
        """Standardise `obs` with the running statistics, if `model.normalize_obs` is set."""
        normalizer = self.normalizer
        return obs if normalizer is None else normalizer(obs)

    def normalize_actor_parts(self, obs: Obs) -> Obs:
        """`normalize`, for only the parts of `obs` that the actor reads."""
        if self.actor_spaces is not self.spaces:
            obs = {name: obs[name] for name in self._actor_part_names}
        return self.normalize(obs)

    @property
    def device(self) -> torch.device:
        return self.decoder.device  # a policy need not have parameters

    def get_constructor_parameters(self) -> dict[str, Any]:
        """Return the data from which `build_policy` constructs this policy again, ready for its weights."""
        is_builtin = "stored_name" in vars(type(self))
        return {
            "kind": self.stored_name,
            "subclass": None if is_builtin else describe_callable(type(self))["_target_"],
            "spaces": self.spaces.to_dict(),
            "model": self.model.to_dict(),
            "options": self._options,
            "structure_changes": find_structure_changes(self, self._constructed_structure),
        }

    def make_action_function(
        self, obs: Arrays, state: np.ndarray, action: np.ndarray, env_action: Arrays, deterministic: bool
    ) -> Callable[[], None]:
        """Return a function that reads `obs` and `state`, and writes `state`, `action` and `env_action`.

        Its tensors share the memory of these arrays, so a call converts nothing.
        """
        inputs = {name: torch.from_numpy(rows) for name, rows in obs.items()}
        outputs = {name: torch.from_numpy(rows) for name, rows in env_action.items()}
        state_tensor, action_tensor, device = torch.from_numpy(state), torch.from_numpy(action), self.device

        def write_actions() -> None:
            device_inputs = {name: rows.to(device) for name, rows in inputs.items()}
            new_action, decoded_action, next_state = self(device_inputs, state_tensor.to(device), deterministic)
            action_tensor.copy_(new_action)
            for name, rows in decoded_action.items():
                outputs[name].copy_(rows)
            if self.state_size:
                state_tensor.copy_(next_state)

        return write_actions

    def act(
        self, obs: Any, state: Any = None, *, deterministic: bool = True, action_mask: Any = None
    ) -> tuple[Any, np.ndarray | None]:
        """Return the action for one observation, as the env takes it, and the next state.

        Args:
            obs: One observation, as the env gives it. Only the parts in `model.actor_keys` are read.
            state: The state that the previous call returned, or None at the start of an episode.
            deterministic: Whether to take the most likely or greedy action. If False, it is sampled as in training.
            action_mask: The allowed actions, such as `info["action_mask"]`.

        The next state is None for a policy without memory. The policy acts in evaluation mode, and keeps its own mode.
        """
        self._check_mask_given(action_mask)
        arrays = self.actor_spaces.convert_observation(obs, action_mask)
        states = None if state is None or not self.state_size else _convert_state_argument(state).reshape(1, -1)
        actions, next_states = self._compute_actions(arrays, states, 1, deterministic)
        return self.spaces.unbatch_actions(actions)[0], None if next_states is None else next_states[0]

    def act_batch(
        self, observations: Any, states: Any = None, *, deterministic: bool = True, action_mask: Any = None
    ) -> tuple[Any, Any]:
        """`act`, for a batch. Return the actions, as a Gymnasium vector env takes them, and the next states.

        Args:
            observations: An array or tensor with a leading batch axis, or a dict or tuple of them for a nested space.
            states: [batch, state_size], or None for all zeros. Set a row to zero when its episode starts.
            deterministic: Whether to take the most likely or greedy actions.
            action_mask: One mask per observation, such as a vector env's `info["action_mask"]`.

        For tensors the results are tensors on the same device, and otherwise NumPy arrays.
        """
        self._check_mask_given(action_mask)
        spaces = self.actor_spaces
        arrays = spaces.convert_observation_batch(observations, action_mask)
        batch_size = len(next(iter(arrays.values())))
        states = None if states is None or not self.state_size else _convert_state_argument(states)
        actions, next_states = self._compute_actions(arrays, states, batch_size, deterministic)

        device = _find_tensor_device(observations)
        if device is None:
            leaves: dict[Any, Any] = {
                part.path: actions[part.name].astype(part.space.dtype, copy=False) for part in spaces.action_parts
            }
            return nest_values(spaces.action, leaves), next_states
        leaves = {part.path: torch.from_numpy(actions[part.name]).to(device) for part in spaces.action_parts}
        next_state_tensor = None if next_states is None else torch.from_numpy(next_states).to(device)
        return nest_values(spaces.action, leaves), next_state_tensor

    def _check_mask_given(self, action_mask: Any) -> None:
        if action_mask is None and self.spaces.mask_in_info:
            raise UsageError('This policy was trained with action masks. Pass action_mask=info["action_mask"].')

    def _compute_actions(
        self, obs: Arrays, states: np.ndarray | None, batch_size: int, deterministic: bool
    ) -> tuple[Arrays, np.ndarray | None]:
        """The implementation of `act` and `act_batch`. It owns the arrays in `obs`, and returns new ones."""
        for name, rows in obs.items():
            _check_finite(rows, "observation", name)
        states = self._convert_states(states, batch_size)
        return self._runners.compute_actions(self, obs, states, bool(deterministic))

    def _convert_states(self, states: np.ndarray | None, batch_size: int) -> np.ndarray:
        if states is None:
            return np.zeros((batch_size, self.state_size), np.float32)
        if states.shape != (batch_size, self.state_size):
            raise UsageError(
                f"The state has shape {states.shape}, and ({batch_size}, {self.state_size}) is expected: "
                f"{self.state_size} values per observation. Pass the state that the previous call returned, or None."
            )
        states = np.array(states, np.float32, order="C")
        _check_finite(states, "argument", "state")
        return states

    @override
    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_runners": _RunnerCache()}


class _ActionRunner:
    """The arrays for acting on batches of one size, and the function that connects them.

    For a few rows, the Python code of the modules takes as long as their arithmetic. So a runner with a `snapshot` is
    reused, and from its second call on replays a `Tape`, which makes `act` 1.5 times as fast, and a batch of 1,024
    1.15 times. The tape refers to the policy's own tensors, so it sees their current values. Any other change differs
    from `snapshot`.
    """

    def __init__(
        self, policy: Policy, obs: Arrays, states: np.ndarray, deterministic: bool, snapshot: ModuleSnapshot | None
    ) -> None:
        spaces, batch_size = policy.spaces, len(states)
        self.policy, self.obs, self.states, self.snapshot = policy, obs, states, snapshot
        self.action = np.empty((batch_size, spaces.action_size), np.float32)
        self.env_action = {part.name: np.empty((batch_size, *part.shape), part.dtype) for part in spaces.action_parts}
        self.write_actions = policy.make_action_function(obs, states, self.action, self.env_action, deterministic)
        self.tape: Tape | None = None
        self.is_traceable = snapshot is not None and is_traceable(policy)

    def compute_actions(self) -> tuple[Arrays, np.ndarray | None]:
        """Act on the arrays that the constructor was given."""
        if len(self.states):  # a user's encoder need not handle an empty batch
            with torch.inference_mode():
                call_in_evaluation_mode(self.policy, self.write_actions)
        return self._copy_results()

    def recompute_actions(self, obs: Arrays, states: np.ndarray) -> tuple[Arrays, np.ndarray | None]:
        """Act on new inputs. The policy must still match `snapshot`."""
        for name, rows in obs.items():
            self.obs[name][:] = rows
        self.states[:] = states
        if not self.is_traceable:
            return self.compute_actions()
        with torch.inference_mode():
            if self.tape is None:
                self.tape = Tape(self.write_actions, self.policy)
                call_in_evaluation_mode(self.policy, self.tape)
            else:
                self.tape()
        return self._copy_results()

    def _copy_results(self) -> tuple[Arrays, np.ndarray | None]:
        _check_finite(self.action, "policy's output", "action")
        actions = {name: rows.copy() for name, rows in self.env_action.items()}
        return actions, self.states.copy() if self.policy.state_size else None


class _RunnerCache:
    """Keeps a runner once a batch size repeats, for as long as the policy is unchanged."""

    def __init__(self) -> None:
        self._runners: dict[tuple[bool, bool, bool], _ActionRunner] = {}
        self._last_batch_size = 0

    def compute_actions(
        self, policy: Policy, obs: Arrays, states: np.ndarray, deterministic: bool
    ) -> tuple[Arrays, np.ndarray | None]:
        batch_size, key = len(states), (deterministic, MASK in obs, torch.is_autocast_enabled("cpu"))
        is_repeated, self._last_batch_size = batch_size == self._last_batch_size, batch_size
        if not (is_repeated and 0 < batch_size <= _MAX_REPLAYED_BATCH_SIZE):
            return _ActionRunner(policy, obs, states, deterministic, snapshot=None).compute_actions()
        runner = self._runners.pop(key, None)  # while it is out of the dict, no other thread can use it
        if runner and len(runner.states) == batch_size and runner.snapshot and runner.snapshot.is_current():
            results = runner.recompute_actions(obs, states)
        elif sum(rows.nbytes for rows in obs.values()) > _MAX_REPLAYED_OBS_BYTES:
            return _ActionRunner(policy, obs, states, deterministic, snapshot=None).compute_actions()
        else:
            runner = _ActionRunner(policy, obs, states, deterministic, ModuleSnapshot(policy))
            results = runner.compute_actions()
        self._runners[key] = runner
        return results


def _is_spaces_or_model(name: str, value: Any) -> bool:
    return isinstance(value, Spaces | Model) or (name == "model" and value is None)


def _convert_state_argument(state: Any) -> np.ndarray:
    try:
        return convert_to_array(state)
    except ValueError:
        raise UsageError(
            "The state has rows of different lengths. For an episode's start, use a row of zeros in place of None."
        ) from None


def _check_finite(rows: np.ndarray, role: str, name: str) -> None:
    if rows.dtype.kind == "f" and np.count_nonzero(is_finite := np.isfinite(rows)) < rows.size:
        location = f" in row {np.argwhere(~is_finite)[0, 0]}" if len(rows) > 1 else ""
        raise NonFiniteError(f"The {role} {name!r} is not finite{location}.")


def _find_tensor_device(value: Any) -> torch.device | None:
    """Return the device of the first tensor in nested dicts and tuples, or None if there is no tensor."""
    if isinstance(value, np.ndarray):
        return None
    if isinstance(value, Tensor):
        return value.device
    if isinstance(value, Mapping | tuple):
        children = value.values() if isinstance(value, Mapping) else value
        return next(filter(None, map(_find_tensor_device, children)), None)
    return None
