#include "kernels/device.h"

#include <stdio.h>
#include <stdlib.h>

#include "kernels/arithmetic.h"
#include "kernels/group/group.h"

static Device *open_gpu(const DeviceOptions *options, Error *error)
{
    if (options->float32) {
        error_field(error, "dtype", "--dtype float32 runs on the CPU only: add --device cpu");
        return NULL;
    }
#ifdef NYBBLE_HAS_CUDA
    return cuda_open(options, error);
#else
    error_set(error, ERROR_NOT_FOUND,
              "this build has no CUDA: install the CUDA toolkit and build again, or use "
              "--device cpu");
    return NULL;
#endif
}

static Device *open_one(const DeviceOptions *options, Error *error)
{
    if (options->kind == DEVICE_REFERENCE) {
        return reference_open(error);
    }
    if (options->kind == DEVICE_CPU || (options->kind == DEVICE_AUTO && options->float32)) {
        return cpu_open(options, error);
    }
    /* A GPU that is there but cannot be used is an error, not a reason to run slowly. */
    Device *gpu = open_gpu(options, error);
    if (!gpu && options->kind == DEVICE_AUTO && error->kind == ERROR_NOT_FOUND) {
        return cpu_open(options, error);
    }
    return gpu;
}

static Device *open_rank(const DeviceOptions *options, size_t setting, Error *error)
{
    (void)setting;
    return open_one(options, error);
}

void device_set_environment(const DeviceOptions *options)
{
    if (!options->shares_card) {
        return;
    }
    /* Streams that shared a hardware queue would wait behind each other's waiting kernels. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", false);
    if (options->launch.ranks > 0) {
        /* NCCL takes one rank for each GPU of what it sees as a host. */
        char host[32];
        snprintf(host, sizeof host, "nybble-rank-%d", options->launch.rank);
        setenv("NCCL_HOSTID", host, false);
    } else { /* loading a kernel at its first launch would wait for the other ranks' kernels */
        setenv("CUDA_MODULE_LOADING", "EAGER", false);
    }
}

Device *device_open(const DeviceOptions *options, Error *error)
{
    return options->ranks > 1 ? group_open(options, open_rank, 0, error) : open_one(options, error);
}

void device_close(Device *device)
{
    if (device) {
        device->methods->close(device);
    }
}

int device_arithmetic(const Device *device)
{
    return device->kind == DEVICE_CUDA ? CUDA_ARITHMETIC : CPU_ARITHMETIC;
}

Digest device_identity(const Device *device)
{
    const int32_t arithmetic[] = {
        device_arithmetic(device),
        device->kind,
        device->activation_format,
        device->cache_format,
    };
    const char *path = device->kernel_path ? device->kernel_path : device->name;
    Digest identity = digest_extend((Digest){0}, arithmetic, sizeof arithmetic);
    return digest_extend(identity, path, strlen(path));
}
