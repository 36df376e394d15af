"""IMPALA (Espeholt et al. 2018)."""

from typing import Any

from fulmen.algorithms.a2c import A2C
from fulmen.buffers.rollout import VTraceBuffer
from fulmen.compilation.traceable import traceable
from fulmen.nn.model import Model
from fulmen.settings import NonNegative, validate_arguments
from fulmen.spaces import Spaces


@traceable
class IMPALA(A2C):
    """A2C's update on rollouts from actors whose weights lag. `VTraceBuffer.estimate` corrects for the lag."""

    buffer_types = (VTraceBuffer,)

    @validate_arguments
    def __init__(
        self, spaces: Spaces, model: Model | None = None, *, entropy_coef: NonNegative = 0.01, **settings: Any
    ) -> None:
        super().__init__(spaces, model, entropy_coef=entropy_coef, **settings)
