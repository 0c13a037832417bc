/* From the FP32 residual to the BF16 rows that a product reads. A block takes one row. */
#include "kernels/cuda/norm.cuh"
#include "kernels/cuda/product.cuh"
#include "kernels/cuda/shot.cuh"

namespace
{

/* Eight neighbouring lanes hold a tile's columns. Those of one parity transpose their four pairs,
 * which leaves each with eight columns that are neighbours in a panel. */
__device__ void store_in_panels(Bf16 *row, int column, uint4 pairs)
{
    unsigned lanes = 0xFFU << (lane_index() / 8 * 8);
    auto exchange = [&](uint32_t &low, uint32_t &high, int distance) {
        bool is_upper = lane_index() & distance;
        uint32_t other = __shfl_xor_sync(lanes, is_upper ? low : high, distance);
        low = is_upper ? other : low;
        high = is_upper ? high : other;
    };
    exchange(pairs.x, pairs.y, 2);
    exchange(pairs.z, pairs.w, 2);
    exchange(pairs.x, pairs.z, 4);
    exchange(pairs.y, pairs.w, 4);
    int chunk = lane_index() % 2 * 4 + lane_index() % 8 / 2;
    reinterpret_cast<uint4 *>(row + column / TILE_COLUMNS * TILE_COLUMNS)[chunk] = pairs;
}

struct Target {
    Rows rows;
    Preparation how;
    const Step *step;

    __device__ int row() const
    {
        return how.range.first + blockIdx.x;
    }

    /* The row of the input, or NO_ROW. */
    __device__ int source() const
    {
        if (row() >= *how.range.end) {
            return NO_ROW;
        }
        return how.of_samples ? step_samples(step)[row()].row : row();
    }

    __device__ void store(int column, uint4 values) const
    {
        Bf16 *to = row_at<Bf16>(rows, row());
        if (how.in_panels) {
            store_in_panels(to, column, values);
        } else {
            *reinterpret_cast<uint4 *>(to + column) = values;
        }
    }
};

template <bool SUMS>
__global__ void __launch_bounds__(NORM_MAX_THREADS)
    norm_kernel(const __grid_constant__ Shot shot, Input input, Target target)
{
    RowNorm norm(input.norm, input.rows.width);
    int source = target.source();
    wait_for_input();
    if (source != NO_ROW) {
        if (SUMS) {
            sum_row(shot, source);
        }
        norm.run([&](int column) { return load_octet(row_at<float>(input.rows, source) + column); },
                 [&](int column, const Octet &, const Octet &normed) {
                     target.store(column, pack_octet(normed));
                 });
    }
}

__global__ void gather_kernel(Rows input, Target target)
{
    int source = target.source();
    wait_for_input();
    for (int i = 8 * threadIdx.x; source != NO_ROW && i < target.rows.width; i += 8 * blockDim.x) {
        target.store(i, *reinterpret_cast<const uint4 *>(row_at<Bf16>(input, source) + i));
    }
}

} // namespace

const Bf16 *prepare_input(Scratch *scratch, const Input &input, const Preparation &how)
{
    int width = how.columns > 0 ? how.columns : input.rows.width;
    if (!input.norm.weight && !how.of_samples && !how.in_panels && width == input.rows.width) {
        return static_cast<const Bf16 *>(input.rows.data);
    }
    CudaDevice *gpu = scratch->gpu;
    size_t count = how.range.first + how.range.capacity;
    Bf16 *rows = scratch->take<Bf16>(count * width);
    Target target = {{rows, width, FORMAT_BF16}, how, gpu->pass.step};
    Grid grid = {dim3(how.range.capacity), norm_threads(width), 0};
    if (!input.norm.weight) {
        launch(gpu, gather_kernel, grid, input.rows, target);
    } else if (check_norm(width, &gpu->failure)) {
        assert(input.rows.format == FORMAT_F32);
        Rows in_order = how.of_samples ? Rows{} : input.rows;
        ShotKernels(norm_kernel<false>, norm_kernel<true>)
            .launch_for_norm(gpu, grid, in_order, input, target);
    }
    return rows;
}
