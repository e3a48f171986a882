/* As much of NVIDIA's driver as Triton links against. A device's number is its architecture, such as 90. */
#include <stdint.h>

#include "cuda.h"

/* driver.py sets this. */
void (*on_launch)(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned shared_bytes,
                  void **parameters);

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  on_launch(function, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX, config->sharedMemBytes,
            parameters);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  static uintptr_t loaded;
  *function = (CUfunction)__atomic_add_fetch(&loaded, 1, __ATOMIC_RELAXED);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  int shared_kilobytes = device == 90 ? 227 : device == 80 ? 163 : 99;
  *value = attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? shared_kilobytes << 10 : 0;
  return CUDA_SUCCESS;
}

#define ANSWERS(declaration, result, value) CUresult declaration { *result = value; return CUDA_SUCCESS; }

ANSWERS(cuCtxGetCurrent(CUcontext *context), context, (CUcontext)1)
ANSWERS(cuDeviceGet(CUdevice *device, int number), device, number)
ANSWERS(cuDriverGetVersion(int *version), version, CUDA_VERSION)
ANSWERS(cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function), value,
        attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0)
ANSWERS(cuGetErrorString(CUresult error, const char **text), text, "the emulated card has no such function")
ANSWERS(cuModuleLoadData(CUmodule *module, const void *image), module, (CUmodule)1)
/* The card's memory is the host's. */
ANSWERS(cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer), (CUdeviceptr *)value,
        pointer)

#define RETURNS(declaration, status) CUresult declaration { return status; }

RETURNS(cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value), CUDA_SUCCESS)
RETURNS(cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config), CUDA_SUCCESS)
RETURNS(cuModuleUnload(CUmodule module), CUDA_SUCCESS)

RETURNS(cuCtxGetDevice(CUdevice *device), CUDA_ERROR_NOT_SUPPORTED)
RETURNS(cuCtxGetLimit(size_t *value, CUlimit limit), CUDA_ERROR_NOT_SUPPORTED)
RETURNS(cuCtxSetCurrent(CUcontext context), CUDA_ERROR_NOT_SUPPORTED)
RETURNS(cuCtxSetLimit(CUlimit limit, size_t value), CUDA_ERROR_NOT_SUPPORTED)
RETURNS(cuDeviceGetCount(int *count), CUDA_ERROR_NOT_SUPPORTED)
RETURNS(cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device), CUDA_ERROR_NOT_SUPPORTED)
RETURNS(cuInit(unsigned flags), CUDA_ERROR_NOT_SUPPORTED)
RETURNS(cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status), CUDA_ERROR_NOT_SUPPORTED)
