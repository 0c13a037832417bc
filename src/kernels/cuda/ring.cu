/* Puts rows into their rings, for ops that have no later kernel to do it in passing. */
#include "kernels/cuda/ring.cuh"

namespace
{

constexpr int THREADS = 128;

/* A block takes one row. */
__global__ void __launch_bounds__(THREADS)
    remember_kernel(const __grid_constant__ Histories histories, const Step *step, RowRange range)
{
    int row = range.first + blockIdx.x;
    wait_for_input();
    if (row >= *range.end) {
        return;
    }
    for (const History &history : histories.each) {
        if (history.width > 0) {
            Lookback(history, step, row).remember(step);
        }
    }
}

} // namespace

void remember_rows(CudaDevice *gpu, const Histories &histories, RowRange range)
{
    launch(gpu, remember_kernel, {dim3(range.capacity), THREADS, 0}, histories, gpu->pass.step,
           range);
}
