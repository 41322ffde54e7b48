import contextlib
import gc
import itertools
import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from tests.harness import ROOT, STRATEGIES, Daemon, Program, slow_except
from tests.launcher import LAUNCHER

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, our daemons would ignore it too


def pytest_configure(config):
    """Have Hypothesis draw the same examples in every run, or others with `--hypothesis-seed`."""
    is_fixed = config.getoption("--hypothesis-seed") is None
    settings.register_profile("seeded", derandomize=is_fixed, deadline=None, database=None)
    settings.load_profile("seeded")
    # It would also draw the literals of whichever of our modules earlier tests have imported.
    providers.is_local_module_file = lambda _: False


def pytest_addoption(parser):
    parser.addoption(
        "--without-slow",
        action="store_true",
        help="leave out the tests marked slow, unless an argument names them or their file",
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--without-slow"):
        return
    folder = config.invocation_params.dir
    named = {(folder / argument.partition("::")[0]).resolve() for argument in config.args}
    slow = {item for item in items if item.get_closest_marker("slow") and item.path not in named}
    config.hook.pytest_deselected(items=list(slow))
    items[:] = [item for item in items if item not in slow]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from walking the frameworks that the test files import."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()
        gc.collect()
        gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def quick_imports():
    """Do the same in the processes that the tests start, through startup/sitecustomize.py."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests/startup"), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session", autouse=True)
def state_home(tmp_path_factory):
    """Where daemons make their data folders, in place of the user's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session", autouse=True)
def launcher(quick_imports, state_home):
    with contextlib.closing(LAUNCHER):
        if "CUDA_SIM_FOLDER" not in os.environ:
            LAUNCHER.enable()  # for the daemons that a whole file shares
        yield LAUNCHER


@pytest.fixture(autouse=True)
def forks_where_they_will_do(request, launcher):
    """Enabled anew for each test, since some libraries set variables as they are imported."""
    is_marked = any(request.node.get_closest_marker(name) for name in ("no_launcher", "gpu"))
    if is_marked or "CUDA_SIM_FOLDER" in os.environ:
        launcher.disable()
    else:
        launcher.enable()


@pytest.fixture(autouse=True)
def no_daemon_of_the_user(monkeypatch, tmp_path_factory):
    monkeypatch.delenv("SHMTENSOR_ADDRESS", raising=False)
    monkeypatch.setattr("shmtensor._wire.address.SYSTEM", tmp_path_factory.mktemp("system"))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path_factory.mktemp("xdg")))


@pytest.fixture
def start_daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:

        def start(*flags, address=None, **options):
            daemon = Daemon(address or folder / f"daemon{next(numbers)}", *flags, **options)
            stack.callback(daemon.close)
            return daemon

        yield start


@pytest.fixture
def public_folder():
    """A folder that other users can reach, as they cannot reach `tmp_path`."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture
def strategy():
    return "file_descriptor"


def pytest_generate_tests(metafunc):
    marked = metafunc.definition.get_closest_marker("both_strategies")
    if marked and "strategy" in metafunc.fixturenames:
        # Other quick tests name `file_system` themselves.
        metafunc.parametrize("strategy", slow_except(["file_descriptor"], STRATEGIES))


@pytest.fixture
def daemon(start_daemon, strategy):
    return start_daemon("--strategy", strategy)


@pytest.fixture
def client(daemon):
    with daemon.connect() as client:
        yield client


@pytest.fixture
def run():
    """Start a `Program`, connected to the daemon given."""
    with contextlib.ExitStack() as stack:

        def start(daemon, code, env=None, **options):
            address = {"SHMTENSOR_ADDRESS": daemon.address} if daemon else {}
            program = Program(code, address | (env or {}), **options)
            stack.callback(program.close)
            return program

        yield start


@pytest.fixture
def publish(daemon, run):
    """Publishes from another process, so that a follower has to be told."""
    program = run(daemon, "for line in sys.stdin: say(eval(line).version)")

    def publish(call):
        program.process.stdin.write(f"client.{call}")
        program.resume()
        return int(program.hear())

    return publish
