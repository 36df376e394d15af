import dataclasses
import operator
from typing import NamedTuple

import pytest

from fulmen.functional.tree import map_leaves


class Pair(NamedTuple):
    first: object
    second: object


@dataclasses.dataclass(frozen=True)
class Record:
    parts: dict
    optional: object = None


def test_map_leaves_keeps_container_types_and_none():
    record = Record({"pair": Pair(1, (2, None)), "list": [3]})
    result = map_leaves(operator.add, record, record)
    assert result == Record({"pair": Pair(2, (4, None)), "list": [3, 3]})
    assert type(result.parts["pair"]) is Pair


def test_map_leaves_rejects_tuples_of_different_lengths():
    with pytest.raises(ValueError, match="shorter"):
        map_leaves(operator.add, (1, 2), (1,))
