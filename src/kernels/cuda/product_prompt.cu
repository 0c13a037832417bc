/* The product for prompt rows, on any GPU. They are many, so the time is that of the tensor cores.
 *
 * A block of four warps takes a group of 64 rows, less its empty blocks of 16. Each warp has bands
 * of its own, four of FP4 or else two, which go straight to its registers one tile ahead of
 * their use, and each widened fragment serves eight MMAs. The rows' activations pass through a ring
 * of stages in shared memory. A sum runs over all the columns in order, with no split.
 *
 * L2 cannot deliver wider weights as fast as 64 rows use them up, so a large dense matrix of those
 * takes groups of 128.
 *
 * With rows of 8 or 4 bits (see narrow.cuh), a stage is two tiles. */
#include "kernels/cuda/feeder.cuh"
#include "kernels/cuda/narrow_mma.cuh"

namespace
{

constexpr int NARROW_ROW_UNIT = 32;
constexpr int TALL_GROUP = 2 * PROMPT_GROUP;

/* Two blocks fit on any card's multiprocessor. */
template <int GROUP>
struct Shared {
    static constexpr int STAGES = GROUP == TALL_GROUP ? 3 : 4;
    InputTile<GROUP> stages[STAGES];
    int rows[GROUP];
};

template <int BANDS, int GROUP>
using Sums = float[BANDS][GROUP / MMA_ROWS][4];

template <int BANDS>
__device__ int my_first_band()
{
    return (blockIdx.x * FED_WARPS + warp_index()) * BANDS;
}

template <Layout LAYOUT, int BITS, int BANDS, int ROWS, int GROUP>
__device__ void multiply_group(Sums<BANDS, GROUP> &sums, const Product &product, int expert,
                               Shared<GROUP> &shared, const E4m3Widener<LAYOUT> &widener)
{
    constexpr int STAGES = Shared<GROUP>::STAGES;
    constexpr int TILES = stage_tiles(BITS);
    const Weights &weights = product.weights;
    int tiles = weights.band_tiles;
    int first_band = my_first_band<BANDS>();
    Feeder<ROWS, BITS> feeder(product, shared.rows);
    auto feed = [&](int stage) {
        if (stage * TILES < tiles) {
            feeder.fetch(shared.stages[stage % STAGES], stage);
        }
        commit_copies();
    };
    for (int stage = 0; stage < STAGES - 1; stage++) {
        feed(stage);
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
        if (tile % TILES == 0) {
            await_copies<STAGES - 2>();
            feed(tile / TILES + STAGES - 1);
        }
        auto &inputs = shared.stages[tile / TILES % STAGES];
        auto narrow_inputs = [&](int column) { return inputs(column, tile % TILES); };
        if constexpr (BITS == 16) {
            multiply_tile<ROWS / MMA_ROWS>(sums, current, inputs);
        } else if constexpr (BITS == 8) {
            multiply_e4m3<ROWS / MMA_ROWS>(sums, current, widener, narrow_inputs);
        } else {
            multiply_nvfp4<ROWS / MMA_ROWS>(sums, current, narrow_inputs);
        }
    }
}

template <Layout LAYOUT, int BITS, int BANDS, int GROUP>
__global__ void __launch_bounds__(FED_THREADS, 2)
    prompt_kernel(const __grid_constant__ Product product)
{
    extern __shared__ uint4 shared_memory[];
    auto &shared = *reinterpret_cast<Shared<GROUP> *>(shared_memory);
    E4m3Widener<LAYOUT> widener = {};
    if constexpr (BITS == 8) {
        __shared__ MagnitudeTable table;
        table.fill(LAYOUT);
        widener.table = &table;
    }
    wait_for_input();
    int expert = group_expert(product, blockIdx.y, GROUP);
    int count = list_rows(product, blockIdx.y, shared.rows);
    if (expert == NO_EXPERT) {
        return;
    }
    if (BITS == 8) {
        widener.open(product.weights, expert);
    }
    Sums<BANDS, GROUP> sums = {};
    constexpr int ROW_UNIT = BITS == 16 ? PROMPT_ROW_UNIT : NARROW_ROW_UNIT;
    with_rows_rounded<GROUP == TALL_GROUP ? GROUP : ROW_UNIT, GROUP>(count, [&](auto rounded) {
        multiply_group<LAYOUT, BITS, BANDS, rounded.value, GROUP>(sums, product, expert, shared,
                                                                  widener);
    });
    if constexpr (BITS < 16) {
        float of_weights = BITS == 8 ? widener.factor() : 1 / WIDENED_FACTOR;
        scale_sums(sums, [&](int member) {
            int row = shared.rows[member];
            return row == NO_ROW ? 0
                                 : product.input_factors[input_index(product, row)] * of_weights;
        });
    }
    Finish finishes[BANDS];
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
        finishes[band] = load_finish(product, expert, my_first_band<BANDS>() + band);
    }
    store_bands(product, finishes, shared.rows, sums);
}

template <Layout LAYOUT, int BITS, int BANDS, int GROUP>
void launch_tiling(CudaDevice *gpu, const Product &product)
{
    dim3 blocks(DIVIDE_UP(product.weights.bands, FED_WARPS * BANDS), group_count(product, GROUP));
    launch(gpu, prompt_kernel<LAYOUT, BITS, BANDS, GROUP>,
           {blocks, FED_THREADS, sizeof(Shared<GROUP>)}, product);
}

bool tall_groups_pay(const CudaDevice *gpu, const Product &product)
{
    int blocks = group_count(product, TALL_GROUP) * DIVIDE_UP(product.weights.bands, 2 * FED_WARPS);
    return !is_routed(product) && product.rows.capacity > PROMPT_GROUP &&
           blocks >= 2 * gpu->multiprocessors;
}

} // namespace

void multiply_prompt(CudaDevice *gpu, const Product &product)
{
    with_operands<true>(product, [&](auto layout, auto bits) {
        constexpr Layout LAYOUT = decltype(layout)::value;
        if constexpr (holds_fp4(LAYOUT)) {
            launch_tiling<LAYOUT, decltype(bits)::value, 4, PROMPT_GROUP>(gpu, product);
        } else if (tall_groups_pay(gpu, product)) {
            launch_tiling<LAYOUT, 16, 2, TALL_GROUP>(gpu, product);
        } else {
            launch_tiling<LAYOUT, 16, 2, PROMPT_GROUP>(gpu, product);
        }
    });
}
