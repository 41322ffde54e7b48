"""The Kubernetes recipe: its schema, and its layout with namespaces in place of containers."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import kubernetes_validate
import numpy as np
import psutil
import pytest
import yaml

from tests.harness import PATIENCE, ROOT, is_gone, stop, wait_until

MANIFEST = (ROOT / "kubernetes/deployment.yaml").read_text()
POD = yaml.safe_load(MANIFEST)["spec"]["template"]["spec"]
(SIDECAR,) = POD["initContainers"]
(WORKER,) = POD["containers"]
OLDEST = "1.29"  # the first Kubernetes that has sidecars by default
APART = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
# A user namespace gives the pod's uid and no capabilities, and can still read root's Python.
AS_USER = [
    "unshare",
    f"--map-user={POD['securityContext']['runAsUser']}",
    f"--map-group={POD['securityContext']['runAsGroup']}",
]

SERVE = """
import os, sys
import numpy as np
import shmtensor
client = shmtensor.connect(label="worker", timeout=60)
held = []
def get(name):
    held.append(client.get(name, framework="numpy"))
    return int(held[-1].sum())
for line in sys.stdin:
    print(eval(line), flush=True)
"""


def test_the_manifest_fits_the_schema():
    kubernetes_validate.validate(yaml.safe_load(MANIFEST), OLDEST, strict=True)
    misspelt = yaml.safe_load(MANIFEST.replace("startupProbe", "startProbe"))
    with pytest.raises(kubernetes_validate.ValidationError, match="startProbe"):
        kubernetes_validate.validate(misspelt, OLDEST, strict=True)


class Container:
    """One of the manifest's containers, with its own pids, mounts and /dev/shm."""

    def __init__(self, spec, volumes, folder):
        self._spec = spec
        self._environment = {each["name"]: each["value"] for each in spec["env"]}
        self._environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        steps = []
        for mount in spec["volumeMounts"]:
            target = Path(mount["mountPath"])
            steps.append(["mount", "-n", "-t", "tmpfs", "tmpfs", str(target.parent)])
            steps.append(["mkdir", str(target)])
            steps.append(["mount", "-n", "--bind", str(volumes[mount["name"]]), str(target)])
        steps.append(["mount", "-n", "-t", "tmpfs", "-o", "size=64m", "tmpfs", "/dev/shm"])
        steps.append(["exec", *AS_USER, *spec["command"]])
        self.process = subprocess.Popen(
            [*APART, "sh", "-c", " && ".join(map(shlex.join, steps))],
            cwd=folder,
            env=self._environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        (self.init,) = wait_until(psutil.Process(self.process.pid).children)
        wait_until(lambda: self.init.name() not in ("unshare", "sh"))

    def passes(self, probe):
        enter = ["nsenter", f"--target={self.init.pid}", "--mount", "--pid", *AS_USER]
        command = [*enter, *self._spec[probe]["exec"]["command"]]
        return subprocess.run(command, env=self._environment, timeout=PATIENCE).returncode == 0

    def ask(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        return self.process.stdout.readline().strip()

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.init.kill()
        self.process.wait(PATIENCE)
        self.process.stdin.close()
        self.process.stdout.close()


@pytest.fixture
def namespaces():
    if os.geteuid() or subprocess.run([*APART, *AS_USER, "true"], capture_output=True).returncode:
        pytest.skip("this needs root, and a machine that gives namespaces")


@pytest.fixture
def start(namespaces, tmp_path):
    """Starts a container on the pod's volumes, which have an emptyDir's mode."""
    (tmp_path / "serve.py").write_text(SERVE)
    with contextlib.ExitStack() as stack:
        volumes = {}
        for volume in POD["volumes"]:
            parent = "/dev/shm" if volume["emptyDir"].get("medium") == "Memory" else tmp_path
            folder = Path(tempfile.mkdtemp(prefix="test-", dir=parent))
            stack.callback(shutil.rmtree, folder)
            folder.chmod(0o777)
            volumes[volume["name"]] = folder

        def start(spec):
            container = Container(spec, volumes, tmp_path)
            stack.callback(container.kill)
            if "startupProbe" in spec:
                wait_until(lambda: container.passes("startupProbe"))
            return container

        yield start


@pytest.mark.slow
def test_the_life_of_a_pod(start):
    sidecar = start(SIDECAR)
    publisher = start(WORKER)
    reader = start(WORKER)
    assert publisher.ask("os.getuid(), os.getpid()") == "(1000, 1)"
    # More than /dev/shm holds, and than a repeated get keeps an fd for.
    large = 80 << 20
    assert publisher.ask(f"client.put('large', np.ones({large}, 'u1')).version") == "1"
    assert publisher.ask("client.put('small', np.ones(3)).version") == "1"
    assert publisher.ask("client.put('saved', np.ones(5), strategy='disk').version") == "1"
    assert reader.ask("{get('large') for _ in range(3)}") == str({large})
    assert reader.ask("{get('small') for _ in range(3)}") == "{3}"
    assert publisher.ask("client.put('small', np.ones(4)).version") == "2"
    assert reader.ask("get('small'), get('small')") == "(4, 4)"
    holders = "{(each.pid, each.label) for each in client.info('large').holders}"
    assert publisher.ask(holders) == "{(None, 'worker')}"

    publisher.kill()
    publisher = start(WORKER)
    assert publisher.ask("get('small')") == "4"

    assert sidecar.passes("livenessProbe")
    (serving,) = sidecar.init.children()
    stop(serving.pid)
    assert not sidecar.passes("livenessProbe")
    sidecar.kill()
    assert is_gone(serving.pid)
    assert reader.ask("int(held[0].sum())") == str(large)
    sidecar = start(SIDECAR)
    assert reader.ask("get('large'), get('small'), get('saved')") == str((large, 4, 5))
    assert publisher.ask("client.put('small', np.ones(6)).version") == "3"
    assert reader.ask("get('small')") == "6"

    reader.kill()
    wait_until(lambda: publisher.ask(holders) == "set()")
    publisher.kill()
    sidecar.init.terminate()
    assert sidecar.process.wait(PATIENCE) == 0


@pytest.mark.slow
def test_a_repeated_get_in_a_container_where_the_reader_has_the_daemons_pid(
    namespaces, daemon, client, run
):
    """The path to the daemon's fd then leads to one of the reader's, which may be any file."""
    for number in range(30):  # so that the daemon's fd is above those that the reader has open
        client.put(f"filler{number}", np.ones(1))
    client.put("w", np.ones(4))
    code = f"""
        import tempfile
        from shmtensor._entries import repeating
        with open("/proc/sys/kernel/ns_last_pid", "w") as last:
            last.write("{daemon.pid - 1}")
        if os.fork():
            sys.exit(os.wait()[1])
        assert os.getpid() == {daemon.pid}
        client = shmtensor.connect({str(daemon.address)!r}, timeout=60)
        other = tempfile.TemporaryFile()
        other.truncate(1 << 21)
        client.get("w", framework="numpy")
        (path,) = repeating._remembered.popitem()[1].permit.paths
        fd = int(os.path.basename(path))
        while os.dup(other.fileno()) < fd - 1:
            pass
        client.get("w", framework="numpy")
        assert [each.paths for each in repeating._remembered.values()] == [[path]]
        assert os.dup(other.fileno()) == fd
        say(client.get("w", framework="numpy").tolist())
    """
    assert run(None, code, prefix=APART).finish() == "[1.0, 1.0, 1.0, 1.0]"
