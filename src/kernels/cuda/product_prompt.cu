/* The product for prompt rows, on any GPU. They are many, so the time is that of the tensor cores.
 *
 * A block of four warps takes a group of 64 rows, less its empty blocks of 16. Each warp has bands
 * of its own, four of FP4 or else two, which go straight to its registers one tile ahead of
 * their use, and each widened fragment serves eight MMAs. The rows' activations pass through a ring
 * of stages in shared memory. A sum runs over all the columns in order, with no split. */
#include "kernels/cuda/feeder.cuh"

namespace
{

constexpr int STAGES = 4;

struct Shared {
    InputTile<PROMPT_GROUP> stages[STAGES];
    int rows[PROMPT_GROUP];
};

template <int BANDS>
using Sums = float[BANDS][PROMPT_GROUP / MMA_ROWS][4];

template <int BANDS>
__device__ int my_first_band()
{
    return (blockIdx.x * FED_WARPS + warp_index()) * BANDS;
}

template <Layout LAYOUT, int BANDS, int ROWS>
__device__ void multiply_group(Sums<BANDS> &sums, const Product &product, int expert,
                               Shared &shared)
{
    const Weights &weights = product.weights;
    int tiles = weights.band_tiles;
    int first_band = my_first_band<BANDS>();
    Feeder<ROWS> feeder(product, shared.rows);
    auto feed = [&](int tile) {
        if (tile < tiles) {
            feeder.fetch(shared.stages[tile % STAGES], tile);
        }
        commit_copies();
    };
    for (int tile = 0; tile < STAGES - 1; tile++) {
        feed(tile);
    }
    const char *bands[BANDS] = {};
    BandScales<LAYOUT> scales[BANDS];
    Tile<LAYOUT> next[BANDS];
    auto load = [&](int band, unsigned tile) {
        const char *bytes = bands[band] + tile_offset(LAYOUT, tile);
        scales[band].load(bytes, tile % RUN_TILES);
        next[band].load(bytes);
    };
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
        bands[band] = band_at(weights, expert, min(first_band + band, weights.bands - 1));
        scales[band].open(bands[band] + weights.band_bytes, weights.spares);
        load(band, 0);
    }

    for (int tile = 0; tile < tiles; tile++) {
        Tile<LAYOUT> current[BANDS];
#pragma unroll
        for (int band = 0; band < BANDS; band++) {
            current[band] = next[band];
            scales[band].give(current[band], tile % RUN_TILES);
            load(band, min(tile + 1, tiles - 1));
        }
        await_copies<STAGES - 2>();
        feed(tile + STAGES - 1);
        multiply_tile<ROWS / MMA_ROWS>(sums, current, shared.stages[tile % STAGES]);
    }
}

template <Layout LAYOUT, int BANDS>
__global__ void __launch_bounds__(FED_THREADS, 2)
    prompt_kernel(const __grid_constant__ Product product)
{
    __shared__ Shared shared;
    wait_for_input();
    int expert = group_expert(product, blockIdx.y, PROMPT_GROUP);
    int count = list_rows(product, blockIdx.y, shared.rows);
    if (expert == NO_EXPERT) {
        return;
    }
    Sums<BANDS> sums = {};
    with_rows_rounded<PROMPT_ROW_UNIT, PROMPT_GROUP>(count, [&](auto rounded) {
        multiply_group<LAYOUT, BANDS, rounded.value>(sums, product, expert, shared);
    });
    Finish finishes[BANDS];
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
        finishes[band] = load_finish(product, expert, my_first_band<BANDS>() + band);
    }
    store_bands(product, finishes, shared.rows, sums);
}

} // namespace

void multiply_prompt(CudaDevice *gpu, const Product &product)
{
    AllLayouts::with(product.weights.layout, [&](auto layout) {
        constexpr Layout LAYOUT = decltype(layout)::value;
        constexpr int BANDS = holds_fp4(LAYOUT) ? 4 : 2;
        dim3 blocks(DIVIDE_UP(product.weights.bands, FED_WARPS * BANDS),
                    group_count(product, PROMPT_GROUP));
        launch(gpu, prompt_kernel<LAYOUT, BANDS>, {blocks, FED_THREADS, 0}, product);
    });
}
