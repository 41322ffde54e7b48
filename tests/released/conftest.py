"""Other releases beside today's: the real code of past ones from git, and a made-up later one."""

import compileall
import contextlib
import functools
import re
import shutil
import subprocess

import psutil
import pytest

from shmtensor._wire.greeting import OtherProtocolError
from tests.harness import ROOT, Daemon

FIRST, SECOND = RELEASES = ["24b2ffa", "48bed02"]  # both speak protocol 1
LATER = "later"  # today's code, but with the protocol number 99
PACKAGES = ["shmtensor", "daemon/shmtensord", "clients/shmtensor_ctl"]


def extract(commit, folder, paths=PACKAGES):
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit, *paths], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks commit {commit}; run 'git fetch --unshallow'")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


class Installation:
    """A folder of the three packages, which can be replaced under running processes."""

    def __init__(self, folder, checkout):
        self._folder = folder
        self.install(checkout)
        # Without PYTHONSAFEPATH, the working directory would come first, and with it today's code.
        self.env = {"PYTHONPATH": str(folder), "PYTHONSAFEPATH": "1"}
        self.prefix = ["env", *(f"{key}={value}" for key, value in self.env.items())]

    def install(self, checkout):
        for package in map(checkout.joinpath, PACKAGES):
            link = self._folder / package.name
            link.unlink(missing_ok=True)
            link.symlink_to(package)


class OtherDaemon(Daemon):
    """A daemon that today's client cannot ask for its pid, until its `installation` is upgraded."""

    def __init__(self, address, installation, *flags, prefix=()):
        self.installation = installation
        super().__init__(address, *flags, prefix=[*prefix, *installation.prefix], launcher=None)

    def _wait_for_serving_process(self):
        with contextlib.suppress(OtherProtocolError):
            self.connect(label="harness").close()
        return self.serving_pid()

    def serving_pid(self):
        started = psutil.Process(self.process.pid)
        (serving,) = started.children() or [started]  # the second, if there is no supervisor
        return serving.pid


@pytest.fixture(scope="session")
def checkout_of(tmp_path_factory):
    @functools.cache
    def checkout_of(release):
        folder = tmp_path_factory.mktemp(release)
        if release == LATER:
            for package in PACKAGES:
                shutil.copytree(ROOT / package, folder / package)
            greeting = folder / "shmtensor/_wire/greeting.py"
            greeting.write_text(
                re.sub(r"(?m)^PROTOCOL = .*", "PROTOCOL = 99", greeting.read_text())
            )
        else:
            extract(release, folder)
        compileall.compile_dir(folder, quiet=1)
        return folder

    return checkout_of


@pytest.fixture
def install(checkout_of, tmp_path_factory):
    """Makes a new `Installation` of a release."""
    return lambda release: Installation(tmp_path_factory.mktemp("site"), checkout_of(release))


@pytest.fixture
def start_release(install, tmp_path_factory):
    """Starts a daemon of another release, from an installation of its own."""
    with contextlib.ExitStack() as stack:

        def start(release, *flags, address=None, prefix=()):
            address = address or tmp_path_factory.mktemp("run") / "daemon"
            daemon = OtherDaemon(address, install(release), *flags, prefix=prefix)
            stack.callback(daemon.close)
            with pytest.raises(OtherProtocolError):  # or it is today's code that runs
                daemon.connect()
            return daemon

        yield start
