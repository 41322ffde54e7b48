"""A SharedList's records are bytes of its publisher's, which the daemon does not check."""

import functools

import msgpack
import numpy as np
import pytest

from shmtensor import InvalidRequestError
from shmtensor._items.records import Kind, decode


def record(kind, value):
    return msgpack.ExtType(kind, msgpack.packb(value))


@pytest.mark.parametrize(
    ("damaged", "cause"),
    [
        (record(Kind.ARRAY, ["O", [1], 0]), "KeyError"),
        (record(Kind.ARRAY, ["int8", [1], -8]), "the offset -8"),
        (record(Kind.TENSOR, ["int8", [17], 0]), "out of bounds"),
        (record(Kind.INT, None), "TypeError"),
        (record(99, None), "unknown kind 99"),
        (functools.reduce(lambda at, _: record(Kind.TUPLE, [at]), range(1000), 0), "levels deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_record_is_refused(damaged, cause):
    with pytest.raises(InvalidRequestError, match=f"a record is malformed.*{cause}"):
        decode(msgpack.packb(damaged), np.ones(16, np.uint8), None)
