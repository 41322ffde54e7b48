/* How cuda-bindings and torch find the driver's calls. */
#include "simulator.h"

/* cuda.h renames some calls, such as cuMemGetInfo to cuMemGetInfo_v2. They are asked for by the plain name. */
#define CALL(name) {#name, name}

static const struct {
    const char *name;
    void *function;
} calls[] = {
    CALL(cuCtxGetCurrent),
    CALL(cuCtxGetDevice),
    CALL(cuCtxPopCurrent),
    CALL(cuCtxPushCurrent),
    CALL(cuCtxSetCurrent),
    CALL(cuCtxSynchronize),
    CALL(cuDeviceGet),
    CALL(cuDeviceGetAttribute),
    CALL(cuDeviceGetCount),
    CALL(cuDeviceGetName),
    CALL(cuDeviceGetUuid),
    CALL(cuDevicePrimaryCtxGetState),
    CALL(cuDevicePrimaryCtxRelease),
    CALL(cuDevicePrimaryCtxRetain),
    CALL(cuDeviceTotalMem),
    CALL(cuDriverGetVersion),
    CALL(cuGetErrorName),
    CALL(cuGetErrorString),
    CALL(cuInit),
    CALL(cuMemAddressFree),
    CALL(cuMemAddressReserve),
    CALL(cuMemCreate),
    CALL(cuMemExportToShareableHandle),
    CALL(cuMemGetAccess),
    CALL(cuMemGetAllocationGranularity),
    CALL(cuMemGetAllocationPropertiesFromHandle),
    CALL(cuMemGetInfo),
    CALL(cuMemImportFromShareableHandle),
    CALL(cuMemMap),
    CALL(cuMemRelease),
    CALL(cuMemSetAccess),
    CALL(cuMemUnmap),
    CALL(cuMemcpyDtoD),
    CALL(cuMemcpyDtoH),
    CALL(cuMemcpyHtoD),
    CALL(cuMemsetD8),
    CALL(cuStreamSynchronize),
};

static void *find(const char *name, int version) {
    /* These two gained a parameter in CUDA 13, and only their first forms are here. */
    if (version >= 13000 && (!strcmp(name, "cuCtxSynchronize") || !strcmp(name, "cuCtxGetDevice")))
        return NULL;
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++)
        if (!strcmp(calls[i].name, name))
            return calls[i].function;
    return NULL;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    *function = find(name, version);
    if (status)
        *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

static CUresult unsupported(void) {
    return CUDA_ERROR_NOT_SUPPORTED;
}

/* torch asks for all the calls that it knows at once, and stops if one is missing. */
int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     unsigned long long flags, enum cudaDriverEntryPointQueryResult *status) {
    start_driver();
    *function = find(name, version) ?: (void *)unsupported;
    if (status)
        *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}
