"""The learner's end of the actors."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import ray

from fulmen.context import RunContext
from fulmen.data.collector import Episode
from fulmen.data.datasets import CollectedSteps
from fulmen.distributed.failures import ACTOR_DEATH_ERRORS, unwrap_task_error
from fulmen.distributed.workers import Actor, ActorConfig
from fulmen.envs.call_log import CallLog
from fulmen.errors import FulmenError, UsageError
from fulmen.seeds import derive_restart_seed

log = logging.getLogger(__name__)

_MAX_CONSECUTIVE_DEATHS = 3
_PLACEMENT_TIMEOUT_SECONDS = 300
_CLOSE_TIMEOUT_SECONDS = 5


@dataclasses.dataclass
class _Slot:
    index: int
    """Among the actors of all ranks."""
    actor: Any = None
    start_count: int = 0
    consecutive_deaths: int = 0
    has_delivered: bool = False
    """Whether the current actor process has returned any steps."""
    weights_version: int = 0
    """The learner's update count when it published the actor's weights."""
    steps_since_refresh: float = 0


class ActorPool:
    """Each actor has one task at a time, and gets its next when the learner takes the result.

    So an actor is at most one result ahead of the learner, and the learner waits for the steps that its next updates
    are due on. That holds the replay ratio, with no queue that could grow.
    """

    def __init__(
        self,
        context: RunContext,
        config: ActorConfig,
        call_log: CallLog,
        actor_count: int,
        actor_cpus: float,
        refresh_every_steps: int,
    ) -> None:
        self.context, self.refresh_every_steps = context, refresh_every_steps
        self.pickled_config, self._call_log = ray.cloudpickle.dumps(config), call_log
        if actor_cpus * actor_count > (available := ray.cluster_resources().get("CPU", 0)):
            raise UsageError(
                f"{actor_count} actors with collector.actor_cpus={actor_cpus:g} do not fit Ray's {available:g} CPUs."
            )
        self._actor_cpus = actor_cpus
        self.episodes: list[Episode] = []
        self.slots = [_Slot(context.ranks.rank * actor_count + index) for index in range(actor_count)]
        self._actor_class: Any = ray.remote(Actor).options(num_cpus=actor_cpus, scheduling_strategy="SPREAD")
        self._tasks: dict[Any, _Slot] = {}
        self._published_weights: tuple[int, Any] = (-1, None)

    def collect_steps(self) -> CollectedSteps:
        """Return the steps of whichever of this pool's actors has waited longest."""
        self._start_new_actors()
        while True:
            ready, _ = ray.wait(list(self._tasks), timeout=_PLACEMENT_TIMEOUT_SECONDS)
            if not ready:
                self._check_placement()
                continue
            (task,) = ready
            slot = self._tasks.pop(task)
            try:
                result = ray.get(task)
            except ray.exceptions.RayTaskError as error:
                raise unwrap_task_error(error, f"Actor {slot.index}") from None
            except ACTOR_DEATH_ERRORS as error:
                self._restart_actor(slot, error)
                continue
            steps = result.copy_steps()
            self.episodes += result.episodes
            self.context.reporter.add_metric("ray/policy_lag", self.context.clock.updates - slot.weights_version)
            slot.consecutive_deaths, slot.has_delivered = 0, True
            slot.steps_since_refresh += steps.row_count
            self._submit_task(slot)
            return CollectedSteps(steps, slot.index - self.slots[0].index)

    def call_env_method(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Each actor first finishes its running task, so its next result still predates the call."""
        self._start_new_actors()
        results: list[Any] = []
        for slot in self.slots:
            results += self._call_actor_envs(slot, name, args, kwargs)
        self._call_log.append_call(name, args, kwargs)  # only now, or an actor restarted above would get the call twice
        return results

    def _call_actor_envs(self, slot: _Slot, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        while True:
            task = slot.actor.call_env_method.remote(name, args, kwargs)
            while not ray.wait([task], timeout=_PLACEMENT_TIMEOUT_SECONDS)[0]:
                self._check_placement()
            try:
                return list(ray.get(task))
            except ray.exceptions.RayTaskError as error:
                raise unwrap_task_error(error, f"Actor {slot.index}") from None
            except ACTOR_DEATH_ERRORS as error:
                self._tasks = {task: other for task, other in self._tasks.items() if other is not slot}
                self._restart_actor(slot, error)

    def _start_new_actors(self) -> None:
        for slot in self.slots:
            if slot.actor is None:
                self._start_actor(slot)

    def _check_placement(self) -> None:
        """Slow actors may take any time. Actors that Ray has no CPUs for would never answer."""
        has_room = self._actor_cpus <= ray.available_resources().get("CPU", 0)
        if not has_room and not any(slot.has_delivered for slot in self.slots):
            raise FulmenError(
                f"Ray has had no room for any actor for {_PLACEMENT_TIMEOUT_SECONDS} s. Lower collector.actor_cpus."
            )

    def _start_actor(self, slot: _Slot) -> None:
        """Each restart of an actor, and each resume, gets random streams of its own."""
        seed, env_steps = self.context.request.seed, self.context.clock.env_steps
        seed = derive_restart_seed(seed, slot.start_count, env_steps) if slot.start_count or env_steps else seed
        index, pickled_call_log = self.context.ranks.size + slot.index, ray.cloudpickle.dumps(self._call_log)
        slot.actor = self._actor_class.remote(self.pickled_config, seed, index, pickled_call_log)
        slot.start_count, slot.has_delivered, slot.steps_since_refresh = slot.start_count + 1, False, math.inf
        self._submit_task(slot)

    def _restart_actor(self, slot: _Slot, error: Exception) -> None:
        slot.consecutive_deaths += 1
        if slot.consecutive_deaths >= _MAX_CONSECUTIVE_DEATHS:
            raise FulmenError(f"Actor {slot.index} died {slot.consecutive_deaths} times in a row. Ray says:\n{error}")
        log.warning(f"Actor {slot.index} has died, and is being restarted.")
        self._start_actor(slot)

    def _submit_task(self, slot: _Slot) -> None:
        weights = None
        if slot.steps_since_refresh >= self.refresh_every_steps:
            slot.weights_version, weights = self._publish_weights()
            slot.steps_since_refresh = 0
        self._tasks[slot.actor.collect.remote(weights, self._get_epsilon(slot))] = slot

    def _get_epsilon(self, slot: _Slot) -> float | None:
        request = self.context.request
        if request.compute_actor_epsilon:
            return request.compute_actor_epsilon(slot.index, len(self.slots) * self.context.ranks.size)
        epsilon = getattr(request.policy, "epsilon", None)
        return None if epsilon is None else float(epsilon)

    def _publish_weights(self) -> tuple[int, Any]:
        """Return the update count and a reference. The weights go into Ray's store at most once per update."""
        updates = self.context.clock.updates
        if self._published_weights[0] != updates or not updates:
            weights = {name: tensor.cpu().numpy() for name, tensor in self.context.request.policy.state_dict().items()}
            self._published_weights = updates, ray.put(weights)
        return self._published_weights

    def close(self) -> None:
        """Close the actors' envs, which waits for their running tasks up to a timeout, and then kill the actors."""
        slots = [slot for slot in self.slots if slot.actor is not None]
        try:
            tasks = {slot.actor.close.remote(): slot for slot in slots if slot.has_delivered}
            for task in ray.wait(list(tasks), num_returns=len(tasks), timeout=_CLOSE_TIMEOUT_SECONDS)[0]:
                try:
                    ray.get(task)
                except ray.exceptions.RayTaskError as error:
                    log.warning(unwrap_task_error(error, f"Closing the envs of actor {tasks[task].index}"))
                except ACTOR_DEATH_ERRORS:
                    continue
        finally:
            for slot in slots:
                ray.kill(slot.actor)
