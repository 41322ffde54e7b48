/* Which GPUs a process sees, and what they say of themselves. */
#include "simulator.h"

#define DEVICE_NAME "Simulated GPU"

bool switched_on(const char *variable) {
    const char *value = getenv(variable);
    return value && !strcmp(value, "1");
}

/* The GPUs that CUDA_VISIBLE_DEVICES leaves, in its order. It names them by index or by UUID. */
static int visible(int gpus[GPUS]) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES") ?: "0,1";
    int count = 0;
    while (count < GPUS && *list) {
        int gpu = strncmp(list, "GPU-", 4) ? *list - '0' : list[4] - 'a';
        if (gpu < 0 || gpu >= GPUS)
            break;
        gpus[count] = gpu;
        count++;
        const char *comma = strchr(list, ',');
        list = comma ? comma + 1 : "";
    }
    return count;
}

int device_count(void) {
    int gpus[GPUS];
    return visible(gpus);
}

bool is_device(int device) {
    return device >= 0 && device < device_count();
}

int gpu_of(int device) {
    int gpus[GPUS] = {0};
    visible(gpus);
    return gpus[device];
}

int device_of(int gpu) {
    for (int device = 0; device < device_count(); device++)
        if (gpu_of(device) == gpu)
            return device;
    return -1;
}

static int device_error(int device) {
    TRY(driver_error());
    return is_device(device) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

static void write_uuid(CUuuid *uuid, int device) {
    memset(uuid, gpu_of(device) ? 0xbb : 0xaa, sizeof *uuid);
}

/* The driver and the runtime number their attributes alike. */
static int attribute(CUdevice_attribute which) {
    switch (which) {
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
        return !switched_on("CUDA_SIM_NO_VMM");
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
        return !switched_on("CUDA_SIM_NO_VMM") && !switched_on("CUDA_SIM_NO_FDS");
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE:
        return switched_on("CUDA_SIM_EXCLUSIVE") ? CU_COMPUTEMODE_EXCLUSIVE_PROCESS : CU_COMPUTEMODE_DEFAULT;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        return 9;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MPS_ENABLED:
        return 0;
    default:
        return 1;
    }
}

CUresult cuDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    TRY(driver_error());
    *count = device_count();
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    TRY(device_error(ordinal));
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    TRY(device_error(device));
    snprintf(name, length, DEVICE_NAME);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    TRY(device_error(device));
    write_uuid(uuid, device);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
    TRY(device_error(device));
    *bytes = CAPACITY;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    TRY(device_error(device));
    *value = attribute(which);
    return CUDA_SUCCESS;
}

int cudaDriverGetVersion(int *version) {
    return cuDriverGetVersion(version);
}

int cudaGetDeviceCount(int *count) {
    *count = 0;
    return fail(start_driver() ?: cuDeviceGetCount(count));
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    if (!is_device(device))
        return fail(cudaErrorInvalidDevice);
    *properties = (struct cudaDeviceProp){
        .name = DEVICE_NAME,
        .totalGlobalMem = CAPACITY,
        .major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
        .multiProcessorCount = 1,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
    };
    write_uuid(&properties->uuid, device);
    return cudaSuccess;
}

int cudaDeviceGetAttribute(int *value, int which, int device) {
    return fail(start_driver() ?: cuDeviceGetAttribute(value, which, device));
}

int cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    *can = 0;
    return cudaSuccess;
}
