"""What CUDA allows and refuses. On a real GPU, these tests check the simulator's rules."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import signal
import socket
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from shmtensor._os import libc

driver = pytest.importorskip("cuda.bindings.driver")
from tests.gpu import driver_calls as calls  # noqa: E402
from tests.gpu.driver_calls import POSIX_FD, READ, READ_WRITE, Refused, call  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]
ROOT = Path(__file__).parents[2]


@pytest.fixture
def grain(gpu):
    return calls.start()


@pytest.fixture
def second_gpu(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


@pytest.fixture
def undo():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def handle(grain, undo):
    """An allocation of two grains."""
    handle = calls.create(2 * grain)
    undo.callback(call, "cuMemRelease", handle)
    return handle


@pytest.fixture
def address(grain, undo):
    """A reservation of four grains."""
    address = int(call("cuMemAddressReserve", 4 * grain, 0, 0, 0))
    undo.callback(call, "cuMemAddressFree", address, 4 * grain)
    return address


@pytest.fixture
def fd(handle, undo):
    fd = calls.export(handle)
    undo.callback(os.close, fd)
    return fd


def python(code, *fds, **variables):
    """Start a process with the names of driver_calls.py, which a fault of its context may spoil."""
    return subprocess.Popen(
        [sys.executable, "-c", "from tests.gpu.driver_calls import *\n" + textwrap.dedent(code)],
        cwd=ROOT,
        env=os.environ | variables,
        pass_fds=fds,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def output(code, *fds, **variables):
    process = python(code, *fds, **variables)
    printed = process.communicate()[0]
    assert process.returncode == 0
    return printed.strip()


def free_bytes():
    return call("cuMemGetInfo")


def ones(*shape, device="cuda:0", dtype=None):
    return torch.ones(shape, device=device, dtype=dtype)


MIXED = {
    "add": lambda other: ones(2) + ones(2, device=other),
    "one element is no scalar": lambda other: ones(2) * ones(1, device=other),
    "equal": lambda other: torch.equal(ones(2), ones(2, device=other)),
    "equal scalars": lambda other: torch.equal(ones(), ones(device=other)),
    "matmul": lambda other: ones(2, 2) @ ones(2, 2, device=other),
    "cat": lambda other: torch.cat([ones(2), ones(2, device=other)]),
    "out": lambda other: torch.neg(ones(2), out=ones(2, device=other)),
    "into a scalar": lambda other: ones(device=other).add_(ones()),
    "embedding": lambda other: torch.embedding(ones(2, 2), ones(1, device=other, dtype=int)),
    "mask": lambda other: ones(2).masked_fill_(ones(2, device=other, dtype=bool), 0),
    "indices": lambda other: ones(2, device=other)[ones(1, dtype=int)],
    "values": lambda other: ones(2).index_put_((ones(2, dtype=int),), ones(2, device=other)),
    "foreach": lambda other: torch._foreach_add([ones(2)], [ones(2, device=other)]),
}


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
@pytest.mark.parametrize("operation", MIXED)
def test_operands_on_two_devices_are_refused(operation, other, request):
    if other != "cpu":
        request.getfixturevalue("second_gpu")
    MIXED[operation]("cuda:0")
    with pytest.raises(RuntimeError, match="same device"):
        MIXED[operation](other)


ALLOWED = {
    "scalar": lambda: ones(2) * torch.tensor(3.0),
    "scalar first": lambda: torch.tensor(4.0) - ones(2),
    "scalar in place": lambda: ones(2).add_(torch.tensor(2.0)),
    "scalar compared": lambda: (ones(2) < torch.tensor(2.0)) * 3,
    "where": lambda: torch.where(ones(2, dtype=bool), torch.tensor(3.0), torch.tensor(0.0)),
    "fill": lambda: ones(2).fill_(torch.tensor(3.0)),
    "masked fill": lambda: ones(2).masked_fill_(ones(2, dtype=bool), torch.tensor(3.0)),
    "indices": lambda: torch.arange(4, device="cuda:0")[torch.tensor([3, 3])],
    "assignment": lambda: ones(2).index_put_((torch.tensor([0, 1]),), torch.tensor(3.0)),
    "copy": lambda: ones(2).copy_(torch.tensor([3, 3])),
}


@pytest.mark.parametrize("operation", ALLOWED)
def test_torchs_exceptions_for_cpu_tensors_stay(operation):
    result = ALLOWED[operation]()
    assert result.device == torch.device("cuda:0")
    assert result.tolist() == [3, 3]


def test_copies_and_lists_may_span_gpus(second_gpu):
    assert ones(2).copy_(ones(2, device="cuda:1") * 3).tolist() == [3, 3]
    results = torch._foreach_add([ones(1), ones(1, device="cuda:1")], 2)
    assert [(each.device.index, each.item()) for each in results] == [(0, 3), (1, 3)]


def test_a_generator_of_the_cpu_is_refused():
    with pytest.raises(RuntimeError, match="device type for generator"):
        ones(2).normal_(generator=torch.Generator())


def test_the_driver_and_torch_agree_on_the_gpus(grain):
    assert call("cuDeviceGetCount") == torch.cuda.device_count()
    for index in range(torch.cuda.device_count()):
        uuid = bytes(torch.cuda.get_device_properties(index).uuid.bytes)
        assert call("cuDeviceGetUuid", index).bytes == uuid
    with pytest.raises(Refused, match="INVALID_DEVICE"):
        call("cuDeviceGet", torch.cuda.device_count())


def test_a_new_thread_has_no_context_until_the_runtime_gives_it_one(grain):
    with ThreadPoolExecutor(1) as thread:
        with pytest.raises(Refused, match="INVALID_CONTEXT"):
            thread.submit(call, "cuCtxSynchronize").result()
        thread.submit(torch.cuda.synchronize).result()
        thread.submit(call, "cuCtxSynchronize").result()


def test_the_driver_works_neither_before_it_starts_nor_after_a_fork():
    printed = output("""
        import os
        print(driver.cuDeviceGetCount()[0].name, flush=True)
        start()
        if not os.fork():
            print(driver.cuInit(0)[0].name, flush=True)
            os._exit(0)
        os.wait()
    """)
    assert printed.split() == ["CUDA_ERROR_NOT_INITIALIZED"] * 2


def test_an_allocation_is_whole_grains_and_must_fit(grain):
    with pytest.raises(Refused, match="INVALID_VALUE"):
        calls.create(grain + 4096)
    with pytest.raises(Refused, match="OUT_OF_MEMORY"):
        calls.create((call("cuDeviceTotalMem", 0) // grain + 1) * grain)


@pytest.mark.parametrize(
    ("start", "size", "offset"),
    [(0.5, 2, 0), (0, 1.5, 0), (0, 1, 1), (0, 3, 0), (3, 2, 0)],
    ids=["odd address", "odd size", "offset", "past the allocation", "past the reservation"],
)
def test_a_mapping_that_breaks_a_rule_is_refused(grain, handle, address, start, size, offset):
    at = address + int(start * grain)
    with pytest.raises(Refused, match=r"INVALID_VALUE|NOT_SUPPORTED"):
        call("cuMemMap", at, int(size * grain), offset * grain, handle, 0)


def test_a_mapping_is_neither_overlapped_nor_unmapped_in_part(grain, handle, address):
    call("cuMemMap", address, 2 * grain, 0, handle, 0)
    with pytest.raises(Refused):
        call("cuMemMap", address + grain, 2 * grain, 0, handle, 0)
    for half in (address, address + grain):
        with pytest.raises(Refused):
            call("cuMemUnmap", half, grain)
    call("cuMemUnmap", address, 2 * grain)


def test_each_mapping_starts_with_no_access(grain, handle, address):
    location = calls.properties().location
    for _ in range(2):
        call("cuMemMap", address, 2 * grain, 0, handle, 0)
        assert call("cuMemGetAccess", location, address) == 0
        calls.set_access(address, 2 * grain, READ)
        assert call("cuMemGetAccess", location, address) == READ
        call("cuMemUnmap", address, 2 * grain)


def test_only_memory_made_for_it_is_exported(grain, undo):
    properties = calls.properties()
    properties.requestedHandleTypes = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_NONE
    handle = call("cuMemCreate", grain, properties, 0)
    undo.callback(call, "cuMemRelease", handle)
    with pytest.raises(Refused):
        calls.export(handle)


def test_an_exported_fd_is_no_file_and_a_file_cannot_be_imported(fd, undo):
    assert os.fstat(fd).st_size == 0
    with pytest.raises(OSError, match=os.strerror(errno.EINVAL)):
        fcntl.fcntl(fd, libc.F_GET_SEALS)
    with pytest.raises(OSError, match="Errno"):
        mmap.mmap(fd, 4096)
    with pytest.raises((OSError, Refused)), open(f"/proc/self/fd/{fd}", "rb") as reopened:
        call("cuMemImportFromShareableHandle", reopened.fileno(), POSIX_FD)
    with open(__file__, "rb") as file, pytest.raises(Refused):
        call("cuMemImportFromShareableHandle", file.fileno(), POSIX_FD)


def test_memory_outlives_its_killed_exporter_while_an_fd_a_handle_or_a_mapping_has_it(
    simulator, grain
):
    before = free_bytes()
    ours, theirs = socket.socketpair()
    code = f"""
        import signal, socket
        grain = start()
        handle = create(grain)
        call("cuMemsetD8", mapped(handle, grain, READ_WRITE), 7, 2)
        socket.send_fds(socket.socket(fileno={theirs.fileno()}), [b"."], [export(handle)])
        signal.raise_signal(signal.SIGKILL)
    """
    with ours, theirs, python(code, theirs.fileno()) as exporter:
        assert exporter.wait() == -signal.SIGKILL
        (fd,) = socket.recv_fds(ours, 1, 1)[1]
    assert free_bytes() == before - grain
    handle = call("cuMemImportFromShareableHandle", fd, POSIX_FD)
    assert call("cuMemGetAllocationPropertiesFromHandle", handle).location.id == 0
    os.close(fd)
    assert free_bytes() == before - grain
    address = calls.mapped(handle, grain, READ)
    call("cuMemRelease", handle)
    assert free_bytes() == before - grain
    assert calls.read(address, 3) == b"\x07\x07\xcd"  # new memory holds junk
    call("cuMemUnmap", address, grain)
    call("cuMemAddressFree", address, grain)
    assert free_bytes() == before


# Each runs where `address` is a read-only mapping of `size` bytes.
FAULTS = {
    "kernel": ("tensor_at(address, 8).add_(1)", "illegal memory access"),
    "undeclared write": (
        "import faulthandler; faulthandler.enable(); statistics = tensor_at(address, 2); "
        "torch.batch_norm(torch.ones(3, 2, device='cuda'), None, None, statistics, statistics, "
        "True, 0.1, 1e-5, False)",
        "illegal memory access",
    ),
    "unmapped": (
        "t = tensor_at(address, 8); call('cuMemUnmap', address, size); t.sum()",
        "illegal memory access",
    ),
    "misaligned": (
        "t = tensor_at(address + 2, 8); t.cpu(); print('copied'); t.neg()",
        "copied\nCUDA error: misaligned address",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_kernels_fault_spoils_its_own_process_for_good_and_no_bytes(
    fault, grain, handle, fd, address, undo
):
    statement, message = FAULTS[fault]
    size = 2 * grain
    call("cuMemMap", address, size, 0, handle, 0)
    undo.callback(call, "cuMemUnmap", address, size)
    calls.set_access(address, size, READ_WRITE)
    call("cuMemsetD8", address, 7, size)
    call("cuCtxSynchronize")
    code = f"""
        import torch
        start()
        size = {size}
        address = mapped(call("cuMemImportFromShareableHandle", {fd}, POSIX_FD), size, READ)
        try:
            {statement}
            torch.cuda.synchronize()
        except RuntimeError as error:
            print(error)
        assert driver.cuCtxSynchronize()[0] != driver.CUresult.CUDA_SUCCESS
    """
    assert message in output(code, fd)
    assert calls.read(address, size) == b"\x07" * size


@pytest.mark.parametrize(
    "statement",
    [
        "call('cuMemMap', address, grain, 0, create(grain), 0); read(address, 1)",
        "read(address, 1)",
        "read(mapped(create(grain), grain, READ) + grain - 1, 2)",
    ],
    ids=["no access", "reserved", "past the end"],
)
def test_a_copy_from_memory_that_is_not_readable_fails(statement):
    code = f"""
        grain = start()
        address = int(call("cuMemAddressReserve", grain, 0, 0, 0))
        try:
            {statement}
        except Refused as error:
            print(error)
    """
    assert output(code).startswith("cuMemcpyDtoH")


def test_a_crash_on_the_host_is_still_a_crash(simulator):
    code = """
        import ctypes, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        grain = start()
        address = mapped(create(grain), grain, READ)
        read(address, 1)
        ctypes.string_at(address, 1)
    """
    with python(code) as process:
        assert process.wait() == -signal.SIGSEGV


@pytest.mark.parametrize(
    ("wait", "early"),
    [
        (lambda stream: None, 1),
        (lambda stream: torch.cuda.current_stream().synchronize(), 1),
        (lambda stream: torch.cuda.synchronize(1), 1),
        (lambda stream: stream.synchronize(), 0),
        (lambda stream: torch.cuda.synchronize(0), 0),
    ],
    ids=["no wait", "another stream", "another GPU", "its stream", "its GPU"],
)
def test_an_unmap_before_the_work_has_ended_is_counted(
    simulator, grain, handle, address, wait, early
):
    call("cuMemMap", address, 2 * grain, 0, handle, 0)
    calls.set_access(address, 2 * grain, READ)
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        calls.tensor_at(address, 8).sum()
    wait(stream)
    before = simulator.simEarlyUnmaps()
    call("cuMemUnmap", address, 2 * grain)
    assert simulator.simEarlyUnmaps() - before == early


def test_closing_an_ipc_handle_before_the_work_has_ended_is_counted(simulator):
    memory = torch.ones(1, device="cuda:0")
    exported = ctypes.create_string_buffer(64)
    assert simulator.cudaIpcGetMemHandle(exported, ctypes.c_void_p(memory.data_ptr())) == 0
    code = f"""
        import ctypes
        class Handle(ctypes.Structure):
            _fields_ = [("bytes", ctypes.c_char * 64)]
        simulator = ctypes.CDLL(None)
        at = ctypes.c_void_p()
        for wait in (True, False):
            assert not simulator.cudaIpcOpenMemHandle(ctypes.byref(at), Handle({exported.value}), 1)
            call("cuMemcpyDtoD", at.value, at.value, 4)
            if wait:
                call("cuCtxSynchronize")
            assert not simulator.cudaIpcCloseMemHandle(at)
            print(simulator.simEarlyUnmaps())
    """
    assert output(code).split() == ["0", "1"]


@pytest.mark.parametrize("switch", ["CUDA_SIM_NO_VMM", "CUDA_SIM_NO_FDS"])
def test_a_switch_takes_away_the_export_of_fds(simulator, grain, monkeypatch, switch):
    attributes = driver.CUdevice_attribute
    fds = attributes.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
    assert call("cuDeviceGetAttribute", fds, 0) == 1
    monkeypatch.setenv(switch, "1")
    assert call("cuDeviceGetAttribute", fds, 0) == 0
    with pytest.raises(Refused, match="NOT_SUPPORTED"):
        calls.create(grain)


@pytest.mark.slow
def test_in_exclusive_mode_one_process_at_a_time_has_a_context(simulator):
    second = """
        import torch
        try:
            torch.ones(1, device="cuda:0")
        except RuntimeError as error:
            print(error)
        print(torch.ones(1, device="cuda:1").item())
    """
    with python("print(start(), flush=True); input()", CUDA_SIM_EXCLUSIVE="1") as first:
        assert first.stdout.readline()
        printed = output(second, CUDA_SIM_EXCLUSIVE="1")
        first.communicate("\n")
    assert "busy or unavailable" in printed
    assert printed.endswith("1.0")
    output("start()", CUDA_SIM_EXCLUSIVE="1")


def premises(**variables):
    command = [sys.executable, ROOT / "scripts/gpu_premises.py"]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.slow
def test_the_premises_hold_for_a_memset_and_both_copies(simulator):
    done = premises()
    assert done.returncode == 0, done.stderr
    assert "imported after its exporter has exited" in done.stdout
    assert done.stdout.count("bytes alone; the writer gets CUDA_ERROR_ILLEGAL_ADDRESS") == 3


def test_the_premises_fail_clearly_on_a_driver_that_exports_no_fds(simulator):
    done = premises(CUDA_SIM_NO_FDS="1")
    assert done.returncode == 1
    assert "cuMemCreate gave CUDA_ERROR_NOT_SUPPORTED" in done.stderr
    assert "cuda_ipc" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("driver.cuMemImportFromShareableHandle = lambda *_: [driver.CUresult(1)]", "has exited"),
        (
            "real = driver.cuMemSetAccess\n"
            "def writable(address, size, wanted, count):\n"
            "    wanted[0].flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE\n"
            "    return real(address, size, wanted, count)\n"
            "driver.cuMemSetAccess = writable",
            "leaves the bytes alone",
        ),
    ],
    ids=["import", "write"],
)
def test_the_premises_fail_on_a_driver_that_breaks_one(simulator, tmp_path, flaw, message):
    (tmp_path / "sitecustomize.py").write_text(f"from cuda.bindings import driver\n{flaw}\n")
    done = premises(PYTHONPATH=str(tmp_path))
    assert done.returncode == 1
    assert "FAILED" in done.stderr
    assert message in done.stderr
