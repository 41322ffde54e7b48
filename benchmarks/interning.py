"""What `intern` costs: for the first process, for the next ones, and when nothing is left to do."""

import itertools

import torch

import shmtensor
from benchmarks.measure import private_daemon, race, ratios, report, report_times
from shmtensor._models import interning

LAYERS = 256  # of 4 MiB each


def build(value: int) -> torch.nn.ParameterList:
    return torch.nn.ParameterList(torch.full((1024, 1024), value + n / 7) for n in range(LAYERS))


def one_gibibyte(client: shmtensor.Client) -> None:
    held = build(0)
    client.intern(held)
    values = itertools.count(1)
    models = {"first": build(next(values)), "next": build(0)}

    def renew() -> None:
        for name, model in list(models.items()):
            if not shmtensor.unshared(model):
                models[name] = build(next(values) if name == "first" else 0)

    times = race(
        {
            "first": lambda: client.intern(models["first"]),
            "next": lambda: client.intern(models["next"]),
            "again": lambda: client.intern(held),
            "check": interning.let_go_if_overwritten,
            "clone": lambda: [each.detach().clone() for each in held],
        },
        rounds=5,
        between=renew,
    )
    report("seconds to intern 1 GiB that is new", times["first"], "<= 1")
    report("seconds to intern 1 GiB that has an entry", times["next"], "<= 1")
    report("interning new weights / cloning them", ratios(times["first"], times["clone"]))
    report("cloning / interning what is interned", ratios(times["clone"], times["again"]), ">= 10")
    report_times(times)


def main() -> None:
    with private_daemon() as client:
        one_gibibyte(client)


if __name__ == "__main__":
    main()
