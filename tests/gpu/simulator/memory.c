/* The runtime's memory: allocations, their IPC handles, and pinned memory of the host. */
#include "simulator.h"

#define POPULATE_READ 22 /* for madvise; older C libraries lack the names */
#define POPULATE_WRITE 23

static void *map_writable(enum kind kind, const char *name, int fd) {
    size_t size = lseek(fd, 0, SEEK_END);
    struct range *range = map_range(kind, new_addresses(size, GRAIN), size, current_device(), name, fd);
    set_access(range, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    return range->at;
}

int cudaMalloc(void **p, size_t size) {
    TRY(runtime_error());
    *p = NULL;
    if (!size)
        return cudaSuccess;
    LOCK_UNTIL_RETURN;
    char name[NAME_SIZE];
    int fd = create_allocation(gpu_of(current_device()), (size + GRAIN - 1) / GRAIN * GRAIN, name);
    if (fd < 0)
        return fail(cudaErrorMemoryAllocation);
    *p = map_writable(OWNED, name, fd);
    return cudaSuccess;
}

/* It waits for the device. Another process that still has the memory open is left with junk. */
int cudaFree(void *p) {
    TRY(runtime_error());
    if (!p)
        return cudaSuccess;
    LOCK_UNTIL_RETURN;
    struct range *range = find_range(OWNED, p);
    if (!range || range->at != p)
        return fail(cudaErrorInvalidValue);
    finish_device(range->device);
    memset(range->at + TWIN, 0xDB, range->size);
    unmap_range(range);
    return cudaSuccess;
}

CUresult cuMemGetInfo(size_t *left, size_t *total) {
    TRY(context_error());
    *left = free_bytes(gpu_of(current_device()));
    *total = CAPACITY;
    return CUDA_SUCCESS;
}

int cudaMemGetInfo(size_t *left, size_t *total) {
    return runtime_error() ?: cuMemGetInfo(left, total);
}

/* A handle names a whole allocation of cudaMalloc. */
int cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *p) {
    TRY(runtime_error());
    LOCK_UNTIL_RETURN;
    struct range *range = find_range(OWNED, p);
    if (!range)
        return fail(cudaErrorInvalidValue);
    strncpy(handle->reserved, range->name, sizeof handle->reserved);
    return cudaSuccess;
}

/* It opens only in another process, on the same GPU, and while its exporter has the memory. */
int cudaIpcOpenMemHandle(void **p, cudaIpcMemHandle_t handle, unsigned flags) {
    TRY(runtime_error());
    LOCK_UNTIL_RETURN;
    const char *name = handle.reserved;
    if (gpu_in_name(name) < 0 || strnlen(name, NAME_SIZE) == NAME_SIZE)
        return fail(cudaErrorInvalidValue);
    struct range *range = next_range(NULL);
    while (range && strcmp(range->name, name))
        range = next_range(range);
    if (range && range->kind == OWNED)
        return fail(cudaErrorDeviceUninitialized);
    if (gpu_in_name(name) != gpu_of(current_device()))
        return fail(cudaErrorPeerAccessUnsupported);
    if (range) {
        range->opens++;
        *p = range->at;
        return cudaSuccess;
    }
    int fd = open_allocation(name);
    if (fd < 0)
        return fail(cudaErrorInvalidValue);
    *p = map_writable(OPENED, name, fd);
    return cudaSuccess;
}

int cudaIpcCloseMemHandle(void *p) {
    TRY(runtime_error());
    LOCK_UNTIL_RETURN;
    struct range *range = find_range(OPENED, p);
    if (!range || range->at != p)
        return fail(cudaErrorInvalidValue);
    range->opens--;
    if (!range->opens)
        unmap_range(range);
    return cudaSuccess;
}

/* The driver pins for writing unless told otherwise, which copies every page of a private mapping. */
int cudaHostRegister(void *p, size_t size, unsigned flags) {
    TRY(runtime_error());
    LOCK_UNTIL_RETURN;
    if (find_overlap(PINNED, p, size))
        return fail(cudaErrorHostMemoryAlreadyRegistered);
    size_t lead = (uintptr_t)p % getpagesize();
    int advice = flags & cudaHostRegisterReadOnly ? POPULATE_READ : POPULATE_WRITE;
    if (madvise((char *)p - lead, size + lead, advice))
        return fail(cudaErrorInvalidValue);
    add_range(PINNED, p, size, current_device());
    return cudaSuccess;
}

int cudaHostUnregister(void *p) {
    TRY(runtime_error());
    LOCK_UNTIL_RETURN;
    struct range *range = find_range(PINNED, p);
    if (!range || range->at != p)
        return fail(cudaErrorHostMemoryNotRegistered);
    range->kind = UNUSED;
    return cudaSuccess;
}

int cudaHostAlloc(void **p, size_t size, unsigned flags) {
    TRY(runtime_error());
    LOCK_UNTIL_RETURN;
    *p = valloc(size);
    add_range(PINNED, *p, size, current_device());
    return cudaSuccess;
}

int cudaFreeHost(void *p) {
    TRY(cudaHostUnregister(p));
    free(p);
    return cudaSuccess;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *p) {
    TRY(fail(start_driver() ?: sticky_error));
    LOCK_UNTIL_RETURN;
    struct range *range = find_range(ON_DEVICE | PINNED, p);
    memset(attributes, 0, sizeof *attributes);
    if (range) {
        attributes->type = range->kind == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
        attributes->device = range->device;
    }
    return cudaSuccess;
}
