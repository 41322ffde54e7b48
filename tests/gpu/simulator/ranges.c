/* What this process has at each address. Callers hold the lock. */
#include "simulator.h"

#define MAX_RANGES 65536

static struct range ranges[MAX_RANGES];
static struct range *end = ranges;
static char *unused_addresses = BASE;
static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static long early_unmaps;

/* For tests: how often memory was unmapped while work that used it could still have been running. */
long simEarlyUnmaps(void) {
    return early_unmaps;
}

int lock(void) {
    return pthread_mutex_lock(&mutex);
}

void unlock(int *unused) {
    pthread_mutex_unlock(&mutex);
}

bool is_device_address(const void *p) {
    return (char *)p >= BASE && (char *)p < BASE + TWIN;
}

/* No address is given twice, and a gap follows each range, so that a stray pointer finds nothing. */
char *new_addresses(size_t size, size_t alignment) {
    char *at = (char *)(((uintptr_t)unused_addresses + alignment - 1) & -alignment);
    if (size > TWIN || !is_device_address(at + size))
        return NULL;
    unused_addresses = at + size + GRAIN;
    return at;
}

struct range *next_range(struct range *previous) {
    for (struct range *range = previous ? previous + 1 : ranges; range < end; range++)
        if (range->kind)
            return range;
    return NULL;
}

struct range *find_overlap(int kinds, const void *p, size_t size) {
    for (struct range *range = ranges; range < end; range++)
        if (range->kind & kinds && (char *)p < range->at + range->size && (char *)p + size > range->at)
            return range;
    return NULL;
}

struct range *find_range(int kinds, const void *p) {
    return find_overlap(kinds, p, 1);
}

struct range *add_range(enum kind kind, char *at, size_t size, int device) {
    struct range *range = ranges;
    while (range < end && range->kind)
        range++;
    if (range == ranges + MAX_RANGES)
        abort();
    if (range == end)
        end++;
    *range = (struct range){.kind = kind, .at = at, .size = size, .device = device, .opens = 1};
    return range;
}

/* Takes over the fd. The range starts with no access. */
struct range *map_range(enum kind kind, char *at, size_t size, int device, const char *name, int fd) {
    struct range *range = add_range(kind, at, size, device);
    strcpy(range->name, name);
    if (mmap(at + TWIN, size, PROT_NONE, MAP_SHARED | MAP_FIXED_NOREPLACE, fd, 0) == MAP_FAILED)
        abort();
    madvise(at + TWIN, size, MADV_DONTFORK);
    close(fd);
    return range;
}

void set_access(struct range *range, CUmemAccess_flags access) {
    int protection = PROT_NONE;
    if (access == CU_MEM_ACCESS_FLAGS_PROT_READ)
        protection = PROT_READ;
    if (access == CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
        protection = PROT_READ | PROT_WRITE;
    if (mprotect(range->at + TWIN, range->size, protection))
        abort();
    range->access = access;
}

void unmap_range(struct range *range) {
    if (range->busy)
        early_unmaps++;
    munmap(range->at + TWIN, range->size);
    range->kind = UNUSED;
}
