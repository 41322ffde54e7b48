"""The driver's calls on the first GPU, with nothing of shmtensor, for tests of CUDA's own rules."""

from cuda.bindings import driver

POSIX_FD = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
READ = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ
READ_WRITE = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE


class Refused(Exception):
    pass


def call(name, *arguments):
    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise Refused(f"{name}: {driver.cuGetErrorName(status)[1].decode()}")
    return results[0] if results else None


def properties():
    wanted = driver.CUmemAllocationProp()
    wanted.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    wanted.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    wanted.location.id = 0
    wanted.requestedHandleTypes = POSIX_FD
    return wanted


def start():
    """Give this thread a context, and return the granularity."""
    call("cuInit", 0)
    call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", 0))
    least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    return call("cuMemGetAllocationGranularity", properties(), least)


def create(size):
    return call("cuMemCreate", size, properties(), 0)


def export(handle):
    return int(call("cuMemExportToShareableHandle", handle, POSIX_FD, 0))


def set_access(address, size, flags):
    access = driver.CUmemAccessDesc()
    access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = 0
    access.flags = flags
    call("cuMemSetAccess", address, size, [access], 1)


def mapped(handle, size, flags):
    address = int(call("cuMemAddressReserve", size, 0, 0, 0))
    call("cuMemMap", address, size, 0, handle, 0)
    set_access(address, size, flags)
    return address


def read(address, size):
    found = bytearray(size)
    call("cuMemcpyDtoH", found, address, size)
    return bytes(found)


def tensor_at(address, count):
    import torch  # most of the tests' processes start much sooner without it

    device = torch.device("cuda:0")
    storage = torch._C._construct_storage_from_data_pointer(address, device, 4 * count)
    return torch.empty(0, device=device).set_(storage)
