"""Damage the notes on what a build read and drew. Its version must be taken, or be built again."""

import contextlib
import itertools
import random as global_random
import zlib
from pathlib import Path
from unittest import mock

import msgpack
import numpy as np
import torch

import shmtensor
from shmtensor._entries import audit
from shmtensor._identity import entries, seeds, stamps
from shmtensor._identity.builders import Builder
from tests.fuzz import mutate, serving
from tests.fuzz.runner import may_refuse

# None of these exists, so that each stamp is the same in every run.
FILES = [
    [stamps.FILE, b"absent", stamps.ABSENT],
    [stamps.LISTING, b"absent\0.*", stamps.ABSENT],
    [stamps.TREE, b"absent", stamps.take((stamps.TREE, b"absent"))],
    [stamps.LINK, b"absent", stamps.ABSENT],
    [stamps.VARIABLE, b"ABSENT", stamps.ABSENT],
    [stamps.BRANCH, msgpack.packb([b"models--a--b", b"main", b"a" * 40]), stamps.ABSENT],
    [
        stamps.ENTRY,
        entries.subject(audit.READ, Path("daemon"), "absent", None, None),
        stamps.ABSENT,
    ],
]


@contextlib.contextmanager
def target(folder):
    (folder / "work").mkdir()
    offline = mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with offline, serving.daemon_in(folder / "work") as daemon:
        yield lambda random: attempt(random, folder / "work", daemon.address)


def attempt(random, folder, address):
    damaged = _damaged(random)
    builds = itertools.count()

    @contextlib.contextmanager
    def reading(builder):
        yield
        builder.stamps = b"" if next(builds) else damaged

    with contextlib.chdir(folder), shmtensor.connect(address) as client:
        with contextlib.suppress(shmtensor.NotFoundError):
            client.delete("built")
        with mock.patch.object(Builder, "reading", reading):
            _seed()
            client.get_or_create("built", _build)
            _seed()
            with may_refuse():
                assert client.get_or_create("built", _build) == 7
    return next(builds) == 1


def _build():
    return 7


def _seed():
    global_random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


def _damaged(random):
    _seed()
    draws = {name: [state.text, state.text] for name, state in seeds.states().items()}
    files = msgpack.packb(FILES)
    match random.randrange(5):
        case 0:
            return mutate.compressed(random, msgpack.packb([files, draws]))
        case 1:
            return zlib.compress(mutate.packed(random, [b"", draws]))
        case 2:
            ends = random.choice(list(draws.values()))
            ends[1] = mutate.data(random, ends[1].encode()).decode(errors="replace")
        case _:
            # With no slash, a damaged path cannot lead out of the folder.
            files = mutate.packed(random, FILES).replace(b"/", b"_")
    return zlib.compress(msgpack.packb([files, draws]))
