"""`init_from=`: a new run that starts from another run's weights and normalisers."""

from torch import Tensor

from fulmen.algorithms.base import Algorithm
from fulmen.algorithms.compatibility import check_same_images, check_same_parts, has_reward_normalizer
from fulmen.config.placeholders import check_config_importable
from fulmen.config.tree import Config
from fulmen.config.trust import open_config
from fulmen.env_references import resolve_references
from fulmen.errors import UsageError
from fulmen.nn.model import FORMAT_1_MODEL_SETTINGS
from fulmen.runtime.checkpoint import find_checkpoint, read_checkpoint
from fulmen.runtime.metadata import CheckpointMetadata
from fulmen.runtime.migrations import migrate_config
from fulmen.runtime.trust import check_policy_trusted
from fulmen.spaces import Spaces

_BUFFERS_SINCE_FORMAT_2 = ("frozen", "variance_epsilon", "value_transform")  # their modules supply defaults
# These change what the weights compute without changing their shapes.
_MODEL_KEYS_THAT_MUST_MATCH = ("activation", "memory", "normalize_obs", "layer_norm")


class WarmStart:
    """The checkpoint that `init_from` names."""

    def __init__(self, path: str) -> None:
        checkpoint = read_checkpoint(find_checkpoint(path))
        self._override = f"init_from={path}"
        self._weights: dict[str, Tensor] = checkpoint["state_dict"]
        self._metadata = CheckpointMetadata.from_checkpoint(checkpoint)
        self._model_settings: Config = FORMAT_1_MODEL_SETTINGS | self._metadata.policy_parameters["model"]

    @property
    def normalizes_rewards(self) -> bool:
        return has_reward_normalizer(self._weights)

    def get_inherited_settings(self, explicit: Config) -> Config:
        """Return the `model` section of the source run, and its `env` section unless `explicit` names an env."""
        is_trusted, model = explicit.get("trust") is True, self._model_settings
        if explicit["model"].get("encoder"):  # the user names the code, so the run needs no trust for it
            model = model | {"encoder": None}
        elif model["encoder"]:
            check_config_importable({"model": model})
            check_policy_trusted(self._metadata.policy_parameters, is_trusted)
            model = resolve_references(model)
        saved = self._metadata.config
        if saved is None or explicit["env"].get("id"):
            return {"model": model}
        env = {key: value for key, value in migrate_config(saved)["env"].items() if key != "num_envs"}
        return {"model": model} | open_config(saved, {"env": env}, is_trusted)

    def load_weights(self, algorithm: Algorithm) -> None:
        """Load the whole policy, and those critics and target networks that `algorithm` also has."""
        self._check_policy(algorithm)
        self._check_shapes(algorithm.state_dict())
        algorithm.load_state_dict(self._weights, strict=False)
        algorithm.mark_warm_start()

    def _check_policy(self, algorithm: Algorithm) -> None:
        policy, saved = algorithm.policy, self._metadata.policy_parameters
        Spaces.from_dict(saved["spaces"]).check_interchangeable(policy.spaces, f"For {self._override}, the env")
        if saved["kind"] != policy.get_constructor_parameters()["kind"]:
            raise UsageError(f"{self._override} holds a {self._metadata.algorithm_name} policy. Choose that algo too.")
        for key in _MODEL_KEYS_THAT_MUST_MATCH:
            if (value := self._model_settings[key]) != getattr(policy.model, key):
                raise UsageError(
                    f"{self._override} has model.{key}={value}, but this run has {getattr(policy.model, key)}."
                )
        check_same_parts(policy, saved["model"])
        check_same_images(policy, saved["model"])

    def _check_shapes(self, new_weights: dict[str, Tensor]) -> None:
        for name in sorted(self._weights.keys() | new_weights.keys()):
            if name not in self._weights and name.rpartition(".")[2] in _BUFFERS_SINCE_FORMAT_2:
                continue
            is_required = name.startswith("policy.") or (name in self._weights and name in new_weights)
            saved_shape, new_shape = _format_shape(self._weights.get(name)), _format_shape(new_weights.get(name))
            if is_required and saved_shape != new_shape:
                raise UsageError(
                    f"{self._override} does not fit: {name} is {saved_shape} in the checkpoint and {new_shape} in this "
                    f"run. Use the network settings of that {self._metadata.algorithm_name} run."
                )


def _format_shape(tensor: Tensor | None) -> str:
    return "missing" if tensor is None else str(list(tensor.shape))
