"""Small random changes to bytes, and to the plain data of msgpack and JSON."""

import functools
import json
import math
import zlib

import msgpack

NUMBERS = [-1, 0, 1, 2, 3, 4, 7, 8, 16, 64, 65, 255, 4096, 10**9]
NUMBERS += [2**31 - 1, 2**31, 2**32, 2**40, 2**61, 2**62, 2**63 - 1, 2**63, 2**64 - 1, -(2**63)]
TEXTS = ["", "x", "0", "-1", "\0", "\n", "é", "²", "٣", "*", "[", "../x", "9" * 30, "x" * 5000]
OTHERS = [None, True, False, 0.5, -1.0, 1e308, math.inf, math.nan, b"", b"\xc1", [], {}, [[]]]
EXTENSIONS = [msgpack.ExtType(1, b""), msgpack.Timestamp(1)]

_DEEP = [b"\x91" * 1000, b"\x81\xa1k" * 1000, b"\x91" * 5000]
# Each array claims as many items as the input has bytes, which msgpack allows.
_HOLLOW = b"\xdd\x00\x04\x00\x00" * 1000 + bytes(1 << 18)
_MARK = "a place for raw bytes"


def data(random, original):
    changed = bytearray(original)
    for _ in range(random.choice([1, 1, 2, 4])):
        at, length = random.randrange(len(changed) + 1), random.choice([1, 2, 4, 8])
        match random.randrange(7):
            case 0:
                del changed[at:]
            case 1:
                del changed[at : at + length]
            case 2:
                changed[at:at] = changed[random.randrange(at + 1) : at]
            case 3:
                number = random.choice(NUMBERS) % 256**length
                changed[at : at + length] = number.to_bytes(
                    length, random.choice(["big", "little"])
                )
            case 4 if at < len(changed):
                changed[at] ^= 1 << random.randrange(8)
            case _:
                changed[at : at + 1] = random.randbytes(1)
    return bytes(changed)


def value(random, original, words=()):
    """A changed copy. `words` are more values, of the kinds that mean something to the parser."""
    root = [_copy(original)]
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        places = list(_places(root))
        parent, key = random.choice(places)
        choice = random.randrange(12)
        if choice == 0 and parent is not root:
            del parent[key]
        elif choice == 1 and parent is not root and type(parent) is list:
            parent.insert(key, _copy(parent[key]))
        elif choice == 1 and type(parent) is dict:
            parent[random.choice(TEXTS)] = parent.pop(key)
        elif choice == 2:
            other, other_key = random.choice(places)
            parent[key] = _copy(other[other_key])
        elif choice < 6:
            parent[key] = _copy(
                random.choice(random.choice([NUMBERS, TEXTS, OTHERS, words or [0]]))
            )
        else:
            parent[key] = _similar(random, parent[key], words)
    return root[0]


def packed(random, original, words=()):
    """`original` as msgpack, changed before it is packed or after."""
    if (choice := random.randrange(20)) < 3:
        return data(random, msgpack.packb(original))
    if choice > 3:
        return msgpack.packb(value(random, original, [*words, *EXTENSIONS]))
    root = [_copy(original)]
    parent, key = random.choice(list(_places(root)))
    parent[key], raw = _MARK, random.choice([*_DEEP, _HOLLOW]) + b"\0"
    return msgpack.packb(root[0]).replace(msgpack.packb(_MARK), raw)


def json_text(random, original, words=()):
    """`original` as the bytes of JSON, changed before it is written or after."""
    choice = random.randrange(20)
    if choice == 0:
        return random.choice([b"[", b'{"k":']) * 100_000
    if choice < 4:
        return data(random, json.dumps(original).encode())
    return json.dumps(value(random, original, words), default=repr).encode()


def compressed(random, original):
    """`original` in a damaged zlib stream, or a stream that holds more than the cap on memory."""
    return bomb() if random.random() < 0.02 else data(random, zlib.compress(original))


@functools.cache
def bomb():
    """After a full flush a block stands alone, so it can be repeated. The stream has no end."""
    compressor = zlib.compressobj()
    first, block = (
        compressor.compress(bytes(1 << 20)) + compressor.flush(zlib.Z_FULL_FLUSH) for _ in range(2)
    )
    return first + block * 1024


def _similar(random, old, words):
    """Of the same type, so that it gets past the first check."""
    if type(old) is int:
        near = [each for each in (old - 1, old + 1, old * 2, old // 2) if -(2**63) <= each < 2**64]
        return random.choice(random.choice([NUMBERS, near or NUMBERS]))
    if type(old) is bytes:
        return data(random, old)
    if type(old) is list:
        return random.choice([old[::-1], old[1:], _copy(old * 2), _copy(old[:1] * 70), [old]])
    alike = [each for each in [*(words or TEXTS), *OTHERS] if type(each) is type(old)]
    return _copy(random.choice(alike or TEXTS))


def _places(node):
    for key in node if type(node) is dict else range(len(node)) if type(node) is list else ():
        yield node, key
        yield from _places(node[key])


def _copy(node):
    if type(node) is dict:
        return {key: _copy(child) for key, child in node.items()}
    return [_copy(child) for child in node] if type(node) in (list, tuple) else node
