"""The released code itself, taken from git's history."""

import compileall
import subprocess

import pytest

from tests.harness import ROOT

RELEASE = "24b2ffa"
PACKAGES = ["shmtensor", "daemon/shmtensord", "clients/shmtensor_ctl"]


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


@pytest.fixture(scope="session")
def released_checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp(RELEASE)
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks commit {RELEASE}; run 'git fetch --unshallow'")
    subprocess.run(["tar", "-x", "-C", folder, *PACKAGES], input=archive.stdout, check=True)
    compileall.compile_dir(folder, quiet=1)
    return folder


@pytest.fixture
def released(released_checkout, tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("site"), released_checkout)
