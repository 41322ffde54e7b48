"""When a batch's memory is reused, and when it is given back."""

import gc
import os
import pickle
import signal
from multiprocessing.reduction import ForkingPickler

import psutil
import pytest
import torch
from torch.utils import data

from shmtensor import OutOfSpaceError
from shmtensor._segments.file_descriptor import MemfdWriter
from shmtensor.data import DataLoader
from tests.harness import MIB, child, is_gone, mapped_file, wait_until, with_small_tmpfs

TWO_FORKS = {"num_workers": 2, "multiprocessing_context": "fork"}  # for what cannot be pickled


class Numbered(data.Dataset):
    def __init__(self, length, size=1, on_item=None):
        self.length, self.size, self.on_item = length, size, on_item

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.on_item:
            self.on_item(index)
        return torch.full((self.size,), index, dtype=torch.int32)


def test_slots_are_reused_with_no_daemon_call_and_no_copy(daemon, client):
    def collate(samples):
        batch = data.default_collate(samples)
        return batch, mapped_file(batch)

    batches = iter(DataLoader(Numbered(300), collate_fn=collate, client=client, **TWO_FORKS))
    for _ in range(10):
        next(batches)
    psutil.Process(daemon.pid).suspend()
    addresses = set()
    for index, (batch, collated_into) in enumerate(batches, 10):
        assert (batch.item(), "shmtensor" in collated_into) == (index, True)
        addresses.add(batch.add_(1).data_ptr())
    assert len(addresses) <= 12


def test_a_slot_waits_for_the_last_view_of_its_batch(client):
    kept = [
        batch[0, :1].numpy()
        for index, batch in enumerate(DataLoader(Numbered(200, 5), num_workers=2, client=client))
        if index % 7 == 0
    ]
    assert [int(view[0]) for view in kept] == list(range(0, 200, 7))


@pytest.mark.parametrize("count", [500, pytest.param(5000, marks=pytest.mark.slow)])
def test_keeping_every_batch_takes_few_fds_and_mappings(daemon, client, count):
    before = psutil.Process().num_fds()
    kept = list(DataLoader(Numbered(count), num_workers=2, client=client))
    assert torch.cat(kept).flatten().tolist() == list(range(count))
    assert psutil.Process().num_fds() < before + 10
    assert len(set(daemon.segment_fds())) < 70
    del kept
    daemon.wait_until_empty()


def test_memory_for_batches_once_kept_returns_while_the_workers_live(client):
    loader = DataLoader(
        Numbered(100, MIB // 4), num_workers=1, persistent_workers=True, client=client
    )
    kept = list(loader)
    assert client.stats().used_bytes >= 100 * MIB
    del kept
    for _ in loader:
        pass
    assert client.stats().used_bytes < 10 * MIB


def test_a_slot_that_a_forked_child_can_see_is_not_reused(client):
    batches = iter(DataLoader(Numbered(100), num_workers=1, client=client))
    batch, (done, tell) = [next(batches) for _ in range(4)][3], os.pipe()
    if (pid := os.fork()) == 0:
        os.read(done, 1)
        os._exit(batch.item())
    del batch
    assert list(map(int, batches)) == list(range(4, 100))
    os.write(tell, b"x")
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 3
    os.close(done)
    os.close(tell)


def test_a_batch_sent_on_is_copied(client):
    batches = iter(DataLoader(Numbered(100), num_workers=1, client=client))
    batch = next(batches)
    address, arrived = batch.data_ptr(), pickle.loads(ForkingPickler.dumps(batch))
    assert batch.data_ptr() == address
    del batch
    assert sum(map(int, batches)) == 4950
    assert (arrived.item(), "shmtensor" in mapped_file(arrived)) == (0, False)


def fail_on_2(index):
    return 1 / (index - 2)


def test_a_workers_exception_surfaces_and_iteration_goes_on(client):
    batches = iter(DataLoader(Numbered(4, on_item=fail_on_2), num_workers=1, client=client))
    assert [next(batches).item() for _ in range(2)] == [0, 1]
    with pytest.raises(ZeroDivisionError, match="in DataLoader worker process 0"):
        next(batches)
    assert next(batches).item() == 3


@pytest.mark.slow
def test_a_killed_worker_surfaces(daemon, run):
    code = """
        import torch
        torch.multiprocessing.set_start_method("fork")
        class Dying(torch.utils.data.IterableDataset):
            def __iter__(self):
                yield from map(torch.tensor, range(3))
                os.kill(os.getpid(), 9)
        try:
            list(shmtensor.data.DataLoader(Dying(), num_workers=1))
        except RuntimeError as error:
            say(error)
    """
    message = run(daemon, code).finish()
    assert message.startswith("DataLoader worker")
    assert "exited unexpectedly" in message or "killed by signal" in message
    daemon.wait_until_empty()


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("epochs", [4, pytest.param(50, marks=pytest.mark.slow)])
def test_epochs_with_an_early_break_leave_nothing(daemon, client, persistent, epochs):
    loader = DataLoader(
        Numbered(20, MIB // 4), num_workers=2, persistent_workers=persistent, client=client
    )
    for _ in range(epochs):
        for index, batch in enumerate(loader):
            assert batch[0, -1] == index
            if index == 2:
                break
        assert client.stats().used_bytes < 20 * MIB
    del loader, batch
    daemon.wait_until_empty()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_a_killed_trainer_leaves_nothing(daemon, client, run, method):
    code = f"""
        import torch
        torch.multiprocessing.set_start_method({method!r})
        batches = iter(shmtensor.data.DataLoader([torch.ones(9)] * 99, num_workers=2))
        batch = next(batches)
        say("training"); pause()
    """
    trainer = run(daemon, code)
    trainer.hear()
    assert client.stats().used_bytes > 0
    os.kill(trainer.pid, signal.SIGKILL)
    daemon.wait_until_empty()
    trainer.process.stdout.read()  # until multiprocessing has removed its semaphores and exited


@pytest.mark.slow
def test_batches_larger_than_dev_shm(start_daemon, run):
    small = with_small_tmpfs("/dev/shm", "64m")
    code = """
        import torch
        torch.multiprocessing.set_start_method("fork")
        rows = [torch.ones(10 << 20)] * 8
        for collate_fn in (None, lambda samples: torch.utils.data.default_collate(samples) * 2):
            loader = shmtensor.data.DataLoader(rows, 2, num_workers=2, collate_fn=collate_fn)
            say(sum(batch[-1, -1].item() for batch in loader))
    """
    daemon = start_daemon("--strategy", "file_system", "--shm-dir", "/dev/shm", prefix=small)
    assert run(daemon, code, prefix=small).finish().split() == ["4.0", "8.0"]


@pytest.mark.slow
def test_a_full_quota_is_a_clear_error(start_daemon):
    daemon = start_daemon("--max-bytes", "8MiB")
    with pytest.raises(OutOfSpaceError, match=r"no room for another batch.*of 8.0 MiB in use"):
        list(DataLoader(Numbered(20, MIB // 4), num_workers=1, client=daemon.connect()))
    gc.collect()
    daemon.wait_until_empty()


def test_share_memory_on_a_batch_spares_its_numpy_view(client):
    batches = iter(DataLoader(Numbered(60), num_workers=1, client=client))
    view = (batch := next(batches)).numpy()
    batch.share_memory_()
    del batch
    assert (sum(map(int, batches)), view.item()) == (1770, 0)


def expect_seven(batch):
    assert batch.item() == 7


def test_a_batch_as_a_new_process_argument(client):
    (batch,) = DataLoader([torch.tensor(7)], num_workers=1, client=client)
    with child("forkserver", expect_seven, batch):
        pass


def test_keeping_the_labels_keeps_no_images(daemon, client):
    samples = [(torch.zeros(MIB // 4), n) for n in range(40)]
    labels = [batch[1] for batch in DataLoader(samples, num_workers=2, client=client)]
    daemon.wait_until_empty()
    assert torch.cat(labels).tolist() == list(range(40))


def test_one_large_batch_does_not_make_every_slot_large(client):
    kept = list(
        DataLoader([torch.zeros(MIB)] + [torch.zeros(8)] * 100, num_workers=1, client=client)
    )
    assert len(kept) == 101
    assert client.stats().used_bytes < 10 * MIB


def test_a_batch_too_large_for_the_quota_costs_only_itself(start_daemon):
    client = start_daemon("--max-bytes", "8MiB").connect()
    batches = iter(
        DataLoader([torch.ones(n) for n in (1, 4 * MIB, 1, 1)], num_workers=1, client=client)
    )
    next(batches)
    with pytest.raises(OutOfSpaceError):
        next(batches)
    assert list(map(int, batches)) == [1, 1]


@pytest.mark.parametrize("crashes", [1, 3])
def test_an_epoch_carries_on_through_a_crash_while_a_worker_takes_memory(
    daemon, client, monkeypatch, crashes
):
    seal, crashed = MemfdWriter.seal, []

    def crash_at_first(segment, **options):
        if len(crashed) < crashes:
            crashed.append(os.kill(client.stats().pid, signal.SIGKILL))
        seal(segment, **options)

    monkeypatch.setattr(MemfdWriter, "seal", crash_at_first)
    loader = DataLoader(Numbered(20), num_workers=1, multiprocessing_context="fork", client=client)
    assert list(map(int, loader)) == list(range(20))
    assert client.stats().pid != daemon.pid


def test_a_trainer_killed_while_its_worker_starts_leaves_nothing(daemon, run):
    code = """
        import multiprocessing, torch
        def outlast_the_trainer(_, trainer=os.getpid()):
            while os.getppid() == trainer:
                time.sleep(0.01)
        def never_ask_for_a_batch():
            (worker,) = multiprocessing.active_children()
            say(worker.pid); pause()
            yield 0
        loader = shmtensor.data.DataLoader(
            [torch.ones(9)],
            sampler=never_ask_for_a_batch(),
            num_workers=1,
            worker_init_fn=outlast_the_trainer,
            multiprocessing_context="fork",
        )
        iter(loader)
    """
    trainer = run(daemon, code)
    worker = int(trainer.hear())
    os.kill(trainer.pid, signal.SIGKILL)
    wait_until(lambda: is_gone(worker))
    daemon.wait_until_empty()


def test_kept_masks_do_not_keep_their_images(daemon, client):
    sample = torch.ones(3, 64, 64), torch.ones(64, 64, dtype=torch.uint8)
    masks = [mask for _, mask in DataLoader([sample] * 80, 8, num_workers=1, client=client)]
    daemon.wait_until_empty()
    assert len(masks) == 10
    assert all(mask.all() for mask in masks)


def test_after_a_fork_a_write_to_a_batch_stays_in_its_process(client):
    batches = iter(DataLoader(Numbered(40, 5000), num_workers=1, client=client))
    batch = [next(batches) for _ in range(4)][3]
    assert writes_stay_apart(batch)
    assert [int(each[0, 0]) for each in batches] == list(range(4, 40))


def test_so_does_a_write_in_a_worker_that_forks(client):
    def collate(samples):
        batch = data.default_collate(samples)
        return batch, writes_stay_apart(batch)

    loader = DataLoader(Numbered(6, 5000), collate_fn=collate, client=client, **TWO_FORKS)
    assert [are_apart for _, are_apart in loader] == [True] * 6


def writes_stay_apart(batch):
    """The parent writes the first number, and the child the last, which is on another page."""
    values = batch.numpy().ravel()
    before = int(values[0])
    done, tell = os.pipe()
    pid = os.fork()
    if pid == 0:
        os.read(done, 1)
        values[-1] = -2
        os._exit(int(values[0] != before))
    values[0] = -1
    os.write(tell, b"x")
    _, status = os.waitpid(pid, 0)
    os.close(done)
    os.close(tell)
    return (status, int(values[0]), int(values[-1])) == (0, -1, before)


@pytest.mark.parametrize("forks", [20, pytest.param(300, marks=pytest.mark.slow)])
def test_memory_does_not_grow_with_the_number_of_forks(client, forks):
    loader = DataLoader(Numbered(forks, MIB // 4), num_workers=1, client=client)
    for index, batch in enumerate(loader):
        pid = os.fork()
        if pid == 0:
            os._exit(0)
        os.waitpid(pid, 0)
        assert batch[0, -1] == index
        assert client.stats().used_bytes < 10 * MIB
