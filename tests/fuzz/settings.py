"""Damage the daemon's file of settings. It must be read, or be refused."""

import contextlib
import json

from shmtensord.service import config
from tests.fuzz import mutate
from tests.fuzz.runner import may_refuse

SETTINGS = {"max_bytes": "1GiB", "data_dir": "data", "max_disk_bytes": "2G", "strategy": "disk"}
SETTINGS |= {"grace": "5s", "metrics": "9000", "max_entries": 5, "log_level": "info"}
PRELOAD = {"name": "w", "source": "./w", "dtype": "bf16", "subtree": ["a"], "keep": 1}
PRELOAD |= {"num_ranks": 2, "metadata": {"a": "b"}, "idle_ttl": "1h", "evictable": True}
WORDS = [*mutate.TEXTS, "50%", "unlimited", "inf", "~", "~\0", "[::1]:1", "1e999", "9" * 400 + "G"]


@contextlib.contextmanager
def target(folder):
    yield lambda random: attempt(random, folder / "settings.toml")


def attempt(random, path):
    tables = [dict(SETTINGS), dict(PRELOAD)]
    table = random.choice(tables)
    key = random.choice(list(table))
    table[key] = mutate.value(random, table[key], WORDS)
    text = "\n[[preload]]\n".join("\n".join(map(_pair, each.items())) for each in tables).encode()
    path.write_bytes(mutate.data(random, text) if random.random() < 0.2 else text)
    with may_refuse():
        config.load(["--config", str(path)])
        return True
    return False


def _pair(item):
    key, value = item
    return f"{json.dumps(key)} = {_toml(value)}"


def _toml(value):
    if type(value) is dict:
        return "{" + ", ".join(map(_pair, value.items())) + "}"
    if type(value) is list:
        return "[" + ", ".join(map(_toml, value)) + "]"
    return repr(value) if type(value) is float else json.dumps(value, default=repr)
