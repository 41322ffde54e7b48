"""Damage what a follower says that its module needs. A deploy must go through, or be refused."""

import contextlib
import zlib
from types import SimpleNamespace

import msgpack

from shmtensor._entries import gate
from shmtensor._tree.manifest import Layout, Manifest
from shmtensor._tree.needs import Need, Needs
from tests.fuzz import mutate
from tests.fuzz.runner import may_refuse

NEEDS = Needs(
    {"a": Need("float32", (2,), 0, 0), "b": Need("float32", (2,), 0, 1, True)},
    prefixes=(("model.", ""),),
    ignored=("^dropped",),
    private={"c": "digest"},
)
WORDS = [*mutate.TEXTS, "a", "b", "float16", "int8", "(" * 1000, "a{99999999999999999999}"]
WORDS += ["(.*.*)*x", ".*" * 40 + "x", "(.|.)" * 40 + "x", "(?x)(.* .*) * x"]


@contextlib.contextmanager
def target(folder):
    layouts = [Layout.contiguous("float32", [2])] * 2
    manifest = Manifest.of_views(("dict", ["model.a", "dropped" * 9], [0, 1]), layouts)
    manifest.notes["private"] = '{"c": "digest"}'
    yield lambda random: attempt(random, manifest)


def attempt(random, manifest):
    if random.random() < 0.1:
        needs = mutate.compressed(random, msgpack.packb(NEEDS))
    else:
        needs = zlib.compress(mutate.packed(random, msgpack.unpackb(msgpack.packb(NEEDS)), WORDS))
    listing = SimpleNamespace(followers=[SimpleNamespace(error=None, pid=1)], needs=[needs])
    connection = SimpleNamespace(call=lambda _: SimpleNamespace(reply=listing))
    draft = SimpleNamespace(
        terms=SimpleNamespace(name="w", owner=None), hold=SimpleNamespace(connection=connection)
    )
    with may_refuse():
        gate.require_bindable(draft, manifest, "")
        return True
    return False
