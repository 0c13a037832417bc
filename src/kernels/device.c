#include "kernels/device.h"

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

/* Here too, a GPU that is there is no reason to run slowly. */
static bool means_gpu(const DeviceOptions *options)
{
    if (options->kind != DEVICE_AUTO || options->float32) {
        return options->kind == DEVICE_CUDA;
    }
    Error error = {0};
    Device *gpu = open_gpu(&(DeviceOptions){.kind = DEVICE_CUDA}, &error);
    bool is_there = gpu || error.kind != ERROR_NOT_FOUND;
    device_close(gpu);
    return is_there;
}

Device *device_open(const DeviceOptions *options, Error *error)
{
    if (options->ranks <= 1) {
        return open_one(options, error);
    }
    if (means_gpu(options)) {
        error_field(error, "tensor_parallel_size",
                    "--tensor-parallel-size %d is for the CPU so far, as GPUs have no kernels to "
                    "exchange results: leave the flag out if the model fits on one card, or add "
                    "--device cpu",
                    options->ranks);
        return NULL;
    }
    DeviceOptions on_host = *options;
    on_host.kind = options->kind == DEVICE_AUTO ? DEVICE_CPU : options->kind;
    return group_open(&on_host, open_rank, 0, error);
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
