"""What a released client pickles, today's loads: in a worker started after an upgrade, say."""

import pickle

import torch

import shmtensor
from tests.harness import mapped_file

PICKLE_EVERYTHING = """
    import pickle, torch
    from multiprocessing.reduction import ForkingPickler
    from shmtensor.data import DataLoader, SharedList, batches
    from shmtensor.models import _LossCheck

    quantized = torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)
    entry = client.put("w", {"plain": torch.arange(4), "quantized": quantized})
    client.share("shared", shared := torch.ones(2))
    patched = client.get("w")["plain"]
    patched[0] = 9
    model = torch.nn.Identity()
    model.register_forward_pre_hook(_LossCheck())  # as on any model that was bound on a GPU
    things = {
        "client": client,
        "entry": entry,
        "stats": client.stats(),
        "error": shmtensor.NotFoundError("gone"),
        "lease": client.lease("w", keys=["plain"], framework="numpy"),
        "records": SharedList([{"a": 1}], client=client),
        "loader": DataLoader([1, 2], batch_size=2, client=client),
        "collate_fn": batches.open_route(client.connection, sum)[0],
        "model": model,
        "tensors": client.get("w") | {"patched": patched, "shared": shared},
    }
    open(os.environ["FILE"], "wb").write(ForkingPickler.dumps(things))
    say("pickled"); pause()
    say(shared.tolist())
"""


def test_released_pickles_load(daemon, client, run, released, tmp_path):
    sender = run(daemon, PICKLE_EVERYTHING, released.env | {"FILE": tmp_path / "pickle"})
    sender.hear()
    things = pickle.loads((tmp_path / "pickle").read_bytes())

    assert things["client"].info("w").created == things["entry"].created
    assert things["stats"].pid == daemon.pid
    assert type(things["error"]) is shmtensor.NotFoundError
    assert repr(things["lease"].tensors) == "{'plain': array([0, 1, 2, 3])}"
    assert list(things["records"]) == [{"a": 1}]
    assert [batch.tolist() for batch in things["loader"]] == [[1, 2]]
    assert things["collate_fn"]([torch.ones(1)] * 2).tolist() == [2]
    assert things["model"](5) == 5
    tensors = things["tensors"]
    assert (tensors["plain"].tolist(), tensors["patched"][0]) == ([0, 1, 2, 3], 9)
    assert "shmtensor" in mapped_file(tensors["plain"])
    assert torch.equal(tensors["quantized"].dequantize(), torch.ones(2))
    tensors["shared"] += 1
    sender.resume()
    assert sender.finish() == "[2.0, 2.0]"
