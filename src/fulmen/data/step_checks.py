"""Finding values in collected steps that nothing may learn from."""

import numpy as np
import torch
from torch import Tensor

from fulmen.buffers.steps import StepArrays, Steps
from fulmen.errors import NonFiniteError, UsageError
from fulmen.spaces import MASK, Spaces
from fulmen.spaces.parts import describe_space


def check_steps_finite(arrays: StepArrays, previous_step_count: int, env_name: str | None = None) -> None:
    """Raise a `NonFiniteError` for the earliest NaN or infinity, which is the cause of any later ones."""
    fields = [*arrays.obs.items(), ("action", arrays.action), *arrays.next_obs.items(), ("reward", arrays.reward)]
    occurrences = []
    for order_in_step, (name, values) in enumerate(fields):
        if values.dtype.kind != "f" or np.count_nonzero(np.isfinite(values)) == values.size:
            continue
        if values is arrays.action:
            label = "policy's action"
        else:
            label = "reward" if values is arrays.reward else f"observation {name!r}"
        index = tuple(np.argwhere(~np.isfinite(values))[0])
        occurrences.append((index[0], order_in_step, f"The {label} is not finite ({values[index]}) in env {index[1]}"))
    if occurrences:
        step, _, message = min(occurrences)
        owner = f" of {env_name}" if env_name else ""
        raise NonFiniteError(f"{message}{owner}, at its step {previous_step_count + step + 1:,}.")


class BatchedStepChecker:
    """Checks what a host env's adapter checks in each step, with one read from the device for a whole record."""

    def __init__(self, env_name: str, spaces: Spaces, device: torch.device) -> None:
        self._env_name, self._device = env_name, device
        self._discrete_parts = {part.name: part for part in spaces.observed_parts if not part.is_box}
        self._bounds = {
            name: [torch.from_numpy(bound).to(device).view(part.shape) for bound in (part.low, part.high)]
            for name, part in self._discrete_parts.items()
        }
        self._choice_counts = spaces.masks.choice_counts.tolist() if spaces.masks else []

    def clamp_observation(self, obs: dict[str, Tensor]) -> dict[str, Tensor]:
        """An index out of range would abort the process, or the CUDA context, before `check_steps` can report it."""
        return obs | {name: obs[name].clamp(low, high) for name, (low, high) in self._bounds.items()}

    def complete_final_mask(self, obs: dict[str, Tensor]) -> dict[str, Tensor]:
        """An episode's last mask may allow no value of an action element. It then allows all."""
        if not self._choice_counts:
            return obs
        masks = [mask | ~mask.any(-1, keepdim=True) for mask in obs[MASK].split(self._choice_counts, -1)]
        return obs | {MASK: torch.cat(masks, -1)}

    def check_steps(self, steps: Steps, previous_step_count: int) -> None:
        if self._device.type != "cpu" and not self.compute_fault_flag(steps):
            return
        check_steps_finite(steps.arrays, previous_step_count, self._env_name)
        for description, is_invalid in self._find_invalid_rows(steps):
            if is_invalid.any():
                step, env = is_invalid.nonzero()[0].tolist()
                raise UsageError(
                    f"In env {env} of {self._env_name}, at its step {previous_step_count + step + 1:,}, {description}."
                )

    def compute_fault_flag(self, steps: Steps) -> Tensor:
        """Return a scalar that is true if `check_steps` may find a fault. A NaN or an infinity survives a sum."""
        fields = [*steps.obs.values(), *steps.next_obs.values(), steps.action, steps.reward]
        total = torch.stack([values.sum(dtype=torch.float32) for values in fields if values.is_floating_point()]).sum()
        return torch.stack([~total.isfinite(), *(rows.any() for _, rows in self._find_invalid_rows(steps))]).any()

    def _find_invalid_rows(self, steps: Steps) -> list[tuple[str, Tensor]]:
        """Return each possible fault's description, and where it occurs as [steps, envs]."""
        faults = []
        for name, (low, high) in self._bounds.items():
            description = f"the observation {name!r} is outside its space, "
            for values in (steps.next_obs[name], steps.obs[name]):
                is_outside = ((values < low) | (values > high)).view(*steps.reward.shape, -1).any(-1)
                faults.append((description + describe_space(self._discrete_parts[name].space), is_outside))
        for mask in steps.obs[MASK].split(self._choice_counts, -1) if self._choice_counts else ():
            description = "the action_mask allows no action. End the episode there, or allow one that does nothing"
            faults.append((description, ~(mask.any(-1) | steps.skipped)))
        return faults
