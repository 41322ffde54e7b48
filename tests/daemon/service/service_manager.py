"""A real systemd that runs the units as shipped, in namespaces and a cgroup of its own.

It is always `systemd --user`, which boots nothing. For the system units it runs as root, and so
can apply their `User=` and their sandbox.
"""

import contextlib
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.harness import PATIENCE, ROOT, wait_until

SYSTEMD = "/lib/systemd/systemd"
PYTHON = "/usr/bin/python3"  # the tests' own may be in a folder that other users cannot read
PACKAGES = Path(psutil.__file__).parents[1]  # where the tests' dependencies are installed
UNSHARE = ["unshare", "--mount", "--pid", "--cgroup", "--net", "--ipc", "--uts", "--mount-proc"]
UNSHARE += ["--kill-child"]
SERVICE = "shmtensord.service"
ALICE, BOB, DAEMON, TEAM = 61001, 61002, 61003, 61004

_MOUNTS = """
mount --bind -o ro "$1" "$0/source"
mount --bind -o ro "$2" "$0/packages"
mount --rbind "$0" /run
mount --bind /run/bin /usr/local/bin
mount --bind /run/etc/passwd /etc/passwd
mount --bind /run/etc/group /etc/group
for folder in /dev/shm /tmp /var/tmp; do mount -t tmpfs tmpfs $folder; done
mount -t cgroup2 cgroup2 /sys/fs/cgroup
shift 2; cd /; umask 0
"$@" & wait $!  # not exec: as PID 1, systemd would try to boot the machine
"""


def _succeeds(*command):
    return shutil.which(command[0]) and not subprocess.run(command, capture_output=True).returncode


def _new_cgroup():
    if not (os.path.exists(SYSTEMD) and shutil.which("systemd-sysusers")):
        pytest.skip("systemd is not installed")
    if os.geteuid() or not _succeeds(*UNSHARE, "true"):
        pytest.skip("only root, with the right to make namespaces, can start a systemd for a test")
    same_version = f"import sys; assert sys.version_info[:2] == {sys.version_info[:2]}"
    if not _succeeds(PYTHON, "-c", same_version):
        pytest.skip(f"{PYTHON} is not the version that the tests' packages are for")
    if not all(folder.stat().st_mode & stat.S_IXOTH for folder in (ROOT, PACKAGES)):
        pytest.skip("other users cannot read the checkout or its packages")
    own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    for mount in psutil.disk_partitions(all=True):
        if mount.fstype == "cgroup2":
            with contextlib.suppress(OSError):
                return Path(tempfile.mkdtemp(prefix="test-", dir=Path(mount.mountpoint, own)))
    pytest.skip("there is no writable cgroup2 hierarchy")


def _as(uid, groups=()):
    extra = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", extra]


class ServiceManager:
    """`folder` is its /run. `scope` is "user", for Alice's own manager, or "system"."""

    def __init__(self, folder, scope):
        self.folder, self._cgroup, self._process = folder, _new_cgroup(), None
        self._scope, self._uid = scope, ALICE if scope == "user" else 0
        self._environment = {
            "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": "/run/home",
            "XDG_RUNTIME_DIR": "/run/alice" if scope == "user" else "/run",
            "XDG_STATE_HOME": "/run/state",
            "XDG_CONFIG_HOME": "/run/etc",
            "SYSTEMD_UNIT_PATH": "/run/units",
            "SYSTEMD_GENERATOR_PATH": "/run/none",
            "SYSTEMD_ENVIRONMENT_GENERATOR_PATH": "/run/none",
            "PYTHONPATH": "/run/source:/run/source/daemon:/run/source/clients:/run/packages",
        }

    def write(self, path, text, mode=0o644):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_text(text)
        (self.folder / path).chmod(mode)

    def install_command(self, prelude=""):
        """Write the `shmtensord` that the units run, with some code ahead of its `main`."""
        script = f"#!{PYTHON}\n{prelude}\nfrom shmtensord.cli import main\nmain()\n"
        for folder in ("bin", "home/.local/bin"):
            self.write(f"{folder}/shmtensord", script, 0o755)

    def _install(self):
        self.folder.chmod(0o755)
        for name in ("source", "packages", "systemd/system", "alice", "state"):
            (self.folder / name).mkdir(parents=True)
        shutil.copytree(ROOT / "systemd" / self._scope, self.folder / "units", dirs_exist_ok=True)
        for target in ("default", "basic", "sockets", "shutdown"):
            self.write(f"units/{target}.target", "[Unit]\nDescription=Nothing\n")
        self.write(f"units/{SERVICE}.d/log.conf", "[Service]\nStandardOutput=append:/run/log\n")
        self.write("log", "", 0o666)
        self.install_command()
        self.write("etc/shmtensord.toml", (ROOT / "daemon/shmtensord.toml").read_text())
        accounts = f"u root 0\nu alice {ALICE}\nu bob {BOB}\ng shmtensor {DAEMON}\ng team {TEAM}\n"
        accounts += (ROOT / "systemd/shmtensor.sysusers").read_text()
        sysusers = ["systemd-sysusers", "--root", self.folder, "-"]
        subprocess.run(sysusers, input=accounts.encode(), check=True, capture_output=True)
        # Before version 254, a user's manager makes state folders beside the settings.
        owned = [self.folder / name for name in ("alice", "state", "etc")]
        for path in (*owned, self._cgroup, *self._cgroup.glob("cgroup.*")):
            os.chown(path, self._uid, self._uid)

    def boot(self):
        self._install()
        join = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', self._cgroup]
        mount = ["sh", "-ec", _MOUNTS, self.folder, ROOT, PACKAGES]
        systemd = [*_as(self._uid), SYSTEMD, "--user", "--log-target=null"]
        with (self.folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                [*join, *UNSHARE, *mount, *systemd],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        socket = self.folder / ("alice" if self._uid else "") / "systemd/private"
        wait_until(lambda: socket.exists() or self._process.poll() is not None)
        assert self._process.poll() is None, self.log()
        (self._init,) = psutil.Process(self._process.pid).children()
        self.systemctl("start", "shmtensord.socket")

    def inside(self, uid, groups=()):
        """A command prefix that runs a program beside the manager, as this user."""
        settings = [f"{key}={value}" for key, value in self._environment.items()]
        enter = ["nsenter", "--target", str(self._init.pid), "--all"]
        return [*enter, *_as(uid, groups), "env", "-i", *settings]

    def python_of(self, uid, groups=()):
        """As `inside`, for a `Program`, whose interpreter it replaces."""
        return [*self.inside(uid, groups), "sh", "-c", f'exec {PYTHON} "$@"']

    def run(self, *command, check=True):
        command = [*self.inside(self._uid), *command]
        result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        assert not check or result.returncode == 0, result.stderr + self.log()
        return result.stdout.strip()

    def systemctl(self, *arguments, **options):
        return self.run("systemctl", "--user", *arguments, **options)

    def ctl(self, *arguments):
        return self.run(PYTHON, "-m", "shmtensor_ctl", *arguments)

    def show(self, name):
        return self.systemctl("show", "--value", "--property", name, SERVICE)

    def signal(self, name):
        self.run("sh", "-c", f"kill -{name} {self.serving_pid()}")

    def serving_pid(self, *, other_than=0):
        def is_new():
            lines = self.systemctl("show", "--property=MainPID,SubState", SERVICE).split()
            state = dict(line.split("=") for line in lines)
            pid = int(state["MainPID"])
            return state["SubState"] == "running" and pid != other_than and pid

        return wait_until(is_new)

    def log(self):
        return (self.folder / "log").read_text()

    def close(self):
        if self._process and self._process.poll() is None:
            for init in psutil.Process(self._process.pid).children():
                init.kill()  # and with it, everything in its PID namespace
            self._process.wait()
            wait_until(lambda: "populated 0" in (self._cgroup / "cgroup.events").read_text())
        for path, _, _ in os.walk(self._cgroup, topdown=False):
            os.rmdir(path)
