"""The part that the global random generators play in a build.

A generator counts only if the build draws from it, and the program has seeded it. With no seed,
one draw is as good as another, so callers share whichever was made first.
"""

import json
import random
import sys
from typing import Any, NamedTuple

from shmtensor._identity.generators import waiting_seeds

_WORD = 0xFFFFFFFF
_MAX_CHOSEN_SEED = 1 << 52  # torch seeds itself with 64 random bits
_MAX_CHOSEN_GPU_SEED = 1 << 36  # and a GPU with 53
_MAX_TABLES = 1000  # of 624 numbers each: how far ahead a stream is followed

# For each generator that a build moved: its states before and after, or None if it had no seed.
Draws = dict[str, list[str] | None]


class State(NamedTuple):
    text: str
    is_seeded: bool
    stream: Any = None  # for telling a new seed from later draws: torch's seed, or a table of words


def states() -> dict[str, State]:
    """The state of each generator whose library is loaded."""
    words = random.getstate()
    found = {"random": State(json.dumps(words), not _is_from_entropy(words[1]), words[1][:-1])}
    numpy = sys.modules.get("numpy.random")
    if numpy is not None:
        state = numpy.get_state(legacy=False)
        text = json.dumps(state, default=lambda array: array.tolist())
        is_twister = state["bit_generator"] == "MT19937"
        table = tuple(state["state"]["key"].tolist()) if is_twister else None
        # `numpy.random.seed` discards the sequence that the generator was made from.
        found["numpy"] = State(text, numpy.mtrand._rand._bit_generator._seed_seq is None, table)
    torch = sys.modules.get("torch")
    if torch is not None:
        text = torch.get_rng_state().numpy().tobytes().hex()
        seed = torch.initial_seed()
        waiting = waiting_seeds(torch.cuda) | waiting_seeds(getattr(torch, "xpu", None))
        is_seeded = seed < _MAX_CHOSEN_SEED or seed in waiting
        found["torch"] = State(text, is_seeded, seed)
        gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        offsets = {number: gpu.get_offset() for number, gpu in enumerate(gpus) if gpu.get_offset()}
        is_seeded |= bool(waiting) or any(gpu.initial_seed() < _MAX_CHOSEN_GPU_SEED for gpu in gpus)
        found["cuda"] = State(json.dumps(offsets), is_seeded)
    return found


def draws_since(before: dict[str, State]) -> Draws:
    draws: Draws = {}
    for name, new in states().items():
        old = before.get(name, State("", False))
        if name == "cuda":
            # No state matches these ends, so each seeded caller builds: to put a GPU's generator
            # where a build left it, a warm call would have to start CUDA.
            if new.text not in (old.text, "{}"):
                draws[name] = ["", ""] if old.is_seeded else None
        elif old.text != new.text:
            draws[name] = [old.text, new.text] if old.is_seeded else None
    return draws


def would_repeat(draws: Draws, start: dict[str, State]) -> bool:
    """Whether a build from these states would draw the same, or numbers that are as good."""
    seeded = {name: state.text for name, state in start.items() if state.is_seeded}
    return all(seeded.get(name) == (ends[0] if ends else None) for name, ends in draws.items())


def streams_of(draws: Draws) -> dict[str, Any]:
    return {name: state.stream for name, state in states().items() if name in draws}


def are_continued(streams: dict[str, Any], now: dict[str, State]) -> bool:
    """Whether these generators have only been drawn from since, and got no other seed."""
    return all(_leads_to(stream, now[name].stream) for name, stream in streams.items())


def _leads_to(old: Any, new: Any) -> bool:
    if not isinstance(old, tuple):
        return old is not None and old == new
    twister = random.Random(0)  # NumPy's global generator has the same algorithm
    twister.setstate((twister.VERSION, (*old, len(old)), None))
    for _ in range(_MAX_TABLES):
        if twister.getstate()[1][:-1] == new:
            return True
        twister.getrandbits(32 * len(old))
    return False


def skip(draws: Draws) -> None:
    """Leave the seeded generators where the build left them."""
    for name, ends in draws.items():
        if ends is None:
            continue
        if name == "random":
            version, words, gauss = json.loads(ends[1])
            random.setstate((version, tuple(words), gauss))
        elif name == "numpy":
            sys.modules["numpy.random"].set_state(json.loads(ends[1]))
        elif name == "torch":
            torch = sys.modules["torch"]
            torch.set_rng_state(torch.frombuffer(bytearray.fromhex(ends[1]), dtype=torch.uint8))


def _is_from_entropy(words: tuple[Any, ...]) -> bool:
    """Whether `random` is certain to have no seed, of which it keeps no record.

    Seeding mixes a key into a fixed table in two passes, and this undoes them. A chosen seed is a
    short key that repeats along the table, while the system's entropy fills all of it. The first
    draw scrambles the table, and from then on the generator counts as seeded.
    """
    *table, position = words
    if position != len(table) or table[0] != 1 << 31:
        return False
    fixed = 19650218
    previous = 0
    key = set()
    for index in range(1, len(table)):
        fixed = (_spread(fixed, 1812433253) + index) & _WORD
        mixed = ((table[index] + index) & _WORD) ^ _spread(table[index - 1], 1566083941)
        key.add((mixed - (fixed ^ _spread(previous, 1664525))) & _WORD)
        previous = mixed
    return len(key) > len(table) - 8


def _spread(word: int, factor: int) -> int:
    return (word ^ word >> 30) * factor & _WORD
