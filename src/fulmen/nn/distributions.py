"""Distributions over actions, as plain tensor code that traces into one graph."""

import math
from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor, nn

from fulmen.compilation.traceable import traceable
from fulmen.spaces import Spaces

MASKED_LOGIT = -1e30
"""The logit or Q-value of a masked action. It is finite, so that `p * log(p)` is 0 and not NaN."""

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Categorical(NamedTuple):
    """One independent categorical distribution per action element. `logits` is [batch, elements, choices]."""

    logits: Tensor

    def sample(self) -> Tensor:
        """The Gumbel-max trick. The clamp keeps the noise finite, so that a masked action is never sampled."""
        negative_gumbel = torch.rand_like(self.logits).clamp_(min=1e-20).log_().neg_().log_()
        return (self.logits - negative_gumbel).argmax(2).float()

    def mode(self) -> Tensor:
        return self.logits.argmax(2).float()

    def assess(self, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-probability of `action` and the entropy, both [batch]."""
        log_probs = self.logits.log_softmax(2)
        action_log_probs = log_probs.gather(2, action.long().unsqueeze(2))
        return action_log_probs.sum((1, 2)), -(log_probs.exp() * log_probs).sum((1, 2))


class Gaussian(NamedTuple):
    """A diagonal Gaussian. `mean` is [batch, elements], and `log_std` broadcasts to it."""

    mean: Tensor
    log_std: Tensor

    def sample(self) -> Tensor:
        return torch.addcmul(self.mean, self.log_std.exp(), torch.randn_like(self.mean))

    def mode(self) -> Tensor:
        return self.mean

    def assess(self, action: Tensor) -> tuple[Tensor, Tensor]:
        log_normalizer = self.log_std.sum(-1) + LOG_SQRT_2PI * action.shape[1]
        z_score = (action - self.mean) / self.log_std.exp()
        log_prob = torch.add(-log_normalizer, (z_score * z_score).sum(1), alpha=-0.5)
        return log_prob, (log_normalizer + 0.5 * action.shape[1]).expand_as(log_prob)


class Joint(NamedTuple):
    """Discrete elements and then Box elements, all independent."""

    discrete: Categorical
    box: Gaussian

    def sample(self) -> Tensor:
        return torch.cat([self.discrete.sample(), self.box.sample()], dim=1)

    def mode(self) -> Tensor:
        return torch.cat([self.discrete.mode(), self.box.mode()], dim=1)

    def assess(self, action: Tensor) -> tuple[Tensor, Tensor]:
        discrete_count = self.discrete.logits.shape[1]
        discrete_log_prob, discrete_entropy = self.discrete.assess(action[:, :discrete_count])
        box_log_prob, box_entropy = self.box.assess(action[:, discrete_count:])
        return discrete_log_prob + box_log_prob, discrete_entropy + box_entropy


type Distribution = Categorical | Gaussian | Joint


@traceable
class DistributionHead(nn.Module):
    """Converts a network's outputs [batch, size] to a distribution over any action space: logits first, then means."""

    columns: Tensor
    padding: Tensor

    def __init__(self, spaces: Spaces, log_std_init: float) -> None:
        super().__init__()
        choice_counts = np.concatenate([part.choice_counts for part in spaces.action_parts])
        self.logit_count, self.max_choice_count = int(choice_counts.sum()), int(choice_counts.max(initial=0))
        self.is_ragged = bool((choice_counts != self.max_choice_count).any())
        self.box_size = sum(part.size for part in spaces.action_parts if part.is_box)
        self.size = self.logit_count + self.box_size
        if self.box_size:
            self.log_std = nn.Parameter(torch.full((self.box_size,), log_std_init))
        if self.is_ragged:  # pad each element's logits to `max_choice_count`
            padding = np.arange(self.max_choice_count) >= choice_counts[:, None]
            offsets = np.cumsum(choice_counts) - choice_counts
            columns = np.where(padding, 0, offsets[:, None] + np.arange(self.max_choice_count))
            self.register_buffer("columns", torch.from_numpy(columns), persistent=False)
            self.register_buffer("padding", torch.from_numpy(padding), persistent=False)

    @override
    def forward(self, outputs: Tensor, mask: Tensor | None) -> Distribution:
        if not self.box_size:
            return self._make_categorical(outputs, mask)
        if not self.logit_count:
            return Gaussian(outputs, self.log_std)
        logits, mean = outputs.split([self.logit_count, self.box_size], dim=1)
        return Joint(self._make_categorical(logits, mask), Gaussian(mean, self.log_std))

    def _make_categorical(self, logits: Tensor, mask: Tensor | None) -> Categorical:
        if mask is not None:
            logits = torch.where(mask, logits, MASKED_LOGIT)
        if self.is_ragged:
            return Categorical(logits[:, self.columns].masked_fill(self.padding, MASKED_LOGIT))
        return Categorical(logits.reshape(-1, self.logit_count // self.max_choice_count, self.max_choice_count))
