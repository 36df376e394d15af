"""The architecture of an algorithm's networks."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from torch import nn

from fulmen.import_paths import describe_callable, make_partial
from fulmen.nn import images
from fulmen.nn.layers import MLP
from fulmen.settings import AnyCase, Finite, Names, OneOrMore, PositiveCount, validate_fields
from fulmen.spaces import LeafSpec, Spaces
from fulmen.spaces.groups import find_observation_groups

FORMAT_1_MODEL_SETTINGS: dict[str, Any] = {
    "image_detection": "uint8",
    "layer_norm": False,
    "actor_keys": [],
    "critic_keys": [],
}
"""The values that a saved run used for the settings that it does not record."""
_AUTO_KEYS = ("auto",)


@validate_fields
@dataclasses.dataclass(frozen=True)
class Model:
    """The `model.*` settings. None leaves the choice to the algorithm.

    Attributes:
        hidden_sizes: The size of each hidden layer, after the encoder and the memory.
        activation: The activation function of the hidden layers.
        normalize_obs: Whether to standardise Box observations with their running mean and variance.
        memory: The recurrent cell between the encoder and the hidden layers.
        memory_size: The size of that cell's output.
        encoder: Makes an `nn.Module` from a batch of observations to [batch, features]. If it has a parameter
            `observation_space`, it is given the space.
        log_std_init: The initial log standard deviation of an `ActorCritic`'s Box actions.
        image_detection: The observation parts that get a CNN: images of any dtype ("auto"), every uint8 array with
            two axes of length 4 or more ("uint8"), or none.
        layer_norm: Whether to apply layer normalisation before the activation of each hidden layer, the built-in
            CNN's included. The memory and a custom `encoder` get none.
        actor_keys: The observation parts that the actor reads, by dotted name or by a parent's name. By default, all.
            "auto" is the actor's group if the observation has the groups of a known simulator, and otherwise all.
        critic_keys: The same for the critic. `Policy.act` does not need a part that only the critic reads.
    """

    hidden_sizes: Annotated[tuple[PositiveCount, ...], OneOrMore] | None = None
    activation: Annotated[Literal["tanh", "relu", "elu", "silu", "gelu"], AnyCase] | None = None
    normalize_obs: bool = True
    memory: Annotated[Literal["none", "lstm", "gru"], AnyCase] | None = None
    memory_size: PositiveCount = 64
    encoder: Callable[..., Any] | None = None
    log_std_init: Finite = 0.0
    image_detection: Annotated[Literal["auto", "uint8", "none"], AnyCase] = "auto"
    layer_norm: bool = False
    actor_keys: Names = ()
    critic_keys: Names = ()

    def is_image(self, part: LeafSpec, spaces: Spaces) -> bool:
        return images.is_image(part, spaces.frame_stack, self.image_detection)

    def apply_defaults(
        self, spaces: Spaces, hidden_sizes: tuple[int, ...], activation: str, memory: str = "none"
    ) -> Self:
        """Return a copy with these values in place of None, and with the keys that "auto" stands for.

        The CNN ends in a wide layer, so images get no more.
        """
        if self.encoder is None and all(self.is_image(part, spaces) for part in spaces.input_parts):
            hidden_sizes = ()
        defaults: dict[str, Any] = {"hidden_sizes": hidden_sizes, "activation": activation, "memory": memory}
        missing = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        groups = find_observation_groups(spaces)
        if self.actor_keys == _AUTO_KEYS:
            missing["actor_keys"] = (groups.actor,) if groups else ()
        if self.critic_keys == _AUTO_KEYS:
            missing["critic_keys"] = (groups.critic,) if groups else ()
        return dataclasses.replace(self, **missing) if missing else self

    def select_actor_spaces(self, spaces: Spaces) -> Spaces:
        """Return `spaces` with only the observation parts that the actor reads."""
        return spaces.select_parts(self.actor_keys, "model.actor_keys")

    def select_critic_spaces(self, spaces: Spaces) -> Spaces:
        """Return `spaces` with only the observation parts that the critic reads."""
        return spaces.select_parts(self.critic_keys, "model.critic_keys")

    def make_mlp(self, input_size: int, output_size: int, layer: Callable[[int, int], nn.Module] = nn.Linear) -> MLP:
        """Return an MLP with this model's `hidden_sizes`, `activation` and `layer_norm`."""
        sizes = [input_size, *(self.hidden_sizes or ()), output_size]
        return MLP(sizes, self.activation, layer, layer_norm=self.layer_norm)

    def to_dict(self) -> dict[str, Any]:
        """Return plain data, in which `encoder` is an import path with its arguments."""
        encoder = describe_callable(self.encoder) if self.encoder else None
        lists = {name: list(getattr(self, name) or ()) for name in ("hidden_sizes", "actor_keys", "critic_keys")}
        return {**vars(self), **lists, "encoder": encoder}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. It imports the encoder that `data` names, so check its trust first."""
        encoder = make_partial(data["encoder"]) if data["encoder"] else None
        return cls(**{**FORMAT_1_MODEL_SETTINGS, **data, "encoder": encoder})
