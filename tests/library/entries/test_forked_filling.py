"""Children that are forked within `create` or `reserve` help to fill, until the block ends."""

import pytest

FILL = """
    import multiprocessing
    def fill_in_workers(rows):
        fork = multiprocessing.get_context("fork")
        workers = [fork.Process(target=row.fill, args=(7,)) for row in rows]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    def fill_in_a_child_that_stays(array):
        filled, go_on = multiprocessing.Pipe()
        if not os.fork():
            array[:] = 7
            go_on.send(None)
            go_on.recv()
            os.closerange(3, 1000)
            array[:] = 9
            os._exit(0)
        filled.recv()
        def overwrite():
            filled.send(None)
            assert os.wait()[1] == 0
        return overwrite
"""


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system", "disk"])
def test_create(daemon, client, run, strategy):
    code = f"""{FILL}
    with client.create("joined", (2, 3000), np.int8) as joined:
        fill_in_workers(joined)
    with client.create("outlived", 5000, np.int8, if_version=0, metadata={{"a": 1}}) as outlived:
        overwrite = fill_in_a_child_that_stays(outlived)
    overwrite()
    say(set(outlived.tolist())); pause()
    """
    program = run(daemon, code)
    assert program.hear() == "{7}"
    for name in ("joined", "outlived"):
        assert client.info(name).holders[0].pid == program.pid
        assert (client.get(name, framework="numpy") == 7).all()
    assert [(each.version, each.strategy) for each in client.list(all=True)] == [(1, strategy)] * 2
    assert client.info("outlived").metadata == {"a": 1}


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system", "disk"])
def test_the_memory_of_a_child_that_stays_is_listed(daemon, client, run, strategy):
    code = f"""{FILL}
    with client.create("w", 1 << 20, np.int8) as w:
        overwrite = fill_in_a_child_that_stays(w)
    say("published"); pause()
    overwrite()
    say("joined"); pause()
    """
    program = run(daemon, code)
    program.hear()
    _, left = client.list(all=True)
    (holder,) = left.holders
    assert (left.state, left.nbytes, holder.label) == ("pending", 1 << 20, "forked child")
    assert holder.pid not in (None, program.pid)
    program.resume()
    program.hear()
    assert [each.state for each in client.list(all=True)] == ["current"]


def test_a_child_that_stays_needs_a_second_share_of_the_quota(start_daemon, run):
    code = f"""{FILL}
    try:
        with client.create("w", 6 << 20, np.int8) as w:
            overwrite = fill_in_a_child_that_stays(w)
    except shmtensor.OutOfSpaceError as error:
        say("join that child" in str(error), (w == 7).all())
    overwrite()
    say(client.stats().used_bytes)
    """
    assert run(start_daemon("--max-bytes", "10MiB"), code).finish().split() == ["True", "True", "0"]


@pytest.mark.parametrize("kind", ["Queue", "Stream"])
@pytest.mark.parametrize("size", [10, 100_000])
def test_reserve(daemon, run, kind, size):
    code = f"""{FILL}
    outlet = shmtensor.{kind}(maxsize=100)
    inlet = outlet.subscribe() if hasattr(outlet, "subscribe") else outlet
    with outlet.reserve((2, {size}), np.int8) as item:
        item[:] = 0
        fill_in_workers(item)
    with outlet.reserve((2, {size}), np.int8) as item:
        item[:] = 0
        overwrite = fill_in_a_child_that_stays(item)
    del item
    for _ in range(20):
        outlet.put(np.full((2, {size}), 1, np.int8))
    overwrite()
    say(*[np.unique(inlet.get()) for _ in range(22)])
    """
    assert run(daemon, code).finish().split() == ["[7]"] * 2 + ["[1]"] * 20
