"""Loading checkpoints that were trained with other defaults."""

import dataclasses
import logging
from typing import Any

from torch import Tensor, nn

from fulmen.errors import UsageError
from fulmen.nn.encoders import FlatEncoder, ImageEncoder
from fulmen.nn.images import is_image
from fulmen.nn.model import FORMAT_1_MODEL_SETTINGS
from fulmen.nn.policy import Policy

log = logging.getLogger(__name__)


def has_reward_normalizer(state_dict: dict[str, Any]) -> bool:
    return "return_moments.packed" in state_dict


def check_same_parts(policy: Policy, saved_model: dict[str, Any]) -> None:
    """Refuse weights that read other observation parts than `policy` does, even if their shapes are equal."""
    for setting_name in ("actor_keys", "critic_keys"):
        saved_keys, keys = list(saved_model.get(setting_name, ())), list(getattr(policy.model, setting_name))
        saved_spaces, spaces = (
            policy.spaces.select_parts(item, f"model.{setting_name}") for item in (saved_keys, keys)
        )
        if [part.name for part in spaces.input_parts] != [part.name for part in saved_spaces.input_parts]:
            raise UsageError(
                f"The checkpoint was trained with model.{setting_name}=[{','.join(saved_keys)}], and this run has "
                f"[{','.join(keys)}]. Use the checkpoint's value."
            )


def check_same_images(policy: Policy, saved_model: dict[str, Any]) -> None:
    """Refuse weights that read an observation part with another kind of encoder than `policy` does."""
    saved, spaces = (FORMAT_1_MODEL_SETTINGS | saved_model)["image_detection"], policy.spaces
    if policy.model.encoder and not saved_model["normalize_obs"]:
        return  # a user's encoder then gets the same tensors under every setting
    for part in spaces.input_parts:
        if is_image(part, spaces.frame_stack, saved) != policy.model.is_image(part, spaces):
            raise UsageError(
                f"The checkpoint was trained with model.image_detection={saved}, which encodes the observation "
                f'{part.name!r} differently. Use that setting: in Python, fulmen.Model(image_detection="{saved}").'
            )


def remove_unsaved_obs_normalizer(root: nn.Module, policy: Policy, state_dict: dict[str, Tensor]) -> None:
    """The normaliser is on by default, but a run that was trained without it must resume without it."""
    if policy.normalizer is not None and "policy.normalizer.packed" not in state_dict:
        log.info("The checkpoint was trained with model.normalize_obs=false, and resumes with that setting.")
        policy.normalizer, policy.model = None, dataclasses.replace(policy.model, normalize_obs=False)
        for module in root.modules():
            if isinstance(module, FlatEncoder | ImageEncoder):
                module.normalized = False
