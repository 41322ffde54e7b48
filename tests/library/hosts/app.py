"""What the servers run. As in the manual's recipes, it connects and follows as it is imported."""

import json
import os
import time

import numpy as np

import shmtensor

client = shmtensor.connect(timeout=60)
table = client.get("table", framework="numpy")
follower = client.follow("table", framework="numpy")
hooks = []
os.register_at_fork(after_in_child=lambda: hooks.append("ran"))


def forked():
    return [os.getpid(), hooks, follower.current().entry.version]


def wait():
    """Returns only once `publish` has run, which on one worker needs the wait to let it."""
    client.put("waiting", np.ones(1))
    client.get("published", framework="numpy", wait=60)
    while (lease := follower.current()).entry.version < 2:
        time.sleep(0.01)
    return [int(table.sum()), int(lease.tensors.sum()), repr(follower.error)]


def publish():
    return client.put("published", np.ones(1)).version


def application(environ, start_response):
    result = {"/wait": wait, "/publish": publish, "/forked": forked}[environ["PATH_INFO"]]()
    start_response("200 OK", [])
    return [json.dumps(result).encode()]
