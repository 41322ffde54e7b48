"""A SharedList's records are bytes of its publisher's, which the daemon does not check."""

import functools

import msgpack
import numpy as np
import pytest

from shmtensor import InvalidRequestError
from shmtensor._items.records import Extension, decode


def record(kind, value):
    return msgpack.ExtType(kind, msgpack.packb(value))


@pytest.mark.parametrize(
    ("damaged", "cause"),
    [
        (record(Extension.ARRAY, ["O", [1], 0]), "KeyError"),
        (record(Extension.ARRAY, ["int8", [1], -8]), "the offset -8"),
        (record(Extension.TENSOR, ["int8", [17], 0]), "out of bounds"),
        (record(Extension.INT, None), "TypeError"),
        (record(99, None), "unknown kind 99"),
        (
            functools.reduce(lambda at, _: record(Extension.TUPLE, [at]), range(1000), 0),
            "levels deep",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_record_is_refused(damaged, cause):
    with pytest.raises(InvalidRequestError, match=f"a record is malformed.*{cause}"):
        decode(msgpack.packb(damaged), np.ones(16, np.uint8), None)
