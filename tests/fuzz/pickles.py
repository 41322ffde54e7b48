"""Change a pickle by its opcodes, since few changes of its bytes leave one that runs."""

import pickle
import pickletools

from tests.fuzz import mutate

NAMES = [
    *["builtins bytearray", "builtins set", "builtins complex", "_codecs encode", "numpy dtype"],
    *["collections OrderedDict", "collections Counter", "collections deque", "pathlib PosixPath"],
    *["torch Size", "torch Tensor", "torch FloatTensor", "torch device", "torch float16"],
    *["torch LongStorage", "torch QInt8Storage", "torch.storage UntypedStorage", "torch strided"],
    *["torch._utils _rebuild_parameter", "torch._utils _rebuild_tensor_v2", "__torch__ Module"],
]
TEXTS = [*mutate.TEXTS, "1", "meta", "cuda:0", "module", "O", "U9", "M8", ">", "\ud800"]


def split(data):
    """The opcodes of a run of pickles, each with its argument, and the bytes after the last."""
    codes = []
    while data[:1] == pickle.PROTO:
        found = list(pickletools.genops(data))
        ends = [start for _, _, start in found[1:]] + [found[-1][2] + 1]
        spans = zip(found, ends, strict=True)
        codes += [data[start:end] for (code, _, start), end in spans if code.name != "FRAME"]
        data = data[ends[-1] :]
    return codes, data


def changed(random, codes):
    codes = list(codes)
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        at, choice = random.randrange(len(codes)), random.randrange(10)
        if choice == 0:
            codes[at] = random.choice([b"", codes[at] * 2, random.choice(codes)])
        elif choice == 1:
            codes[at] = mutate.data(random, codes[at])
        elif places := [n for n, code in enumerate(codes) if code and code[0] in b"KMJX\x8cc\x89N"]:
            at = random.choice(places)
            codes[at] = _anything(random) if choice < 4 else _similar(random, codes[at])
    return b"".join(codes)


def _push(value):
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]


def _name(random):
    return b"c" + random.choice(NAMES).replace(" ", "\n").encode() + b"\n"


def _similar(random, code):
    if code[0] in b"KMJ":
        return _push(random.choice([*mutate.NUMBERS, *range(8), 1 << 70, 1 << 20_000]))
    return _name(random) if code.startswith(pickle.GLOBAL) else _push(random.choice(TEXTS))


def _anything(random):
    """Opcodes that push one value."""
    number = random.choice(mutate.NUMBERS)
    match random.randrange(12):
        case 0:  # each level holds the last one twice
            return b"K\0" + b"q\xffh\xff\x86" * random.choice([3, 60])
        case 1:
            return b"K\0" + pickle.TUPLE1 * random.choice([60, 200, 200, 200_000])
        case 2:  # a list of itself
            return b"]q\xffh\xffa"
        case 3:
            sized = [pickle.BINBYTES8, pickle.BINUNICODE8, pickle.BYTEARRAY8, pickle.FRAME]
            return random.choice(sized) + (number % 2**64).to_bytes(8, "little")
        case 4 | 5 | 6:
            argument = random.choice([_push(number), _anything(random)])
            return _name(random) + argument + pickle.TUPLE1 + pickle.REDUCE
        case 7:
            return pickle.BINGET + bytes([random.randrange(30)])
    return _push(random.choice(mutate.OTHERS))
