/* A tower's attention. A block takes one head of 128 rows, 32 for each warp, and walks the image's
 * patches in spans of 64. A span's values arrive while its keys are scored, and the next span's
 * keys while its values are summed. A query meets the same spans whichever piece it is in.
 *
 * Heads lie side by side in their rows, unpadded. In shared memory zeros fill one up to the
 * kernel's width, so Qwen's 72 channels take five MMAs of 16. */
#include "kernels/cuda/attention.cuh"

namespace
{

constexpr int TILES = 2;
constexpr int WARP_QUERIES = TILES * MMA_QUERIES;
constexpr int BLOCK_QUERIES = VECTOR_WARPS * WARP_QUERIES;
constexpr int SPAN = 64;

template <int WIDTH>
struct Shared {
    Vectors<WIDTH, BLOCK_QUERIES> queries;
    Vectors<WIDTH, SPAN> keys;
    Vectors<WIDTH, SPAN> values;
};

/* One head of some rows. */
struct Heads {
    const uint4 *first;
    int stride; /* both in chunks */
    int chunks;

    __device__ Heads(const Rows &rows, int head, int width)
        : first(reinterpret_cast<const uint4 *>(row_at<Bf16>(rows, 0) + head * width)),
          stride(rows.width / 8), chunks(width / 8)
    {
    }

    /* Starts copying from the row `from` on. Those from `end` on become zeros. */
    template <int WIDTH, int ROWS>
    __device__ void fetch(Vectors<WIDTH, ROWS> &to, int from, int end) const
    {
        constexpr int CHUNKS = WIDTH / 8;
        static_assert(ROWS * CHUNKS % VECTOR_THREADS == 0, "every thread has as many");
        const uint4 *start = first + static_cast<size_t>(from) * stride;
#pragma unroll
        for (unsigned done = 0; done < ROWS * CHUNKS; done += VECTOR_THREADS) {
            int row = (done + threadIdx.x) / CHUNKS;
            int chunk = (done + threadIdx.x) % CHUNKS;
            bool present = row < end - from && chunk < chunks;
            copy_async(to.at(row, chunk), start + (present ? row * stride + chunk : 0), present);
        }
        commit_copies();
    }
};

template <int WIDTH>
__device__ void store_rows(const SurveyOp &op, const Flash<WIDTH, TILES, SPAN> &flash,
                           int first_row, int end_row)
{
    int width = tower_head_width(op.qkv, op.heads);
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++) {
        int row = first_row + 8 * i + quad_index();
        float scale = 1.0F / flash.total(i / 2, i % 2);
        Bf16 *output = row_at<Bf16>(op.output, row) + blockIdx.y * width + 2 * quad_lane();
#pragma unroll
        for (int chunk = 0; chunk < WIDTH / 8; chunk++) {
            const float *sum = &flash.sums[i / 2][chunk][2 * (i % 2)];
            if (row < end_row && 8 * chunk < width) {
                *reinterpret_cast<uint32_t *>(output + 8 * chunk) =
                    pack_pair(sum[0] * scale, sum[1] * scale);
            }
        }
    }
}

template <int WIDTH>
__global__ void __launch_bounds__(VECTOR_THREADS, 2)
    survey_kernel(const __grid_constant__ SurveyOp op, RowRange range, float softmax_scale)
{
    extern __shared__ uint4 shared_memory[];
    auto &shared = *reinterpret_cast<Shared<WIDTH> *>(shared_memory);
    int width = tower_head_width(op.qkv, op.heads);
    int first_row = range.first + blockIdx.x * BLOCK_QUERIES;
    int my_query = warp_index() * WARP_QUERIES;
    Heads keys(op.image, op.heads + blockIdx.y, width);
    Heads values(op.image, 2 * op.heads + blockIdx.y, width);
    wait_for_input();
    int end_row = *range.end;
    if (first_row >= end_row) {
        return;
    }

    Heads(op.qkv, blockIdx.y, width).fetch(shared.queries, first_row, end_row);
    keys.fetch(shared.keys, 0, op.patches);
    Flash<WIDTH, TILES, SPAN> flash;
    flash.reset();
    for (int first = 0; first < op.patches; first += SPAN) {
        await_copies<0>();
        values.fetch(shared.values, first, op.patches);
        flash.score(shared.queries, my_query, shared.keys, 0);
        await_copies<0>();
        if (first + SPAN < op.patches) {
            keys.fetch(shared.keys, first + SPAN, op.patches);
        } else {
            flash.mask(op.patches - 1 - first, 0);
        }
        flash.accumulate(shared.values, 0, softmax_scale);
    }
    store_rows(op, flash, first_row + my_query, end_row);
}

template <int WIDTH>
void launch_width(CudaDevice *gpu, const SurveyOp &op, int width)
{
    RowRange range = gpu->pass.all;
    dim3 blocks(DIVIDE_UP(range.capacity, BLOCK_QUERIES), op.heads);
    launch(gpu, survey_kernel<WIDTH>, {blocks, VECTOR_THREADS, sizeof(Shared<WIDTH>)}, op, range,
           1.0F / sqrtf(static_cast<float>(width)));
}

} // namespace

void cuda_survey(Device *device, const SurveyOp *op)
{
    CudaDevice *gpu = cuda_device(device);
    int width = tower_head_width(op->qkv, op->heads);
    assert(width % TOWER_HEAD_UNIT == 0 && width <= TOWER_MAX_HEAD_WIDTH);
    if (gpu->pass.all.capacity == 0) {
        return;
    }
    if (width <= 64) {
        launch_width<64>(gpu, *op, width);
    } else if (width <= 80) {
        launch_width<80>(gpu, *op, width);
    } else {
        launch_width<TOWER_MAX_HEAD_WIDTH>(gpu, *op, width);
    }
}
