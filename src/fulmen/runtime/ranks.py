"""The collective operations between the ranks of a run."""

import contextlib
import contextvars
import dataclasses
import io
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from fulmen.errors import FulmenError, UsageError, format_error
from fulmen.runtime.plain import pack_state, unpack_state

if TYPE_CHECKING:  # `fulmen eval` does not import Lightning
    from pytorch_lightning import Trainer

_SHARED_ERROR_ATTRIBUTE = "_fulmen_is_shared"
_sum_handler: contextvars.ContextVar[Callable[[Tensor], None]] = contextvars.ContextVar("sum_handler")


@dataclasses.dataclass(frozen=True)
class Ranks:
    """All ranks must make the same calls in the same order, so a branch around one must be the same on all."""

    rank: int = 0
    size: int = 1
    device: torch.device = dataclasses.field(default_factory=lambda: torch.device("cpu"))

    def reduce_sum(self, tensor: Tensor) -> Tensor:
        """Return the sum over ranks, which is bit-identical on all of them."""
        if self.size == 1:
            return tensor
        total = self._copy_to_device(tensor)
        _sum_handler.get(sum_in_place)(total)
        return total.to(tensor.device)

    def reduce_mean(self, tensor: Tensor) -> Tensor:
        """Return the mean over ranks. Unlike the other collectives, this may be called inside a traced graph."""
        if self.size == 1:
            return tensor
        return (_sum_over_ranks(tensor) if torch.compiler.is_compiling() else self.reduce_sum(tensor)) / self.size

    def reduce_any(self, *flags: bool) -> list[bool]:
        """Return, for each of `flags`, whether it is true on at least one rank."""
        if self.size == 1:
            return list(flags)
        return self.reduce_sum(torch.tensor(flags, dtype=torch.int32)).bool().tolist()

    def gather_tensors(self, tensor: Tensor) -> Tensor:
        """Return every rank's `tensor`, stacked along a new first dimension. Their shapes must be equal."""
        if self.size == 1:
            return torch.stack([tensor])
        source = self._copy_to_device(tensor)
        gathered = [torch.empty_like(source) for _ in range(dist.get_world_size())]
        dist.all_gather(gathered, source)
        return torch.stack(gathered).to(tensor.device)

    def gather_objects(self, state: Any) -> list[Any]:
        """Return every rank's `state`, which `pack_state` must accept.

        `dist.all_gather_object` would unpickle data from an unauthenticated connection.
        """
        if self.size == 1:
            return [state]
        file = io.BytesIO()
        torch.save(pack_state(state), file)
        payload = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
        lengths = self.gather_tensors(torch.tensor(len(payload))).tolist()
        rows = self.gather_tensors(torch.nn.functional.pad(payload, (0, max(lengths) - len(payload))))
        files = (io.BytesIO(row[:length].numpy().tobytes()) for row, length in zip(rows, lengths, strict=True))
        return [unpack_state(torch.load(file, map_location="cpu", weights_only=True)) for file in files]

    def _copy_to_device(self, tensor: Tensor) -> Tensor:
        """NCCL rejects CPU tensors."""
        return tensor.to(self.device, copy=True).contiguous()

    @contextlib.contextmanager
    def share_errors(self) -> Iterator[None]:
        """If the block raises on any rank, raise on all, so that they can still save together.

        The block must contain no collective.
        """
        error: BaseException | None = None
        try:
            yield
        except (Exception, SystemExit) as caught:
            error = caught
        if self.reduce_any(error is not None)[0]:
            reports = self.gather_objects(
                None if error is None else (isinstance(error, UsageError), format_error(error))
            )
            if error is None:
                rank, (is_usage_error, text) = next(item for item in enumerate(reports) if item[1])
                error = (UsageError if is_usage_error else FulmenError)(f"On rank {rank}: {text}")
            vars(error)[_SHARED_ERROR_ATTRIBUTE] = True
            raise error


def get_ranks(trainer: "Trainer") -> Ranks:
    return Ranks(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)


def is_shared_error(error: BaseException) -> bool:
    """Whether `Ranks.share_errors` has raised on all ranks."""
    return _SHARED_ERROR_ATTRIBUTE in vars(error)


def sum_in_place(tensor: Tensor) -> None:
    """Overwrite `tensor`, which is contiguous and on this rank's device, with its sum over ranks."""
    if tensor.is_cpu and dist.get_world_size() == 2:
        _sum_by_exchange(tensor)
    else:
        dist.all_reduce(tensor)


@contextlib.contextmanager
def intercept_sums(handler: Callable[[Tensor], None]) -> Iterator[None]:
    """In the block, `Ranks.reduce_sum` and `Ranks.reduce_mean` call `handler` instead of `sum_in_place`."""
    token = _sum_handler.set(handler)
    try:
        yield
    finally:
        _sum_handler.reset(token)


def _sum_by_exchange(tensor: Tensor) -> None:
    """Sum `tensor` in place over two ranks. It makes a2c_cartpole 1.14 times as fast as gloo's `all_reduce`."""
    other_rank, received = 1 - dist.get_rank(), torch.empty_like(tensor)
    for request in (dist.irecv(received, other_rank), dist.isend(tensor, other_rank)):
        assert request is not None
        request.wait()
    tensor += received


@torch.library.custom_op("fulmen::sum_over_ranks", mutates_args=())
def _sum_over_ranks(tensor: Tensor) -> Tensor:
    return Ranks(dist.get_rank(), dist.get_world_size(), tensor.device).reduce_sum(tensor)


_sum_over_ranks.register_fake(torch.empty_like)
