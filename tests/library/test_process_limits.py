"""Near a limit on fds, threads or addresses, a call raises OutOfSpaceError, and loses nothing."""

import os

import pytest

pytestmark = pytest.mark.slow

SWEEP = """
    import asyncio, contextlib, ctypes, gc, mmap, resource, warnings
    from queue import Empty
    from shmtensor import OutOfSpaceError, Queue, Stream
    from shmtensor.data import CachedDataset, SharedCache
    from shmtensor._items.queue import queue_pool
    queue_pool._GIVING_WAY = 0
    warnings.simplefilter("ignore")
    sys.unraisablehook = lambda failure: say("unraisable", repr(failure.exc_value))
    loop = asyncio.new_event_loop()
    def value(n):
        return np.full(100_000 if n % 2 else 10, n)
    @contextlib.contextmanager
    def limited(kind, limit):
        before = resource.getrlimit(kind)
        resource.setrlimit(kind, (limit, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(kind, before)
    @contextlib.contextmanager
    def fds(spare):
        with limited(resource.RLIMIT_NOFILE, 200), contextlib.ExitStack() as stack:
            taken = []
            with contextlib.suppress(OSError):
                while True:
                    taken.append(os.dup(1))
            for _ in range(spare):
                os.close(taken.pop())
            for fd in taken:
                stack.callback(os.close, fd)
            yield
    def addresses(spare):
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or memory that is given back later would be to spare
        with open("/proc/self/statm") as statm:
            used = int(statm.read().split()[0]) * mmap.PAGESIZE
        return limited(resource.RLIMIT_AS, used + (2 << 20) + (spare**3 << 20) // 3)
    def sweep(limit, attempt):
        attempt("warm", contextlib.nullcontext())
        outcomes = []
        for spare in range(24):
            gc.collect()
            outcomes.append(attempt(f"n{spare}", limit(spare)))
        say(outcomes[0], outcomes[-1])
    def refused(limit, work):
        with limit:
            try:
                work()
            except OutOfSpaceError:
                return "refused"
        return "worked"
"""

CHANNELS = """
    def drain(inlet, got):
        with contextlib.suppress(Empty):
            while True:
                got.append(int(inlet.get_nowait()[0]))
    def attempt(name, limit):
        first = KIND(name, maxsize=100)
        inlet = first.subscribe() if KIND is Stream else first
        sent, got = [0, 1], []
        values = [value(n) for n in range(4)] + [np.full(600_000, 4)]
        for n in sent:
            first.put(values[n])
        def work():
            other = KIND(name + "-other")
            other.put(1)
            if KIND is Stream:
                other.subscribe()
            drain(inlet, got)
            for n in (2, 3):
                KIND(name).put(values[n])
                sent.append(n)
            loop.run_until_complete(first.aput(values[4]))
            sent.append(4)
            drain(inlet, got)
            with contextlib.suppress(Empty):
                inlet.get(timeout=0.001)
            with contextlib.suppress(Empty):
                loop.run_until_complete(inlet.aget(timeout=0.001))
        outcome = refused(limit, work)
        drain(inlet, got)
        assert got == sent, (got, sent)
        return outcome
    def attempt_to_get(name, limit):
        first = KIND(name + "-get")
        inlet = first.subscribe() if KIND is Stream else first
        for n in range(4):
            first.put(value(n) if n < 3 else np.full(600_000, n))
        got = []
        outcome = refused(limit, lambda: drain(inlet, got))
        drain(inlet, got)
        assert got == [0, 1, 2, 3], got
        return outcome
    sweep(LIMIT, attempt)
    sweep(LIMIT, attempt_to_get)
"""


@pytest.mark.parametrize("limit", ["fds", "addresses"])
@pytest.mark.parametrize("kind", ["Queue", "Stream"])
def test_queues_and_streams(daemon, run, kind, limit):
    code = SWEEP + CHANNELS.replace("KIND", kind).replace("LIMIT", limit)
    assert run(daemon, code).finish().splitlines() == ["refused worked"] * 2


@pytest.mark.parametrize("limit", ["fds", "addresses"])
def test_a_cache(daemon, run, limit):
    code = f"""{SWEEP}
    def attempt(name, limit):
        SharedCache(name, max_bytes="4MiB", client=client)["old"] = 5
        def work():
            cache = SharedCache(name, max_bytes="4MiB", client=client)
            assert cache["old"] == 5
            cache["new"] = 6
            assert cache.get_or_create("built", lambda: 7) == 7
        outcome = refused(limit, work)
        assert SharedCache(name, max_bytes="4MiB", client=client)["old"] == 5
        return outcome
    sweep({limit}, attempt)
    """
    assert run(daemon, code).finish() == "refused worked"


@pytest.mark.parametrize("limit", ["fds", "addresses"])
@pytest.mark.parametrize("made", ["before", "within"])
def test_a_cached_dataset_reads_its_dataset(daemon, run, limit, made):
    code = f"""{SWEEP}
    rows = [{{"n": n}} for n in range(64)]
    def attempt(name, limit):
        make = lambda: CachedDataset(rows, name=name, max_bytes="4MiB", client=client)
        dataset = make() if {made == "before"} else None
        with limit:
            dataset = make() if dataset is None else dataset
            for _ in range(2):
                assert [dataset[n] for n in range(8)] == rows[:8]
                assert dataset.__getitems__(range(64)) == rows
        return "cached" if dataset.cache is not None and len(dataset.cache) else "read"
    sweep({limit}, attempt)
    """
    first, last = run(daemon, code).finish().split()
    assert last == "cached"
    assert first == "read" or (limit, made) == ("addresses", "before")


def test_a_cached_dataset_follows_a_change_with_no_fd_to_spare(daemon, run):
    code = f"""{SWEEP}
    class Scaled:
        def __init__(self):
            self.scale = None
        def __len__(self):
            return 8
        def __getitem__(self, index):
            return index * (self.scale or 1)
    def attempt(name, limit):
        dataset = CachedDataset(Scaled(), name, max_bytes="4MiB", client=client)
        assert dataset[3] == 3
        with limit:
            dataset.scale = 2
            return dataset[3]
    sweep(fds, attempt)
    """
    assert run(daemon, code).finish() == "6 6"


@pytest.mark.parametrize("limit", ["fds", "addresses"])
def test_a_new_connection(daemon, run, limit):
    code = f"""{SWEEP}
    clients = []  # they stay open, so that no new thread can take over an old one's stack
    def attempt(name, limit):
        return refused(limit, lambda: clients.append(shmtensor.connect(label=name)))
    sweep({limit}, attempt)
    """
    assert run(daemon, code).finish() == "refused worked"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become a user who has no process")
def test_a_new_connection_near_the_limit_on_threads(public_folder, start_daemon, run):
    daemon = start_daemon("--users", "everyone", address=public_folder / "daemon")
    code = f"""{SWEEP}
    os.setuid(61077)
    clients = []
    def threads(spare):
        return limited(resource.RLIMIT_NPROC, len(os.listdir("/proc/self/task")) + spare)
    def attempt(name, limit):
        return refused(limit, lambda: clients.append(shmtensor.connect(label=name)))
    sweep(threads, attempt)
    """
    assert run(daemon, code).finish() == "refused worked"


def test_a_connection_whose_thread_cannot_start_is_closed(daemon, run):
    code = f"""{SWEEP}
    import threading
    threading.stack_size(1 << 30)
    connect = lambda: shmtensor.connect(label="another").stats()
    say(refused(addresses(10), connect))
    gc.collect()
    threading.stack_size(0)
    say(refused(contextlib.nullcontext(), connect))
    """
    assert run(daemon, code).finish().split() == ["refused", "worked"]


def test_an_item_whose_codec_needs_an_fd_stays_queued(daemon, run):
    code = f"""{SWEEP}
    import pickle
    class Opener:
        def __reduce__(self):
            return os.listdir, ("/",)
    queue = Queue(codec=pickle)
    queue.put(1); queue.put(Opener()); queue.get()
    say(refused(fds(0), queue.get), "proc" in queue.get_nowait())
    """
    assert run(daemon, code).finish() == "refused True"


def test_a_put_that_cannot_look_at_the_free_memory(daemon, run):
    code = f"""{SWEEP}
    from shmtensor._os import headroom
    headroom._COVERED_BYTES = 0
    client.put("w", value(0))
    say(refused(fds(0), lambda: client.put("w", value(0))))
    say(refused(fds(0), lambda: headroom.require(1)))
    """
    assert run(daemon, code).finish().split() == ["refused", "refused"]
