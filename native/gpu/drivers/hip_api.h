// The part of the HIP runtime's interface that is used, for cffi. Handles and device addresses are all `void *`.
#pragma once
#include <stddef.h>

typedef struct {
    char name[256];
    char uuid[16];
    char before_memory[16];
    size_t totalGlobalMem;
    size_t sharedMemPerBlock;
    char before_warp[4];
    int warpSize;
    char before_multiprocessors[76];
    int multiProcessorCount;
    int kernelExecTimeoutEnabled;
    int integrated;
    char before_architecture[760];
    char gcnArchName[256];
    char rest[56];
} hipDeviceProp_tR0600;

enum { hipMemAdviseSetCoarseGrain = 100 };

int hipInit(unsigned flags);
int hipRuntimeGetVersion(int *version);
const char *hipGetErrorName(int status);

int hipGetDeviceCount(int *count);
int hipGetDevicePropertiesR0600(hipDeviceProp_tR0600 *properties, int device);
int hipDeviceGetPCIBusId(char *slot, int length, int device);
int hipSetDevice(int device);
int hipDeviceSynchronize(void);

int hipModuleLoadData(void **module, const void *image);
int hipModuleGetFunction(void **function, void *module, const char *name);
int hipModuleLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                          unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, void **arguments,
                          void **extra);

int hipMemGetInfo(size_t *free, size_t *total);
int hipMalloc(void **address, size_t bytes);
int hipFree(void *address);
int hipMemsetD8(void *address, unsigned char value, size_t bytes);
int hipHostMalloc(void **host, size_t bytes, unsigned flags);
int hipHostRegister(void *host, size_t bytes, unsigned flags);
int hipHostGetDevicePointer(void **address, void *host, unsigned flags);
int hipHostUnregister(void *host);
int hipMemAdvise(const void *host, size_t bytes, int advice, int device);
int hipMemcpyHtoD(void *address, const void *host, size_t bytes);
int hipMemcpyDtoH(void *host, void *address, size_t bytes);
int hipMemcpyHtoDAsync(void *address, const void *host, size_t bytes, void *stream);
int hipMemcpyDtoHAsync(void *host, void *address, size_t bytes, void *stream);

int hipStreamCreateWithFlags(void **stream, unsigned flags);
int hipStreamDestroy(void *stream);
int hipStreamSynchronize(void *stream);
