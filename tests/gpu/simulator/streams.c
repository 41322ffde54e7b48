/* Streams, events and graphs. Work is done at once during a capture too, and a replay does nothing. */
#include "simulator.h"

static __thread bool capturing;
static long waits;

/* For tests: the number of synchronizations so far. */
long simWaits(void) {
    return waits;
}

static int begin_wait(void) {
    TRY(context_error());
    if (capturing)
        return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    __sync_add_and_fetch(&waits, 1);
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
    TRY(begin_wait());
    finish_device(current_device());
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    TRY(begin_wait());
    finish_stream(current_device(), stream);
    return CUDA_SUCCESS;
}

int cudaDeviceSynchronize(void) {
    return runtime_error() ?: fail(cuCtxSynchronize());
}

int cudaStreamSynchronize(CUstream stream) {
    return runtime_error() ?: fail(cuStreamSynchronize(stream));
}

static int make(void **made) {
    static uintptr_t last = 0x1000;
    TRY(runtime_error());
    *made = (void *)__sync_add_and_fetch(&last, 16);
    return cudaSuccess;
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -3;
    return cudaSuccess;
}

int cudaEventElapsedTime(float *milliseconds) {
    *milliseconds = 0;
    return cudaSuccess;
}

int cudaStreamBeginCapture(void) {
    TRY(runtime_error());
    capturing = true;
    return cudaSuccess;
}

int cudaStreamEndCapture(void *stream, void **graph) {
    capturing = false;
    return make(graph);
}

int cudaStreamIsCapturing(void *stream, int *status) {
    *status = capturing;
    return cudaSuccess;
}

int cudaStreamGetCaptureInfo(void *stream, int *status, unsigned long long *id) {
    if (id)
        *id = 1;
    return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(void *graph, void **nodes, size_t *count) {
    *count = 1;
    return cudaSuccess;
}

#define MAKES(name)         \
    int name(void **made) { \
        return make(made);  \
    }
MAKES(cudaStreamCreate)
MAKES(cudaStreamCreateWithFlags)
MAKES(cudaStreamCreateWithPriority)
MAKES(cudaEventCreate)
MAKES(cudaEventCreateWithFlags)
MAKES(cudaIpcOpenEventHandle)
MAKES(cudaIpcGetEventHandle)
MAKES(cudaGraphInstantiate)
MAKES(cudaGraphInstantiateWithFlags)

#define DOES_NOTHING(name)                           \
    int name(void) {                                 \
        return fail(start_driver() ?: sticky_error); \
    }
DOES_NOTHING(cudaStreamQuery)
DOES_NOTHING(cudaStreamWaitEvent)
DOES_NOTHING(cudaStreamDestroy)
DOES_NOTHING(cudaEventRecord)
DOES_NOTHING(cudaEventRecordWithFlags)
DOES_NOTHING(cudaEventQuery)
DOES_NOTHING(cudaEventSynchronize)
DOES_NOTHING(cudaEventDestroy)
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)
DOES_NOTHING(cudaGraphLaunch)
DOES_NOTHING(cudaGraphDestroy)
DOES_NOTHING(cudaGraphExecDestroy)
