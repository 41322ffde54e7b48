"""Prove the two things about NVIDIA's driver on which strategy="cuda_vmm" rests.

1. An exported fd can be imported after its exporter has exited.
2. A write through a read-only mapping leaves the bytes alone.

It uses cuda-bindings and nothing of shmtensor or torch, so a failure here is the driver's.
This process only holds the fd, as the daemon does. Each step runs in a process of its own.
"""

import ctypes
import os
import socket
import subprocess
import sys
from typing import Any

from cuda.bindings import driver

PATTERN = bytes(range(256)) * 16
POSIX_FD = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
READ = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ
READ_WRITE = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
# A GPU writes with its cores or with its copy engines, and either could ignore the protection.
WRITES = ("kernel", "memset", "copy from the host", "copy on the device")
STORE_ONES = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry store(.param .u64 where) {
    .reg .u64 %address;
    .reg .u32 %ones;
    ld.param.u64 %address, [where];
    mov.u32 %ones, 0xffffffff;
    st.u32 [%address], %ones;
    ret;
}
\0"""


def call(name: str, *arguments: object) -> Any:
    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        sys.exit(f"{name} gave {status.name}")
    return results[0] if results else None


def start() -> tuple[Any, int]:
    """Make a context on the first GPU. Return an allocation's properties, and its least size."""
    call("cuInit", 0)
    call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", 0)))
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = 0
    properties.requestedHandleTypes = POSIX_FD
    least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    return properties, call("cuMemGetAllocationGranularity", properties, least)


def mapped(handle: Any, properties: Any, size: int, flags: Any) -> int:
    address = call("cuMemAddressReserve", size, 0, 0, 0)
    call("cuMemMap", address, size, 0, handle, 0)
    access = driver.CUmemAccessDesc()
    access.location = properties.location
    access.flags = flags
    call("cuMemSetAccess", address, size, [access], 1)
    return int(address)


def export(channel: int) -> None:
    properties, size = start()
    handle = call("cuMemCreate", size, properties, 0)
    call("cuMemcpyHtoD", mapped(handle, properties, size, READ_WRITE), PATTERN, len(PATTERN))
    call("cuCtxSynchronize")
    fd = int(call("cuMemExportToShareableHandle", handle, POSIX_FD, 0))
    with socket.socket(fileno=channel) as parent:
        socket.send_fds(parent, [b"."], [fd])


def contents(address: int) -> bytes:
    found = bytearray(len(PATTERN))
    call("cuMemcpyDtoH", found, address, len(found))
    return bytes(found)


def write(how: str, address: int, source: int) -> Any:
    """Try to change the first bytes at `address`, and return the driver's verdict."""
    if how == "kernel":
        store = call("cuModuleGetFunction", call("cuModuleLoadData", STORE_ONES), b"store")
        arguments = ((address,), (ctypes.c_void_p,))
        (status,) = driver.cuLaunchKernel(store, 1, 1, 1, 1, 1, 1, 0, 0, arguments, 0)
    elif how == "memset":
        (status,) = driver.cuMemsetD8(address, 0xFF, len(PATTERN))
    elif how == "copy from the host":
        (status,) = driver.cuMemcpyHtoD(address, PATTERN[::-1], len(PATTERN))
    else:
        (status,) = driver.cuMemcpyDtoD(address, source, len(PATTERN))
    return driver.cuCtxSynchronize()[0] if status == driver.CUresult.CUDA_SUCCESS else status


def read_then_write(fd: int, how: str | None = None) -> None:
    properties, size = start()
    handle = call("cuMemImportFromShareableHandle", fd, POSIX_FD)
    address = mapped(handle, properties, size, READ)
    if contents(address) != PATTERN:
        sys.exit("the bytes are not those that the exporter wrote")
    if how is None:
        return
    # The same write must work on writable memory, or its failure would prove nothing.
    scratch = mapped(call("cuMemCreate", size, properties, 0), properties, size, READ_WRITE)
    source = scratch + len(PATTERN)
    call("cuMemcpyHtoD", scratch, PATTERN + PATTERN[::-1], 2 * len(PATTERN))
    if write(how, scratch, source) != driver.CUresult.CUDA_SUCCESS or contents(scratch) == PATTERN:
        sys.exit("the write does not work on writable memory either")
    status = write(how, address, source)
    if status == driver.CUresult.CUDA_SUCCESS:
        sys.exit("the writer got no error")
    print(status.name)


def step(premise: str, name: str, fd: int, *arguments: str) -> str:
    command = [sys.executable, __file__, name, str(fd), *arguments]
    done = subprocess.run(command, pass_fds=[fd], capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip() or f"its process ended with status {done.returncode}"
        sys.exit(
            f"gpu-check: FAILED to prove that {premise}: {cause}.\n"
            'Do not rely on strategy="cuda_vmm" with this driver; use strategy="cuda_ipc".'
        )
    return done.stdout.strip()


def prove() -> None:
    writes = list(WRITES)
    if "CUDA_SIM_FOLDER" in os.environ:
        print("gpu-check: these GPUs are simulated, and cannot run the compiled kernel", flush=True)
        writes.remove("kernel")
    ours, theirs = socket.socketpair()
    step("the driver can export GPU memory as an fd", "export", theirs.fileno())
    (fd,) = socket.recv_fds(ours, 1, 1)[1]

    premise = "an fd can be imported after its exporter has exited"
    step(premise, "import", fd)
    print(f"gpu-check: {premise}", flush=True)
    for how in writes:
        premise = f"a write through a read-only mapping ({how}) leaves the bytes alone"
        error = step(premise, "import", fd, how)
        step(premise, "import", fd)
        print(f"gpu-check: {premise}; the writer gets {error}", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            prove()
        case ["export", channel]:
            export(int(channel))
        case ["import", fd, *how]:
            read_then_write(int(fd), *how)
        case _:
            sys.exit("usage: gpu_premises.py")
