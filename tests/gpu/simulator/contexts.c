/* Starting the driver, each device's primary context, each thread's current one, and errors. */
#include "simulator.h"

#define MAX_DEPTH 64

struct CUctx_st {
    int retains;
    bool retained_by_runtime;
    int exclusive_fd; /* 0 unless this context keeps other processes off its GPU */
};

static struct CUctx_st primary[GPUS];
static __thread CUcontext stack[MAX_DEPTH];
static __thread int depth;
static pid_t starter; /* a child that it forks cannot use CUDA */

__thread int last_error;
int sticky_error; /* a fault of the device, which every later call repeats */

/* For tests. */
void simSetStickyError(int error) {
    sticky_error = error;
}

/* The runtime, unlike the driver, remembers each thread's last error. */
int fail(int error) {
    if (error)
        last_error = error;
    return error;
}

int cudaPeekAtLastError(void) {
    return sticky_error ?: last_error;
}

int cudaGetLastError(void) {
    int error = cudaPeekAtLastError();
    last_error = cudaSuccess;
    return error;
}

int driver_error(void) {
    return starter == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

int start_driver(void) {
    if (!starter && !device_count())
        return CUDA_ERROR_NO_DEVICE;
    if (!starter)
        starter = getpid();
    return driver_error();
}

CUresult cuInit(unsigned flags) {
    return flags ? CUDA_ERROR_INVALID_VALUE : start_driver();
}

static CUcontext current(void) {
    return depth ? stack[depth - 1] : NULL;
}

int current_device(void) {
    return current() ? current() - primary : 0;
}

/* Why a call of the driver that needs a context cannot run. */
int context_error(void) {
    TRY(driver_error());
    if (!current())
        return CUDA_ERROR_INVALID_CONTEXT;
    return current()->retains ? sticky_error : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

static int exclude_others(int device) {
    char name[NAME_SIZE];
    snprintf(name, sizeof name, "context-%d", gpu_of(device));
    int fd = open_in_folder(name, O_RDWR | O_CREAT);
    if (lockf(fd, F_TLOCK, 0)) {
        close(fd);
        return CUDA_ERROR_DEVICE_UNAVAILABLE;
    }
    primary[device].exclusive_fd = fd;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    TRY(driver_error());
    if (!is_device(device))
        return CUDA_ERROR_INVALID_DEVICE;
    LOCK_UNTIL_RETURN;
    if (!primary[device].retains && switched_on("CUDA_SIM_EXCLUSIVE"))
        TRY(exclude_others(device));
    primary[device].retains++;
    *context = &primary[device];
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    TRY(driver_error());
    if (!is_device(device))
        return CUDA_ERROR_INVALID_DEVICE;
    LOCK_UNTIL_RETURN;
    CUcontext context = &primary[device];
    if (!context->retains)
        return CUDA_ERROR_INVALID_CONTEXT;
    context->retains--;
    if (!context->retains && context->exclusive_fd) {
        close(context->exclusive_fd);
        context->exclusive_fd = 0;
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    TRY(driver_error());
    if (!is_device(device))
        return CUDA_ERROR_INVALID_DEVICE;
    *flags = 0;
    *active = primary[device].retains > 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    TRY(driver_error());
    *context = current();
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    TRY(driver_error());
    if (context < primary || context >= primary + GPUS)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (depth == MAX_DEPTH)
        abort();
    stack[depth] = context;
    depth++;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    TRY(driver_error());
    if (!depth)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (context)
        *context = current();
    depth--;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    TRY(driver_error());
    if (depth)
        depth--;
    return context ? cuCtxPushCurrent(context) : CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    TRY(driver_error());
    if (!current())
        return CUDA_ERROR_INVALID_CONTEXT;
    *device = current_device();
    return CUDA_SUCCESS;
}

/* As in CUDA 12 and later, choosing a device makes its context. */
int cudaSetDevice(int device) {
    TRY(fail(start_driver()));
    if (!is_device(device))
        return fail(cudaErrorInvalidDevice);
    LOCK_UNTIL_RETURN;
    CUcontext context = &primary[device];
    if (!context->retained_by_runtime)
        TRY(fail(cuDevicePrimaryCtxRetain(&context, device)));
    context->retained_by_runtime = true;
    return cuCtxSetCurrent(context);
}

int cudaGetDevice(int *device) {
    *device = current_device();
    return fail(start_driver());
}

/* Why a call of the runtime cannot run. The runtime makes the context that the call needs. */
int runtime_error(void) {
    TRY(cudaSetDevice(current_device()));
    return fail(context_error());
}
