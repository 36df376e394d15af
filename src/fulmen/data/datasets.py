"""The IterableDatasets. Each item is one iteration's experience, collected when Lightning asks for it."""

import abc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, override

from torch.utils.data import IterableDataset

from fulmen.buffers.rollout import RolloutBuffer
from fulmen.buffers.steps import Steps
from fulmen.context import RunContext
from fulmen.protocol import Rollout
from fulmen.runtime.lightning import ENDLESS


class CollectedSteps(NamedTuple):
    steps: Steps
    collector_index: int = 0
    """The collector that `steps` came from. Each has envs of its own."""


class ExperienceDataset[Item](IterableDataset[Item]):
    """`collect_steps` returns the next steps, and advances the clock."""

    def __init__(self, collect_steps: Callable[[], CollectedSteps], context: RunContext) -> None:
        self.collect_steps, self.context = collect_steps, context

    def __len__(self) -> int:
        return ENDLESS

    @override
    def __iter__(self) -> Iterator[Item]:
        while True:
            self.context.begin_iteration()
            yield self.make_item()

    @abc.abstractmethod
    def make_item(self) -> Item: ...

    def get_rank_state(self) -> dict[str, Any]:
        """Under the name `state_dict`, Lightning would save rank 0's state for all ranks."""
        return {}

    def load_rank_state(self, state: dict[str, Any]) -> None:
        pass


class RolloutDataset(ExperienceDataset[Rollout]):
    def __init__(
        self, collect_steps: Callable[[], CollectedSteps], context: RunContext, buffer: RolloutBuffer, may_skip: bool
    ) -> None:
        super().__init__(collect_steps, context)
        self.buffer, self.may_skip = buffer, may_skip

    @override
    def make_item(self) -> Rollout:
        steps, collector_index = self.collect_steps()
        return Rollout(steps, self.buffer, collector_index, self.may_skip)


class EvaluationDataset(IterableDataset[Callable[[], dict[str, float] | None]]):
    """One item: a function that plays the episodes. Lightning's sanity check gets it too, and does not call it."""

    def __init__(self, evaluate: Callable[[], dict[str, float] | None]) -> None:
        self.evaluate = evaluate

    def __len__(self) -> int:
        return 1

    @override
    def __iter__(self) -> Iterator[Callable[[], dict[str, float] | None]]:
        yield self.evaluate
