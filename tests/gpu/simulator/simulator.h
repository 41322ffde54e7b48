/* Two simulated GPUs, behind the calls of CUDA's driver (cu...) and of its runtime (cuda...).
 *
 * A device address cannot be read from the host, as on a GPU. Its bytes lie at the same address
 * plus TWIN. The driver and the runtime give the same number to the same error, so they share helpers.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cuda.h>
#include <driver_types.h>

#define BASE ((char *)0x200000000000)
#define TWIN (1ul << 40)
#define CAPACITY (3ul << 29)
#define GRAIN (2ul << 20)
#define GPUS 2
#define NAME_SIZE 32

/* This library is preloaded, so a helper that it exported would replace any other of that name. */
#pragma GCC visibility push(hidden)

/* contexts.c */
extern __thread int last_error;
extern int sticky_error;
int start_driver(void);
int driver_error(void);
int context_error(void);
int runtime_error(void);
int current_device(void);
int fail(int error);

#define TRY(call)            \
    do {                     \
        int error_ = (call); \
        if (error_)          \
            return error_;   \
    } while (0)

/* devices.c. A "device" is this process's index, and a "gpu" is the machine's. */
int device_count(void);
bool is_device(int device);
int gpu_of(int device);
int device_of(int gpu);
bool switched_on(const char *variable);

/* allocations.c */
int create_allocation(int gpu, size_t size, char name[NAME_SIZE]);
int open_allocation(const char *name);
int hold_allocation(const char *name);
int open_in_folder(const char *name, int flags);
int gpu_in_name(const char *name);
size_t free_bytes(int gpu);

/* ranges.c */
enum kind {
    UNUSED = 0,
    OWNED = 1,     /* by cudaMalloc */
    OPENED = 2,    /* by cudaIpcOpenMemHandle */
    MAPPED = 4,    /* by cuMemMap */
    RESERVED = 8,  /* by cuMemAddressReserve */
    PINNED = 16,   /* host memory */
    ON_DEVICE = OWNED | OPENED | MAPPED,
};
struct range {
    enum kind kind;
    char *at;
    size_t size;
    int device;
    CUmemAccess_flags access;
    int opens;
    bool busy;    /* work has used it, and nothing has waited for that work */
    void *stream; /* of that work */
    char name[NAME_SIZE];
};
int lock(void);
void unlock(int *unused);
#define LOCK_UNTIL_RETURN __attribute__((cleanup(unlock))) int locked_ = lock()
bool is_device_address(const void *p);
char *new_addresses(size_t size, size_t alignment);
struct range *next_range(struct range *previous);
struct range *find_range(int kinds, const void *p);
struct range *find_overlap(int kinds, const void *p, size_t size);
struct range *add_range(enum kind kind, char *at, size_t size, int device);
struct range *map_range(enum kind kind, char *at, size_t size, int device, const char *name, int fd);
void set_access(struct range *range, CUmemAccess_flags access);
void unmap_range(struct range *range);

/* work.c */
void finish_device(int device);
void finish_stream(int device, void *stream);
void catch_faults(void);

#pragma GCC visibility pop
