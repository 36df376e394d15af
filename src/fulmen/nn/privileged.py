"""Detecting an actor that reads the observations which a simulator intends for the critic."""

import logging

from fulmen.nn.policy import Policy
from fulmen.spaces.groups import find_observation_groups

log = logging.getLogger(__name__)


def warn_if_actor_is_privileged(policy: Policy) -> None:
    """Any value of `model.actor_keys` is a deliberate choice, and gets no warning."""
    groups = find_observation_groups(policy.spaces)
    if groups is None or policy.model.actor_keys:
        return
    if policy.can_select_parts:
        fix = f"model.actor_keys={groups.actor} model.critic_keys={groups.critic}"
    else:
        fix = f"env.obs_keys={groups.actor}"
    log.warning(
        f"The actor reads the observation {groups.critic!r} too, so the trained policy will need it. "
        f"If that input is privileged, pass {fix}."
    )
