"""Past each limit, a process whose memory and CPU time are capped gets a quick and clear answer.

`pytest -rP` prints the CPU time of each. The daemon is under the same caps.
"""

import re
import resource
from typing import NamedTuple

import psutil
import pytest

from tests.harness import MIB

pytestmark = pytest.mark.slow

SPARE_MEMORY = 600 * MIB
CPU_SECONDS = 20

PROGRAM = """
{imports}
import base64, datetime, math, resource, warnings
from unittest import mock
from shmtensor import Queue, Stream
from shmtensor._os import locks
from shmtensor._wire import commands
from shmtensor.data import SharedCache
from tests.fuzz.mutate import bomb
MIB = 1 << 20

def cap(kind, limit):
    resource.setrlimit(kind, (limit, limit))

def in_use(field):
    return int(open("/proc/self/statm").read().split()[field]) * resource.getpagesize()

{setup}
warnings.simplefilter("error", RuntimeWarning)
cap(resource.RLIMIT_DATA, in_use(5) + {memory})
began = time.process_time()
cap(resource.RLIMIT_CPU, math.ceil(began) + {seconds})
try:
    answer = {step}
except Exception as error:
    answer = f"{{type(error).__name__}}: {{error}}"
say(f"{{time.process_time() - began:.3f}}", answer)
"""

# Stands for thousands of other processes, by holding the locks that they would.
CROWD = """
from shmtensor._items.queue.queue_layout import FIRST_HAND
from shmtensor._items.stream.stream_layout import TAKEN
def crowded(channel, first):
    channel.crowd = locks.reopen(channel._open().shared.header._fd)
    assert locks.try_lock(channel.crowd.fd, first, 2048)
    return channel
"""
BUILD = """
import torch
from shmtensor._identity import builders, stamps
os.chdir(os.environ["FOLDER"])
os.mkdir("files")
for name in range(200):
    open(f"files/{name}", "w").close()
def read_all():
    return sum(len(open(f"files/{name}").read()) for name in range(200))
def with_libraries():
    import ctypes
    return len(os.listdir("files"))
class Endless(datetime.timedelta):
    def __reduce__(self):
        return Endless, (), {"next": Endless()}
def build_from(thing):
    return client.get_or_create("w", lambda: int(thing is None))
"""
MODEL = """
from shmtensor._models.torch import portraits, proofs
def skeleton():
    return torch.nn.Linear(2, 2)
def get_after_a_load_that_sets(value):
    def load():
        model = skeleton()
        model.added = value
        return model
    client.get_or_create_module("m", load, skeleton=skeleton, fingerprint=1)
    return client.get_or_create_module("m", None, skeleton=skeleton)
def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value
"""
FOLLOWER = """
from shmtensor._tree.needs import Need, Needs
client.put("new", {"w": np.ones(3), **{f"{'a' * 60}!{n}": np.ones(1) for n in range(500)}})
def needing(**fields):
    return Needs({"w": Need("float64", (2,), 0, 0)}, **fields).encode()
def deploy_past(needs):
    follow = commands.Follow("w", follower="f", serial=1, version=0, newest=0, needs=needs)
    client.connection.call(follow)
    return f"version {client.clone('new', 'w').version}"
"""
CACHES = """
def caches_after(count):
    for number in range(count):
        SharedCache("c", max_bytes="64KiB", fingerprint=number)
    return sum(each.state != "retired" for each in client.list(all=True))
"""
UNSHARED = "RuntimeWarning: .*no other caller will reuse it: .*{}.*pass fingerprint="
MUST_LOAD = "InvalidRequestError: a skeleton cannot stand in .*{}.*; pass the function that loads"
UNFIT = r"InvalidRequestError: .*could not bind the result: they differ in w \(.*\); "


class Limit(NamedTuple):
    step: str
    answer: str  # a regex for the result, or for the error with its cause and its cure
    setup: str = ""


LIMITS = {
    "a queue's maxsize": Limit(
        "Queue(maxsize=131_073)", "InvalidRequestError: maxsize is an int of at most 131072"
    ),
    "a stream's maxsize": Limit(
        "Stream(maxsize=131_073)", "InvalidRequestError: maxsize is an int of at most 131072"
    ),
    "a queue's item": Limit(
        "Queue(max_bytes='1MiB').put(np.ones(MIB))", "can never fit a queue .*; raise max_bytes"
    ),
    "a stream's item": Limit(
        "Stream(max_bytes='1MiB').put(np.ones(MIB))", "can never fit a stream .*; raise max_bytes"
    ),
    "a queue's share of the quota": Limit(
        "[queue.put(np.ones(MIB)) for _ in range(99)]",
        "OutOfSpaceError: no room for another item: .*give the queue a max_bytes",
        "queue = Queue()",
    ),
    "consumers": Limit(
        "crowded(queue, FIRST_HAND).get_nowait()",
        "OutOfSpaceError: the queue has 2048 consumers, its limit; close it in the idle ones",
        CROWD + "queue = Queue()\nqueue.put(1)",
    ),
    "subscribers": Limit(
        "crowded(Stream(), TAKEN).subscribe()",
        "OutOfSpaceError: the stream has 2048 subscribers, its limit; close idle ones",
        CROWD,
    ),
    "the smallest cache": Limit(
        "SharedCache('c', max_bytes=100)", "InvalidRequestError: a cache's max_bytes is at least"
    ),
    "the largest cache": Limit(
        "SharedCache('c', max_bytes=1 << 48)", "InvalidRequestError: .*max_bytes is .* to 256TiB"
    ),
    "a cache's value": Limit(
        "SharedCache('c', max_bytes='1MiB').__setitem__(0, np.ones(MIB))",
        "OutOfSpaceError: .*can never fit the cache .*; raise max_bytes",
    ),
    "a cache's share of the quota": Limit(
        "SharedCache('c', max_bytes='1GiB').__setitem__(0, np.ones(7 * MIB))",
        "OutOfSpaceError: .*quota of .* is nearly used up; delete entries, or raise --max-bytes",
    ),
    "a cache's address space": Limit(
        "SharedCache('c', max_bytes='1MiB').__setitem__(0, 1)",
        "OutOfSpaceError: .*cannot map more memory; check 'ulimit -v'",
        "cap(resource.RLIMIT_AS, in_use(0) + 1024 * MIB)",
    ),
    "caches of one name": Limit("caches_after(40)", "^32$", CACHES),
    "the quota on disk": Limit(
        "client.put('w', np.ones(MIB), strategy='disk')",
        "OutOfSpaceError: .*more is needed on disk, .*raise --max-disk-bytes",
    ),
    "locks": Limit(
        "[client.connection.call(commands.Lock(str(n))) for n in range(501)]",
        "OutOfSpaceError: the daemon has 500 locks; raise max_leases",
    ),
    "a segment on a GPU": Limit(
        "client.connection.call(commands.Allocate(draft.id, [1 << 45], f'cuda:GPU-{0:036}'))",
        "OutOfSpaceError: no GPU has room for 32.0 TiB; ",
        "from shmtensor._entries.draft import Draft\n"
        "begun = Draft(client.connection, commands.Begin('w', strategy='cuda_vmm')).begin()\n"
        "draft = begun.hold",
    ),
    "an int in a torch file": Limit(
        "client.export('w')",
        "CheckpointError: .*torch.load refuses; publish it as a smaller number or as text",
        "client.put('w', [1 << 2039, torch.ones(1)])",
    ),
    "the depth of an identity": Limit(
        "build_from(Endless())", UNSHARED.format("more than 200,000 levels"), BUILD
    ),
    "the size of stamps that are read": Limit(
        "client.get_or_create('w', read_all), client.info('w').version",
        r"^\(0, 2\)$",
        BUILD + "with mock.patch('zlib.compress', return_value=bomb()):\n"
        "    client.get_or_create('w', read_all)",
    ),
    "the data of a proof": Limit(
        "get_after_a_load_that_sets(bytes(16 * MIB + 1))", MUST_LOAD.format("16 MiB"), MODEL
    ),
    "the depth of a proof": Limit(
        "get_after_a_load_that_sets(nested(5000))", MUST_LOAD.format("too deeply"), MODEL
    ),
    "the size of a proof": Limit(
        "get_after_a_load_that_sets(1)",
        MUST_LOAD.format("larger than 200 MiB"),
        MODEL + "proofs.note_on = lambda *_, **__: base64.b64encode(bomb()).decode()",
    ),
    # A follower that cannot say what it needs holds up no deploy.
    "the size of a follower's needs": Limit("deploy_past(bomb())", "^version 1$", FOLLOWER),
    "the packed size of a follower's needs": Limit(
        "client.follow_module('m', model)",
        "InvalidRequestError: .*of 5,000 tensors, .* over 4.0 MiB; follow its parts under several",
        "weights = {os.urandom(900).hex(): torch.ones(1) for _ in range(5000)}\n"
        "model = torch.nn.ParameterDict(weights)\n"
        "client.put_module('m', model)",
    ),
    "a follower's patterns": Limit(
        "deploy_past(needing(ignored=('a',) * 4097))", "^version 1$", FOLLOWER
    ),
    "a follower's exponential pattern": Limit(
        "deploy_past(needing(ignored=('(a+)+$',)))", UNFIT, FOLLOWER
    ),
    "a follower's polynomial pattern": Limit(
        "deploy_past(needing(ignored=('a*' * 20 + '$x',)))", UNFIT, FOLLOWER
    ),
    "the time of all a follower's patterns": Limit(
        "deploy_past(needing(ignored=('a*a*a*$x',) * 4096))", UNFIT, FOLLOWER
    ),
    # Millions of files or objects would take minutes to make, so these limits are lowered.
    "the objects of an identity": Limit(
        "build_from([{n} for n in range(2000)])",
        UNSHARED.format("beyond the first 1,000 objects"),
        BUILD + "from shmtensor._identity import digest\ndigest._MAX_OBJECTS = 1000",
    ),
    "the files below a folder": Limit(
        "client.get_or_create('w', with_libraries)",
        UNSHARED.format("more than 100 files"),
        BUILD + "stamps.MAX_TREE = 100",
    ),
    "the size of stamps that are written": Limit(
        "client.get_or_create('w', read_all)",
        UNSHARED.format("reads too many files"),
        BUILD + "builders._MAX_STAMPS_BYTES = 1000",
    ),
    "the objects of a proof": Limit(
        "get_after_a_load_that_sets([[[n]] for n in range(2000)])",
        MUST_LOAD.format("too many objects"),
        MODEL + "portraits._MAX_NODES = 1000",
    ),
}


@pytest.mark.parametrize("limit", LIMITS.values(), ids=LIMITS)
def test_going_past(limit, start_daemon, run, tmp_path):
    daemon = start_daemon("--max-bytes", "64MiB", "--max-disk-bytes", "1MiB", "--max-leases", "500")
    serving = psutil.Process(daemon.pid)
    serving.rlimit(resource.RLIMIT_DATA, (serving.memory_info().data + SPARE_MEMORY,) * 2)
    serving.rlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)
    code = PROGRAM.format(
        imports="import torch" if "torch" in limit.setup else "",  # outside the caps
        setup=limit.setup,
        step=limit.step,
        memory=SPARE_MEMORY,
        seconds=CPU_SECONDS,
    )
    seconds, answer = run(daemon, code, {"FOLDER": tmp_path}).finish().split(" ", 1)
    print(f"{seconds} s of CPU time: {answer}")
    assert re.search(limit.answer, answer)
    with daemon.connect() as client:
        assert client.stats().pid == daemon.pid
