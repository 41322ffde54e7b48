"""Makers of damaged checkpoints. Each takes `random`, and gives the files of one by name."""

import argparse
import collections
import io
import json
import re
import zipfile
from functools import partial
from pathlib import PurePosixPath

import numpy as np
import torch

from shmtensor._checkpoints import ties
from shmtensor._checkpoints.formats.safetensors import DTYPES
from shmtensor._checkpoints.torch_export import TorchFile
from tests.fuzz import mutate, pickles
from tests.library.checkpoints.samples import Tied, raw_safetensors, weights

WORDS = [*DTYPES, "F6_E2M3", "\ud800", "a.safetensors", "b.safetensors", ".", 1 << 70, 10**4000]
NUMPY_WORDS = ["<f4", ">i2", "|b1", "O", "<U3", "|S0", "V4", ">M8[s]", ">c8", "(2,)i4", "<f16"]
NUMPY_WORDS += [">U99999999", ">S3", "<M8[0s]", 1 << 70, [["a", "<i4"]]]


def makers():
    dense, scales = torch.arange(12.0).view(3, 4), torch.ones(3)
    arrays = [np.arange(3), np.float32(1), np.ones((2, 2), order="F"), np.ones(1, "M8[s]")]
    extras = [argparse.Namespace(a=1), PurePosixPath("a"), {1}, 1j, bytearray(b"a"), b"b", range(2)]
    extras += [collections.deque([1]), collections.Counter("a"), {(1, 2): 3}, torch.Size([1])]
    kinds = [torch.nn.Parameter(dense), torch.ones(2, dtype=torch.uint16), torch.device("cpu")]
    quantized = torch.quantize_per_channel(dense, scales, scales.long(), 0, torch.qint8)
    archives = [
        _saved(weights()),
        _saved({"w": [dense, dense[1:], dense[:, 1]], "kinds": kinds, "note": "x"}),
        _saved({"w": [dense.to_sparse(), dense.to_sparse_csr()], "note": "x"}),
        _saved({"w": quantized, "note": "x"}),
        _saved({"w": arrays, "extras": extras}),
        _saved({"w": arrays, "extras": extras, "meta": dense.to("meta")}, pickle_protocol=5),
        _saved(torch.nn.Linear(1, 1)),
        _exported({"w": collections.defaultdict(list, a=dense)}),
        *([_script()] if hasattr(torch.jit, "script") else []),
    ]
    found = [safetensors, safetensors, index, ranks, ranks, npy, npz]
    found += [partial(torch_zip, *_members(archive)) for archive in archives]
    for tree in ({"w": dense, "note": "x"}, {"w": [dense, dense[:, 1]], "note": "x"}):
        data = _saved(tree, _use_new_zipfile_serialization=False)
        # Its storage's key is an address, which differs from run to run.
        data = re.sub(rb"X.\0\0\0\d{6,}", b"X\1\0\0\0" + b"0", data, flags=re.S)
        found.append(partial(torch_legacy, *pickles.split(data)))
    return found


def _saved(tree, **options):
    torch.save(tree, file := io.BytesIO(), **options)
    return file.getvalue()


def _exported(tree):
    file = io.BytesIO()
    TorchFile("w", tree, {"note": "x"}).write(file)
    return file.getvalue()


def _script():
    torch.manual_seed(0)
    torch.jit.save(torch.jit.script(Tied()), file := io.BytesIO(), {"note": "x"})
    return file.getvalue()


def _members(data):
    """Less those that differ from run to run, and with the opcodes of `data.pkl`."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        names = [name for name in archive.namelist() if not name.endswith(("debug_pkl", "_id"))]
        members = {name: archive.read(name) for name in sorted(names)}
    return members, pickles.split(members["archive/data.pkl"])[0]


def _zip(random, members):
    methods = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2]
    (method,) = random.choices(methods, [30, 10, 1])
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
        if random.random() < 0.1:  # the table of contents is written from these
            field = random.choice(["file_size", "compress_size", "header_offset", "CRC"])
            number = random.choice(mutate.NUMBERS) % (2**32 if field == "CRC" else 2**64)
            setattr(random.choice(archive.infolist()), field, number)
    return _sometimes_damaged(random, file.getvalue())


def _sometimes_damaged(random, data):
    return mutate.data(random, data) if random.random() < 0.1 else data


def _json(random, value):
    text = json.dumps(mutate.value(random, value, WORDS), default=repr)
    return text.replace("[", "[" * 5000, 1) if random.random() < 0.02 else text


def _header(**shapes):
    header, end = {}, 0
    for key, shape in shapes.items():
        span = [end, end := end + 4 * int(np.prod(shape))]
        header[key] = {"dtype": "F32", "shape": shape, "data_offsets": span}
    return header, bytes(end)


def safetensors(random):
    header, data = _header(w=[2, 3], copy=[2, 3], scalar=[], empty=[0, 2])
    if random.random() < 0.2:
        note = mutate.json_text(random, {"copy": "w"}, [*header]).decode(errors="replace")
        header["__metadata__"] = {ties.NOTE: note}
        return {"model.safetensors": raw_safetensors(json.dumps(header).encode(), data)}
    text = _json(random, header | {"__metadata__": {"format": "pt"}}).encode()
    return {"model.safetensors": _sometimes_damaged(random, raw_safetensors(text, data))}


def index(random):
    fields = {"metadata": {}, "weight_map": {"w": "a.safetensors", "v": "b.safetensors"}}
    files = {
        "model.safetensors.index.json": _sometimes_damaged(random, _json(random, fields).encode()),
        "a.safetensors": raw_safetensors(*_header(w=[2])),
        "b.safetensors": raw_safetensors(*_header(v=[2])),
    }
    if random.random() < 0.7:
        return files
    files["model.safetensors.index.json"] = json.dumps(fields).encode()
    pipeline = {"model_index.json": _json(random, {"unet": ["a", "B"], "vae": ["a", "C"]}).encode()}
    return pipeline | {f"unet/{name}": data for name, data in files.items()}


def ranks(random):
    files, wrong, ones = {}, random.randrange(2), [1] * random.choice([0, 0, 0, 30, 70])
    for rank in range(2):
        header, data = _header(w=[2, 3, *ones], empty=[0, 1])
        corner = [0, 3 * rank, *(rank * random.randrange(2) * each for each in ones)]
        if ones and random.random() < 0.5:
            corner[2:] = ones
        places = {"w": {"saved_offsets": corner}, "empty": {"saved_offsets": [0, rank]}}
        part = random.choice(["places", "places", "header"]) if rank == wrong else None
        text = _json(random, places) if part == "places" else json.dumps(places)
        header["__metadata__"] = {"DCP_SHARDING_INFO": text}
        name = f"shard-{rank + 1:05}-model-00001-of-00001.safetensors"
        text = _json(random, header) if part == "header" else json.dumps(header)
        files[name] = raw_safetensors(text.encode(), data)
    return files


def _npy(random):
    descr, order, shape = "<f4", random.choice([False, True]), random.choice([[2, 3], [0, 2], []])
    fields = {"descr": descr, "fortran_order": order, "shape": shape}
    fields = mutate.value(random, fields, NUMPY_WORDS)
    text = repr(fields).replace("[", "(").replace("]", ",)").replace("(,)", "()")
    text = re.sub(r"M8\((\w+),\)", r"M8[\1]", text).encode()
    major, width = random.choice([(1, 2), (2, 4), (3, 4)])
    length = (len(text) if random.random() < 0.95 else random.choice(mutate.NUMBERS)) % 256**width
    return b"\x93NUMPY" + bytes([major, 0]) + length.to_bytes(width, "little") + text + bytes(96)


def npy(random):
    return {"model.npy": _sometimes_damaged(random, _npy(random))}


def npz(random):
    return {"model.npz": _zip(random, {"w.npy": _npy(random), "note": b"x"})}


def torch_zip(members, codes, random):
    members, name = dict(members), random.choice(list(members))
    if (choice := random.randrange(10)) == 0:
        del members[name]
    elif choice < 7 and "archive/shmtensor.json" in members:
        name = "archive/shmtensor.json"
        members[name] = mutate.json_text(random, json.loads(members[name]))
    elif choice < 3:
        members[name] = mutate.data(random, members[name])
    else:
        members["archive/data.pkl"] = pickles.changed(random, codes)
    return {"model.pt": _zip(random, members)}


def torch_legacy(codes, data, random):
    return {"model.pt": _sometimes_damaged(random, pickles.changed(random, codes) + data)}
