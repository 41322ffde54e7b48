"""A SharedList's record must decode to views within the list's bytes, or be refused."""

import collections
import contextlib
import io
from pathlib import Path, PurePosixPath

import msgpack
import numpy as np
import torch
from PIL import Image

from shmtensor._items import records
from shmtensor._items.codecs import Coder
from shmtensor._tree import dtypes, node_types
from tests.fuzz import bounds, mutate
from tests.fuzz.runner import may_refuse

WORDS = [*dtypes.ITEMSIZES, "O", "O", "i8,O", "T", "V8", "(2,)i4", "|S3", "<U1", "<M8[ns]", "S0"]
WORDS += [*node_types.TABLE, "PIL.Image"]
ITEMS = [
    (1, "a", {2: None}),
    1 << 70,
    1j,
    Path("a"),
    PurePosixPath("b"),
    np.float32(1),
    np.ones((2, 3)),
    np.array(["ab"]),
    torch.ones(2, 3),
    torch.ones(2).bfloat16(),
    torch.empty(0, 2),
    range(3),
    torch.ones(2, 3).t(),
    torch.eye(2).to_sparse(),
    torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8),
    collections.OrderedDict(a=torch.float16, b=torch.Size([1]), c=torch.device("cpu")),
    collections.namedtuple("Point", "x y")(1, 2),
    collections.defaultdict(list, a=collections.Counter(b=1)),
]


def _images():
    for kind, mode in (("GIF", "P"), ("TIFF", "L"), ("PNG", "RGB")):
        file = io.BytesIO()
        first, second = (Image.new("L", (2, 2), shade).convert(mode) for shade in (0, 255))
        first.save(file, kind, save_all=True, append_images=[second], dpi=(72, 72))
        yield Image.open(file)
    yield first


@contextlib.contextmanager
def target(folder):
    items = [*ITEMS, *_images()]
    coders = [Coder(repr, type) if type(item) is range else None for item in items]
    samples = [
        msgpack.unpackb(records.Encoder(16, coder, as_is=True).encode(item, ""))
        for item, coder in zip(items, coders, strict=True)
    ]
    yield lambda random: attempt(random, random.choice(samples))


def attempt(random, sample):
    payload = mutate.packed(random, msgpack.unpackb(sample.data, strict_map_key=False), WORDS)
    kind = sample.code if random.random() < 0.9 else random.randrange(14)
    packed = msgpack.packb(msgpack.ExtType(kind, payload))
    for _ in range(random.choices([0, 1, 1000], [80, 19, 1])[0]):
        packed = msgpack.packb(msgpack.ExtType(records.Extension.TUPLE, b"\x91" + packed))
    if random.random() < 0.1:
        packed = mutate.data(random, packed)
    data = np.full(256, 1, np.uint8)
    with may_refuse():
        for start, stop in bounds.spans(records.decode(packed, data, random.choice([None, type]))):
            assert data.ctypes.data <= start <= stop <= data.ctypes.data + len(data)
        return True
    return False
