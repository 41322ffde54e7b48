"""A damaged checkpoint must be inspected and loaded, or be refused with one of our errors."""

import contextlib
import functools
import shutil

import torch

from shmtensor._checkpoints import sources
from shmtensor._checkpoints.contents import ReadRequest
from shmtensor_ctl.inspection import report
from tests.fuzz import bounds, checkpoint_files
from tests.fuzz.runner import may_refuse
from tests.fuzz.serving import daemon_in


@contextlib.contextmanager
def target(folder):
    torch.set_num_threads(1)  # a forked child would wait for the parent's pool
    makers = checkpoint_files.makers()
    with daemon_in(folder) as daemon:
        connect = functools.cache(daemon.connect)
        yield lambda random: attempt(random, random.choice(makers), folder / "model", connect())


def attempt(random, make, folder, client):
    shutil.rmtree(folder, ignore_errors=True)
    for name, data in (files := make(random)).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    source = random.choice([folder, folder, data if len(files) == 1 else folder / name])
    options = random.choice([{}, {}, {"dtype": "float16"}, {"subtree": "w", "strip_prefix": "a."}])
    with may_refuse():
        report.of(sources.read(source, ReadRequest()))
    with may_refuse():
        client.put_checkpoint("w", source, progress=False, **options)
        with may_refuse():
            bounds.check_mapped(tree := client.get("w"))
            bounds.expand_composites(tree)
        return True
    return False
