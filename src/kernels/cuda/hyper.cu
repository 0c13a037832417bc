/* Hyper-connections. */
#include "kernels/cuda/backend.cuh"

void cuda_hyper(Device *device, const HyperOp *)
{
    error_set(&cuda_device(device)->failure, ERROR_INVALID,
              "the GPU has no kernels for hyper-connections: use --device cpu");
}
