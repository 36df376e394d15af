"""The support of a categorical value distribution: choosing it from the returns, and changing it during training."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fulmen.buffers.steps import Steps
from fulmen.functional.returns import compute_return_range
from fulmen.functional.targets import project_distribution
from fulmen.nn.layers import NoisyLinear
from fulmen.nn.normalizer import Obs
from fulmen.nn.q_policy import QNetwork
from fulmen.runtime.ranks import Ranks

_MARGIN = 1.0  # on each side, as a fraction of the width of the returns seen
_MAX_HISTORY_STEPS = 10_000
_EMPTY_ATOM_LOGIT = -8.0  # relative to the nearest old atom: negligible mass, which gradients can still raise
_CALIBRATION_ITERATIONS = 100
_LABEL_SMOOTHING = 1e-3  # without it, the fit drives the logits of empty atoms too low for training to recover


class ReturnRange:
    """The lowest and highest discounted return so far, over all ranks. Returns continue across time limits."""

    def __init__(self, ranks: Ranks, collector_count: int) -> None:
        self.ranks = ranks
        # Per collector, chunks of [reward and terminated, steps, envs] whose returns are not final yet.
        self._history: list[list[Tensor]] = [[] for _ in range(collector_count)]
        self._extremes = np.array([[np.inf, np.inf], [-np.inf, -np.inf]])
        """Minima and maxima: of the returns seen, and of the returns that the rewards seen could add up to."""

    @property
    def low(self) -> float:
        return float(self._extremes[0, 0])

    @property
    def high(self) -> float:
        return float(self._extremes[1, 0])

    def add_steps(self, steps: Steps, collector_index: int) -> None:
        self._history[collector_index].append(torch.stack([steps.reward, steps.terminated]))

    def has_first_variation(self, steps: Steps) -> bool:
        """Whether all merged returns are equal and the rewards of `steps` differ. A collective until then."""
        if self.low < self.high:
            return False
        return self.ranks.reduce_any(bool((steps.reward != self.low).any()))[0]

    def merge_pending(self, gamma: float) -> None:
        """A collective: all ranks must call it at the same step."""
        horizon = 1 / max(1 - gamma, 1e-9)
        for chunks in filter(None, self._history):
            history = _concatenate_chunks(chunks)
            reward, terminated = history[0].double(), history[1].bool()
            bounds = torch.stack([reward, reward.where(terminated, horizon * reward)]).aminmax()
            extremes = torch.stack([compute_return_range(reward, terminated, gamma), torch.stack(bounds)], dim=1)
            self._include_extremes(extremes.numpy(force=True))
            chunks[:] = [history[:, -min(round(5 * horizon), _MAX_HISTORY_STEPS) :]]
        for rank_extremes in self.ranks.gather_tensors(torch.from_numpy(self._extremes)).numpy():
            self._include_extremes(rank_extremes)

    def include_range(self, low: float, high: float) -> None:
        """Count the support of loaded weights as seen, so that it never shrinks."""
        self._include_extremes(np.array([[low], [high]]))

    def _include_extremes(self, extremes: np.ndarray) -> None:
        np.minimum(self._extremes[0], extremes[0], out=self._extremes[0])
        np.maximum(self._extremes[1], extremes[1], out=self._extremes[1])

    def is_within_range(self, low: float, high: float) -> bool:
        tolerance = 1e-4 * (high - low)
        return low - tolerance <= self.low and self.high <= high + tolerance

    def propose_support(self) -> tuple[float, float]:
        """The returns seen, with a margin for a better policy's, but no more than the rewards can add up to."""
        if self.low == self.high:
            radius = abs(self.low) or 1.0
            return self.low - radius, self.high + radius
        margin = _MARGIN * (self.high - self.low)
        lowest_possible, highest_possible = self._extremes[:, 1].tolist()
        return max(self.low - margin, lowest_possible), min(self.high + margin, highest_possible)

    def needs_new_support(self, low: float, high: float) -> bool:
        """Whether returns fall outside this support, or it was chosen before they varied and is far too wide."""
        proposed_low, proposed_high = self.propose_support()
        return not self.is_within_range(low, high) or proposed_high - proposed_low < 0.25 * (high - low)

    def state_dict(self) -> dict[str, Any]:
        history = [[_concatenate_chunks(chunks).numpy(force=True)] if chunks else [] for chunks in self._history]
        return {"history": history, "extremes": self._extremes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._extremes = state["extremes"]
        if len(state["history"]) == len(self._history):  # a resumed run may have another number of actors
            self._history = [[torch.from_numpy(chunk) for chunk in chunks] for chunks in state["history"]]


def _concatenate_chunks(chunks: list[Tensor]) -> Tensor:
    """Only the first chunk can be on another device than the steps: a checkpoint's is on the host."""
    return torch.cat([chunks[0].to(chunks[-1].device), *chunks[1:]], dim=1)


@torch.no_grad()
def change_support(network: QNetwork, old: Tensor, new: Tensor, batches: list[Obs], ranks: Ranks) -> None:
    """Rewrite the output layer so that it predicts on the support `new` what it predicted on `old`.

    Interpolating the logits is accurate to about one atom. With `batches` of normalised observations, the layer is
    then fitted to the projection of its earlier predictions, which has the same mean.
    """
    layer: Any = network.layers.layers[-1]
    features = [network.layers.compute_hidden(network.encoder(obs)) for obs in batches]
    old_logits = [network.combine_outputs(layer(rows)) for rows in features]

    interpolation = project_distribution(old, new[:, None], torch.ones_like(new)[:, None])  # [new atom, old atom]
    parameters = [layer.weight, layer.bias]
    parameters += [layer.weight_sigma, layer.bias_sigma] if isinstance(layer, NoisyLinear) else []
    for parameter in parameters:
        parameter.copy_((interpolation @ parameter.view(-1, len(old), parameter[0].numel())).view_as(parameter))
    spacing = new[1] - new[0]
    is_empty = (new <= old[0] - spacing) | (new >= old[-1] + spacing)
    # A dueling head subtracts the advantages' mean, so there this shifts the logits once, through the value row.
    layer.bias.view(-1, len(old)).add_(_EMPTY_ATOM_LOGIT * is_empty)

    if batches:
        probabilities = torch.cat(old_logits).flatten(0, 1).softmax(1)
        target = project_distribution(new, old.expand_as(probabilities), probabilities)
        _fit_output_layer(network, torch.cat(features), target, ranks)


def _fit_output_layer(network: QNetwork, features: Tensor, target: Tensor, ranks: Ranks) -> None:
    """Minimise the cross-entropy plus the squared error of the mean, in atoms. All ranks take the same steps."""
    layer: Any = network.layers.layers[-1]
    weights = torch.cat([layer.weight, layer.bias[:, None]], dim=1).requires_grad_()
    inputs = functional.pad(features, (0, 1), value=1.0)
    positions = torch.arange(target.shape[1]).to(target)
    optimizer = torch.optim.LBFGS(
        [weights], max_iter=_CALIBRATION_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        logits = network.combine_outputs(inputs @ weights.T).flatten(0, 1)
        mean_error = (logits.softmax(1) - target) @ positions
        loss = functional.cross_entropy(logits, target, label_smoothing=_LABEL_SMOOTHING) + mean_error.square().mean()
        weights.grad = ranks.reduce_mean(torch.autograd.grad(loss, weights)[0])
        return ranks.reduce_mean(loss.detach())

    optimizer.step(compute_loss)
    layer.weight.copy_(weights[:, :-1])
    layer.bias.copy_(weights[:, -1])
