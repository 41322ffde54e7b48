"""A worker for test_shared_list.py. It is apart so that a new process need not import torch."""


def private_kib():
    with open("/proc/self/smaps_rollup") as rollup:
        return next(int(line.split()[1]) for line in rollup if line.startswith("Anonymous"))


def three_epochs(shared, worker, results):
    before = private_kib()
    total = sum(shared[n]["label"] for _ in range(3) for n in range(worker, len(shared), 4))
    results.put((private_kib() - before, total))
