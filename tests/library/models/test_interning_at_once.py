"""`intern` beside other processes and other threads."""

import os
import signal

import pytest

from tests.harness import slow_except, wait_until

PRELUDE = """
        import threading, torch
        from shmtensor._models import interning
        from shmtensor._models.interning import entries, pause as pausing, report

        def build(count=4, side=512):
            torch.manual_seed(0)
            return torch.nn.Sequential(*[torch.nn.Linear(side, side) for _ in range(count)])

        def status(field):
            return int(open("/proc/self/status").read().split(field + ":")[1].split()[0]) >> 10
"""
# Freed memory is then unmapped at once, so that any use of it is a crash.
STRICT_MALLOC = {"MALLOC_MMAP_THRESHOLD_": 65536}


def test_processes_that_start_together_end_with_one_copy(daemon, client, run):
    code = """
        model = build()
        say("ready")
        pause()
        say(client.intern(model).private_bytes)
        pause()
    """
    programs = [run(daemon, PRELUDE + code) for _ in range(3)]
    for program in programs:
        program.hear()
    for program in programs:
        program.resume()
    assert [program.hear() for program in programs] == ["0"] * 3
    wait_until(lambda: [entry.num_leases for entry in client.list(all=True)] == [3])
    for program in programs:
        program.kill()
    wait_until(lambda: client.stats().used_bytes == 0)


def test_no_one_waits_for_a_stopped_publisher(daemon, client, run):
    stopping = """
        import signal
        from shmtensor._entries.draft import Draft
        commit = Draft.commit
        def stop_first(*arguments, **options):
            say("stopping")
            os.kill(os.getpid(), signal.SIGSTOP)
            return commit(*arguments, **options)
        Draft.commit = stop_first
    """
    code = """
        model = build()
        say(client.intern(model).private_bytes, shmtensor.unshared(model))
        pause()
    """
    first = run(daemon, PRELUDE + stopping.rstrip(" ") + code)
    first.hear()
    assert run(daemon, PRELUDE + code).hear() == "0 []"
    os.kill(first.pid, signal.SIGCONT)
    assert first.hear() == "0 []"
    wait_until(lambda: [entry.num_leases for entry in client.list(all=True)] == [2])


def test_children_get_the_model_without_a_copy(daemon, run):
    code = """
        import torch.multiprocessing as mp
        torch.set_num_threads(1)
        model = build()
        client.intern(model)
        model[0].bias.data[0] = 7
        def work(queue):
            sent = queue.get()
            say(shmtensor.unshared(sent[2]), sent[0].bias[0].item(), client.intern(build()).reasons)
            say(torch.equal(sent(torch.ones(512)), model(torch.ones(512))))
        queue = mp.get_context("fork").SimpleQueue()
        child = mp.get_context("fork").Process(target=work, args=(queue,))
        child.start()
        queue.put(model)
        child.join()
        say(child.exitcode, shmtensor.unshared(model[2]))
    """
    assert run(daemon, PRELUDE + code).finish().splitlines() == ["[] 7.0 {}", "True", "0 []"]


@pytest.mark.parametrize("kind", slow_except(["built"], ["built", "load", "jit.load", "grad"]))
def test_threads_that_compute_get_the_same_bits(daemon, run, kind):
    code = f"""
        import io
        kind = {kind!r}
        def make():
            file = io.BytesIO()
            if kind == "jit.load":
                torch.jit.save(torch.jit.script(build()), file)
                return torch.jit.load(io.BytesIO(file.getvalue()))
            torch.save(build(), file)
            file.seek(0)
            return build() if kind == "built" else torch.load(file, weights_only=False)
        rows = torch.randn(64, 512)
        model = make()
        expected = model(rows)
        wrong = []
        def compute():
            with torch.set_grad_enabled(kind == "grad"):
                while (mine := model) is not None:
                    if not torch.equal(mine(rows), expected):
                        wrong.append(1)
        threads = [threading.Thread(target=compute) for _ in range(3)]
        for thread in threads:
            thread.start()
        interval = sys.getswitchinterval()
        reasons = dict()
        for _ in range(3 if kind == "built" else 12):
            model = make()
            reasons |= client.intern(model).reasons
        model = None
        for thread in threads:
            thread.join()
        say(reasons, wrong, sys.getswitchinterval() == interval)
    """
    assert run(daemon, PRELUDE + code, STRICT_MALLOC).finish() == "{} [] True"


@pytest.mark.parametrize("rounds", [3, pytest.param(24, marks=pytest.mark.slow)])
def test_no_write_of_another_thread_is_lost(daemon, run, rounds):
    code = f"""
        def write(tensors, counts, gap):
            while not done.wait(gap):
                index = sum(counts) % 3
                tensors[index].add_(1)
                counts[index] += 1
        for number in range({rounds}):
            tensors = [torch.zeros(1 << 19) for _ in range(4)]
            counts = [0] * 4
            done = threading.Event()
            thread = threading.Thread(target=write, args=(tensors, counts, number % 3 * 0.004))
            thread.start()
            assert client.intern(tensors).shared_bytes
            while min(counts[:3]) < 3:
                interning.let_go_if_overwritten()
                time.sleep(0.001)
            done.set()
            thread.join()
            assert [each.unique().tolist() for each in tensors] == [[n] for n in counts]
    """
    run(daemon, PRELUDE + code, STRICT_MALLOC).finish()


@pytest.mark.slow
def test_a_late_write_is_kept_if_the_threads_do_not_rest_again(daemon, run):
    code = """
        import ctypes
        tensor = torch.zeros(1 << 19, dtype=torch.uint8)
        old_address = tensor.data_ptr()
        real_run = pausing.run
        def busy_once_moved(steps):
            if tensor.data_ptr() == old_address:
                return real_run(steps) or True
            ctypes.memset(old_address, 7, 1)
            raise pausing.BusyError
        pausing.run = busy_once_moved
        say(client.intern(tensor).reasons, tensor[:2].tolist())
    """
    assert run(daemon, PRELUDE + code, STRICT_MALLOC).finish() == "{} [7, 0]"


@pytest.mark.slow
def test_a_thread_that_is_saving_the_model_keeps_it_in_place(daemon, run):
    code = """
        import gc, io
        # Once objects are frozen, as the tests do, saving keeps it in place for another reason.
        gc.unfreeze()
        gc.freeze = lambda: None
        class Slow(io.BytesIO):
            def write(self, data):
                if len(data) > 1 << 19:
                    began.set()
                    may_go_on.wait()
                return super().write(data)
        began = threading.Event()
        may_go_on = threading.Event()
        model = build()
        file = Slow()
        thread = threading.Thread(target=torch.save, args=(model.state_dict(), file))
        thread.start()
        began.wait()
        patience = pausing.PATIENCE
        pausing.PATIENCE = 0.1
        say(list(client.intern(model).reasons) == [report.BUSY])
        pausing.PATIENCE = patience
        may_go_on.set()
        say(client.intern(model).reasons)
        thread.join()
        say(torch.equal(torch.load(io.BytesIO(file.getvalue()))["0.weight"], model[0].weight))
    """
    assert run(daemon, PRELUDE + code, STRICT_MALLOC).finish().split() == ["True", "{}", "True"]


@pytest.mark.parametrize(("count", "batch_mib", "threads"), [(1, 32, 0), (64, 32, 0), (12, 48, 1)])
def test_the_memory_goes_back_and_never_exists_twice(daemon, run, count, batch_mib, threads):
    code = f"""
        entries.BATCH_BYTES = {batch_mib} << 20
        for _ in range({threads}):  # for all that we can see, it may be in an operation
            threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
        client.intern(torch.ones(1))
        tensors = [torch.full([(192 << 18) // {count}], n + 1.0) for n in range({count})]
        before = status("RssAnon")
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")
        resident = status("VmRSS")
        client.intern(tensors)
        say(before - status("RssAnon"), status("VmHWM") - resident)
        assert all(each.min() == each.max() == n + 1 for n, each in enumerate(tensors))
    """
    freed, peak = map(int, run(daemon, PRELUDE + code).finish().split())
    assert freed >= 185
    assert peak <= 72
