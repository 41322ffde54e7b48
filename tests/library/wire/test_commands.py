"""Arguments on their way through the typed commands."""

import enum

import numpy as np
import pytest

from shmtensor import InvalidRequestError, NotFoundError


class Name(enum.StrEnum):
    W = "w"


class Text(str):
    def __str__(self):
        return "something else"


def test_subclasses_and_numpy_scalars_count_as_their_plain_values(client):
    client.put(Name.W, 1, if_version=np.int64(0), idle_ttl=np.float32(99), evictable=np.True_)
    entry = client.info(Text("w"), version=np.int8(1), wait=np.float64(0))
    assert (entry.name, entry.idle_ttl, entry.evictable) == ("w", 99, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"if_version": 1.0}, "Expected `int.*got `float`.*if_version"),
        ({"if_version": True}, "Expected `int.*got `bool`.*if_version"),
        ({"if_version": 1 << 64}, "cannot send this value"),
        ({"idle_ttl": float("inf")}, "Expected `float` [<>]=.*idle_ttl"),
        ({"idle_ttl": float("nan")}, "Expected `float` [<>]=.*idle_ttl"),
        ({"evictable": 1}, "Expected `bool.*got `int`.*evictable"),
        ({"owner": "x" * 5000}, "length <= 4096.*owner"),
        ({"owner": "\ud800"}, "cannot send this value"),
        ({"readers": 1 << 32}, "the daemon knows no group 4294967296"),
        ({"metadata": {"k": {1}}}, "not plain data"),
    ],
)
def test_a_refusal_names_the_option(client, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        client.put("w", 1, **options)
    assert client.list(all=True) == []


def test_an_invalid_command_still_carries_the_releases_that_are_due(client):
    client.put("w", np.ones(1))
    for _ in range(50):  # so that the channel is busy, and releases wait for the next request
        client.get("w", framework="numpy")
        with pytest.raises(InvalidRequestError):
            client.get("w", version="1")
    client.delete("w")
    with pytest.raises(NotFoundError, match="no one holds it"):
        client.info("w", version=1)
