/* Work on device memory: what it may touch, how it faults, and whether anything has waited for it.
 *
 * All work is done at once. Yet as on hardware, a call that only queues work succeeds even if the
 * work faults, and the calls after it fail.
 */
#include "simulator.h"

#include <signal.h>

#define SEVERAL_STREAMS ((void *)-1)
#define ANY_DEVICE (-1)

static struct sigaction earlier_handler;

/* The host's own protection finds each write to read-only memory, even one that an operator's
 * schema does not declare. The writer is given scratch memory in its place, so that it can finish. */
static void on_fault(int number, siginfo_t *fault, void *unused) {
    static bool passed_on;
    if (fault->si_code > 0 && is_device_address((char *)fault->si_addr - TWIN)) {
        void *grain = (void *)((uintptr_t)fault->si_addr & -GRAIN);
        mmap(grain, GRAIN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
        sticky_error = CUDA_ERROR_ILLEGAL_ADDRESS;
        return;
    }
    /* The earlier handler may pass the signal back here. */
    if (passed_on)
        signal(number, SIG_DFL);
    else
        sigaction(number, &earlier_handler, NULL);
    passed_on = true;
    raise(number);
}

/* Python's faulthandler can replace the handler at any time. */
void catch_faults(void) {
    struct sigaction ours = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    struct sigaction found;
    sigaction(SIGSEGV, &ours, &found);
    if (found.sa_sigaction != on_fault)
        earlier_handler = found;
}

/* Whether work may read these bytes, which are then busy. If not, the context has faulted. */
static bool use(const char *at, size_t size, int device, void *stream) {
    LOCK_UNTIL_RETURN;
    const char *end = at + size;
    while (at < end) {
        struct range *range = find_range(ON_DEVICE, at);
        if (!range || !range->access || (device != ANY_DEVICE && device != range->device)) {
            sticky_error = CUDA_ERROR_ILLEGAL_ADDRESS;
            return false;
        }
        if (range->access == CU_MEM_ACCESS_FLAGS_PROT_READ)
            catch_faults();
        range->stream = range->busy && range->stream != stream ? SEVERAL_STREAMS : stream;
        range->busy = true;
        at = range->at + range->size;
    }
    return true;
}

void finish_device(int device) {
    LOCK_UNTIL_RETURN;
    for (struct range *range = next_range(NULL); range; range = next_range(range))
        if (range->device == device)
            range->busy = false;
}

/* Each device has a null stream of its own. Any other stream belongs to one device. */
void finish_stream(int device, void *stream) {
    LOCK_UNTIL_RETURN;
    for (struct range *range = next_range(NULL); range; range = next_range(range))
        if (range->stream == stream && (stream || range->device == device))
            range->busy = false;
}

/* For kernels.py: the error that keeps a kernel from starting. */
int simLaunchError(void) {
    return driver_error() ?: sticky_error;
}

/* For kernels.py: a kernel uses these bytes. If it may not, the context has faulted. */
void simUse(const char *at, size_t size, size_t alignment, int device, void *stream) {
    if (use(at, size, device, stream) && (uintptr_t)at % alignment)
        sticky_error = CUDA_ERROR_MISALIGNED_ADDRESS;
}

/* Where the host finds these bytes, or NULL after a fault. */
static void *reach(const void *p, size_t size, void *stream) {
    if (!is_device_address(p))
        return (void *)p;
    return use(p, size, ANY_DEVICE, stream) ? (char *)p + TWIN : NULL;
}

static void copy(void *to, const void *from, size_t size, void *stream) {
    void *target = reach(to, size, stream);
    void *source = reach(from, size, stream);
    if (target && source)
        memmove(target, source, size);
}

static int copy_and_wait(void *to, const void *from, size_t size) {
    copy(to, from, size, NULL);
    finish_stream(current_device(), NULL);
    return sticky_error;
}

static int fill(void *to, int value, size_t size, void *stream) {
    if (size && !is_device_address(to))
        return CUDA_ERROR_INVALID_VALUE;
    void *target = reach(to, size, stream);
    if (target)
        memset(target, value, size);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) {
    return context_error() ?: copy_and_wait((void *)to, from, size);
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) {
    return context_error() ?: copy_and_wait(to, (void *)from, size);
}

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size) {
    TRY(context_error());
    copy((void *)to, (void *)from, size, NULL);
    return CUDA_SUCCESS;
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t size) {
    return context_error() ?: fill((void *)to, value, size, NULL);
}

int cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, void *stream) {
    TRY(runtime_error());
    copy(to, from, size, stream);
    return cudaSuccess;
}

int cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    if (is_device_address(to) && is_device_address(from))
        return cudaMemcpyAsync(to, from, size, kind, NULL);
    return runtime_error() ?: copy_and_wait(to, from, size);
}

int cudaMemsetAsync(void *to, int value, size_t size, void *stream) {
    return runtime_error() ?: fail(fill(to, value, size, stream));
}

int cudaMemset(void *to, int value, size_t size) {
    return cudaMemsetAsync(to, value, size, NULL);
}

/* No compiled kernel can run here: kernels.py stands in for torch's. */
int cudaLaunchKernel(void) {
    return fail(cudaErrorNotSupported);
}

int cudaLaunchKernelExC(void) {
    return fail(cudaErrorNotSupported);
}
