/* The driver's virtual memory calls. They need cuInit, and no context.
 *
 * On hardware an exported fd is an opening of a character device. Here it is a socket, which is as
 * unlike a file, with the allocation's name and an fd that keeps it alive queued in it for good.
 */
#include "simulator.h"

#include <sys/socket.h>

#define POSIX_FD CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

struct handle {
    struct handle *next;
    CUmemGenericAllocationHandle id;
    char name[NAME_SIZE];
    size_t size;
    CUmemAllocationProp properties;
    void *anchor; /* a mapping keeps the allocation alive, since a real handle uses up no fd */
};

static struct handle *handles;
static CUmemGenericAllocationHandle last_id;

static int call_error(void) {
    TRY(driver_error() ?: sticky_error);
    return switched_on("CUDA_SIM_NO_VMM") ? CUDA_ERROR_NOT_SUPPORTED : CUDA_SUCCESS;
}

static int location_error(const CUmemLocation *location) {
    if (location->type != CU_MEM_LOCATION_TYPE_DEVICE)
        return CUDA_ERROR_INVALID_VALUE;
    return is_device(location->id) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

static int handle_type_error(CUmemAllocationHandleType type) {
    return type == POSIX_FD && !switched_on("CUDA_SIM_NO_FDS") ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

static int properties_error(const CUmemAllocationProp *properties) {
    if (!properties || properties->type != CU_MEM_ALLOCATION_TYPE_PINNED)
        return CUDA_ERROR_INVALID_VALUE;
    return location_error(&properties->location);
}

/* The link that points to the handle, or to NULL if there is none. */
static struct handle **link_to(CUmemGenericAllocationHandle id) {
    struct handle **link = &handles;
    while (*link && (*link)->id != id)
        link = &(*link)->next;
    return link;
}

/* Takes over the fd. */
static CUmemGenericAllocationHandle add_handle(const char *name, int fd, CUmemAllocationProp properties) {
    struct handle *handle = malloc(sizeof *handle);
    last_id++;
    *handle = (struct handle){
        .next = handles,
        .id = last_id,
        .size = lseek(fd, 0, SEEK_END),
        .properties = properties,
        .anchor = mmap(NULL, 1, PROT_NONE, MAP_SHARED, fd, 0),
    };
    if (madvise(handle->anchor, 1, MADV_DONTFORK))
        abort();
    close(fd);
    strcpy(handle->name, name);
    handles = handle;
    return handle->id;
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
    TRY(call_error() ?: properties_error(properties));
    *granularity = GRAIN;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *id, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
    TRY(call_error() ?: properties_error(properties));
    if (properties->requestedHandleTypes)
        TRY(handle_type_error(properties->requestedHandleTypes));
    if (!size || size % GRAIN || flags)
        return CUDA_ERROR_INVALID_VALUE;
    LOCK_UNTIL_RETURN;
    char name[NAME_SIZE];
    int fd = create_allocation(gpu_of(properties->location.id), size, name);
    if (fd < 0)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *id = add_handle(name, fd, *properties);
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle id) {
    TRY(call_error());
    LOCK_UNTIL_RETURN;
    struct handle **link = link_to(id);
    struct handle *handle = *link;
    if (!handle)
        return CUDA_ERROR_INVALID_VALUE;
    *link = handle->next;
    munmap(handle->anchor, 1);
    free(handle);
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties, CUmemGenericAllocationHandle id) {
    TRY(call_error());
    LOCK_UNTIL_RETURN;
    struct handle *handle = *link_to(id);
    if (!handle)
        return CUDA_ERROR_INVALID_VALUE;
    *properties = handle->properties;
    return CUDA_SUCCESS;
}

static void queue(int sender, char name[NAME_SIZE], int fd) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {0};
    struct iovec data = {name, NAME_SIZE};
    struct msghdr message = {
        .msg_iov = &data,
        .msg_iovlen = 1,
        .msg_control = control,
        .msg_controllen = sizeof control,
    };
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(sizeof fd);
    memcpy(CMSG_DATA(header), &fd, sizeof fd);
    if (sendmsg(sender, &message, 0) != NAME_SIZE)
        abort();
}

/* The fd stays open across exec, since cuda.h does not promise otherwise. */
CUresult cuMemExportToShareableHandle(void *exported, CUmemGenericAllocationHandle id,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
    TRY(call_error() ?: handle_type_error(type));
    LOCK_UNTIL_RETURN;
    struct handle *handle = *link_to(id);
    if (!handle || flags || handle->properties.requestedHandleTypes != type)
        return CUDA_ERROR_INVALID_VALUE;
    int ends[2]; /* of datagram sockets, which do not hang up when their peer closes */
    if (socketpair(AF_UNIX, SOCK_DGRAM, 0, ends))
        return CUDA_ERROR_OPERATING_SYSTEM;
    int fd = hold_allocation(handle->name);
    queue(ends[1], handle->name, fd);
    close(fd);
    close(ends[1]);
    *(int *)exported = ends[0];
    return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *id, void *exported,
                                        CUmemAllocationHandleType type) {
    TRY(call_error() ?: handle_type_error(type));
    char name[NAME_SIZE];
    ssize_t length = recv((intptr_t)exported, name, sizeof name, MSG_PEEK | MSG_DONTWAIT);
    if (length != NAME_SIZE || gpu_in_name(name) < 0)
        return CUDA_ERROR_INVALID_VALUE;
    CUmemAllocationProp properties = {
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = POSIX_FD,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device_of(gpu_in_name(name))},
    };
    TRY(location_error(&properties.location));
    LOCK_UNTIL_RETURN;
    *id = add_handle(name, hold_allocation(name), properties);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *p, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    TRY(call_error());
    if (!size || size % getpagesize() || hint % getpagesize() || alignment & (alignment - 1) || flags)
        return CUDA_ERROR_INVALID_VALUE;
    LOCK_UNTIL_RETURN;
    char *at = new_addresses(size, alignment > GRAIN ? alignment : GRAIN);
    if (!at)
        return CUDA_ERROR_OUT_OF_MEMORY;
    add_range(RESERVED, at, size, 0);
    *p = (CUdeviceptr)at;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr p, size_t size) {
    TRY(call_error());
    LOCK_UNTIL_RETURN;
    char *at = (char *)p;
    struct range *range = find_range(RESERVED, at);
    if (!range || range->at != at || range->size != size || find_overlap(MAPPED, at, size))
        return CUDA_ERROR_INVALID_VALUE;
    range->kind = UNUSED;
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr p, size_t size, size_t offset, CUmemGenericAllocationHandle id,
                  unsigned long long flags) {
    TRY(call_error());
    LOCK_UNTIL_RETURN;
    char *at = (char *)p;
    struct handle *handle = *link_to(id);
    struct range *reserved = find_range(RESERVED, at);
    if (!handle || !size || p % GRAIN || size % GRAIN || offset % GRAIN || flags)
        return CUDA_ERROR_INVALID_VALUE;
    if (!reserved || at + size > reserved->at + reserved->size || find_overlap(MAPPED, at, size))
        return CUDA_ERROR_INVALID_VALUE;
    if (offset + size > handle->size)
        return CUDA_ERROR_INVALID_VALUE;
    /* cuda.h forbids an offset. It does not promise that the first part alone can be mapped. */
    if (offset || size < handle->size)
        return CUDA_ERROR_NOT_SUPPORTED;
    map_range(MAPPED, at, size, handle->properties.location.id, handle->name, hold_allocation(handle->name));
    return CUDA_SUCCESS;
}

static bool is_whole_mappings(char *at, size_t size) {
    char *end = at + size;
    while (at < end) {
        struct range *range = find_range(MAPPED, at);
        if (!range || range->at != at)
            return false;
        at += range->size;
    }
    return size && at == end;
}

CUresult cuMemUnmap(CUdeviceptr p, size_t size) {
    TRY(call_error());
    LOCK_UNTIL_RETURN;
    char *at = (char *)p;
    if (!is_whole_mappings(at, size))
        return CUDA_ERROR_INVALID_VALUE;
    while (find_overlap(MAPPED, at, size))
        unmap_range(find_overlap(MAPPED, at, size));
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr p, size_t size, const CUmemAccessDesc *wanted, size_t count) {
    TRY(call_error());
    LOCK_UNTIL_RETURN;
    char *at = (char *)p;
    if (!count || !is_whole_mappings(at, size))
        return CUDA_ERROR_INVALID_VALUE;
    while (at < (char *)p + size) {
        struct range *range = find_range(MAPPED, at);
        for (size_t i = 0; i < count; i++) {
            TRY(location_error(&wanted[i].location));
            if (wanted[i].location.id != range->device)
                return CUDA_ERROR_INVALID_DEVICE; /* the two GPUs are not peers */
            set_access(range, wanted[i].flags);
        }
        at += range->size;
    }
    return CUDA_SUCCESS;
}

CUresult cuMemGetAccess(unsigned long long *flags, const CUmemLocation *location, CUdeviceptr p) {
    TRY(call_error() ?: location_error(location));
    LOCK_UNTIL_RETURN;
    struct range *range = find_range(MAPPED, (char *)p);
    if (!range)
        return CUDA_ERROR_INVALID_VALUE;
    *flags = range->device == location->id ? range->access : CU_MEM_ACCESS_FLAGS_PROT_NONE;
    return CUDA_SUCCESS;
}
