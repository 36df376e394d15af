"""The names under which robot simulators give the actor's and the critic's observations."""

from typing import NamedTuple

from fulmen.spaces.layout import Spaces


class ObservationGroups(NamedTuple):
    """Two top-level keys of a Dict observation."""

    actor: str
    critic: str


_CONVENTIONS = (
    ObservationGroups("policy", "critic"),  # Isaac Lab
    ObservationGroups("actor", "critic"),  # mjlab
    ObservationGroups("state", "privileged_state"),  # MuJoCo Playground
)


def find_observation_groups(spaces: Spaces) -> ObservationGroups | None:
    """Return the first convention whose two groups are both among the observed parts, or None."""
    top_level_keys = {part.path[0] for part in spaces.observed_parts if part.path}
    return next((groups for groups in _CONVENTIONS if top_level_keys.issuperset(groups)), None)
