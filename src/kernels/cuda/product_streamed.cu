/* The product for generated rows, when there are blocks enough to fill the GPU without splitting a
 * band among warps: routed experts, and large batches.
 *
 * A block of four warps takes a group of rows, and each warp has bands of its own. Weights and
 * activations pass through a ring of stages in shared memory, which keeps far more bytes in flight
 * than registers could. A warp does the splits of product_split.cu one after another and adds them
 * in the same order, so the two kernels give the same bits. */
#include "kernels/cuda/barrier.cuh"
#include "kernels/cuda/feeder.cuh"

namespace
{

template <Layout LAYOUT_, int GROUP_, int BANDS_, int TILES_, int STAGES_>
struct Tiling {
    static constexpr Layout LAYOUT = LAYOUT_;
    static constexpr int GROUP = GROUP_;
    static constexpr int BANDS = BANDS_; /* a warp */
    static constexpr int TILES = TILES_; /* a stage */
    static constexpr int STAGES = STAGES_;
    static constexpr int BYTES = tiles_bytes(LAYOUT, TILES); /* of a band in a stage */
    /* Such runs keep their place in a line, which takes room. The others nearly always start one.
     */
    static constexpr bool SKEWS = TILES > 1 && BYTES % LINE_BYTES != 0;
    static constexpr int ROOM = SKEWS ? ROUND_UP(BYTES + LINE_BYTES - 16, LINE_BYTES) : BYTES;
    static constexpr int RESIDENT = GROUP == 8                  ? 5
                                    : GROUP == 16 || BANDS == 1 ? 4
                                    : GROUP == 32               ? 3
                                                  : 2; /* blocks on a multiprocessor */
    static_assert(!is_compressed(LAYOUT) || TILES == RUN_TILES);

    struct Stage {
        InputTile<GROUP> inputs[TILES];
        char weights[FED_WARPS][BANDS][ROOM];
    };
};

template <typename T>
struct Stream {
    typename T::Stage *stages;
    const char *bands[T::BANDS];
    BandScales<T::LAYOUT> scales[T::BANDS];
    int tiles;

    __device__ typename T::Stage &stage(unsigned round) const
    {
        return stages[round % T::STAGES];
    }

    __device__ int skew(int band, int round) const
    {
        auto start = static_cast<unsigned>(reinterpret_cast<uintptr_t>(bands[band]));
        return T::SKEWS ? (start + round * T::BYTES) % LINE_BYTES : 0;
    }

    __device__ void fetch_weights(int round) const
    {
        int left = tiles_bytes(T::LAYOUT, tiles) - round * T::BYTES;
#pragma unroll
        for (int band = 0; band < T::BANDS; band++) {
            copy_lines<T::ROOM>(stage(round).weights[warp_index()][band],
                                bands[band] + (round * T::BYTES - skew(band, round)),
                                skew(band, round), min(left, T::BYTES));
        }
    }

    /* All the loads come first, so that they wait together. */
    __device__ void read_tiles(Tile<T::LAYOUT> (&weights)[T::BANDS], int round, int place)
    {
#pragma unroll
        for (int band = 0; band < T::BANDS; band++) {
            const char *tile = stage(round).weights[warp_index()][band] + skew(band, round) +
                               tile_offset(T::LAYOUT, place);
            scales[band].load(tile, place);
            weights[band].load_shared(tile);
        }
#pragma unroll
        for (int band = 0; band < T::BANDS; band++) {
            scales[band].give(weights[band], place);
        }
    }

    template <int ROWS>
    __device__ void fetch_inputs(const Feeder<ROWS> &feeder, int round) const
    {
        int first = round * T::TILES;
        if (first + T::TILES <= tiles) {
#pragma unroll
            for (int i = 0; i < T::TILES; i++) {
                feeder.fetch(stage(round).inputs[i], first + i);
            }
        } else {
#pragma unroll 1
            for (int i = 0; first + i < tiles; i++) {
                feeder.fetch(stage(round).inputs[i], first + i);
            }
        }
        commit_copies();
    }
};

template <int BANDS, int COLUMNS>
__device__ void add_split(float (&totals)[BANDS][COLUMNS][4], float (&sums)[BANDS][COLUMNS][4])
{
#pragma unroll
    for (int i = 0; i < BANDS * COLUMNS * 4; i++) {
        float &sum = sums[i / 4 / COLUMNS][i / 4 % COLUMNS][i % 4];
        totals[i / 4 / COLUMNS][i / 4 % COLUMNS][i % 4] += sum;
        sum = 0.0F;
    }
}

/* Once the first stages' weights have been asked for. */
template <typename T, int COLUMNS>
__device__ void run_stream(const Product &product, Stream<T> &stream, const int *rows,
                           const Finish (&finishes)[T::BANDS])
{
    Feeder<COLUMNS * MMA_ROWS> feeder(product, rows);
#pragma unroll
    for (int round = 0; round < T::STAGES - 1; round++) {
        stream.fetch_inputs(feeder, round);
    }
    float totals[T::BANDS][COLUMNS][4] = {};
    float sums[T::BANDS][COLUMNS][4] = {};
    int split_tiles = tiles_a_split(product.weights);
    int split_end = min(split_tiles, stream.tiles);
#pragma unroll 1
    for (int round = 0; round * T::TILES < stream.tiles; round++) {
        await_copies<T::STAGES - 2>();
        stream.fetch_weights(round + T::STAGES - 1);
        stream.fetch_inputs(feeder, round + T::STAGES - 1);
        auto &stage = stream.stage(round);
#pragma unroll
        for (int i = 0; i < T::TILES && round * T::TILES + i < stream.tiles; i++) {
            Tile<T::LAYOUT> weights[T::BANDS];
            stream.read_tiles(weights, round, i);
            multiply_tile(sums, weights, stage.inputs[i]);
            if (round * T::TILES + i + 1 == split_end) {
                add_split(totals, sums);
                split_end = min(split_end + split_tiles, stream.tiles);
            }
        }
    }
    store_bands(product, finishes, rows, totals);
}

/* Blocks that read the same weights run together. With experts, those of one group do. */
template <typename T>
__global__ void __launch_bounds__(FED_THREADS, T::RESIDENT)
    streamed_kernel(const __grid_constant__ Product product)
{
    extern __shared__ __align__(LINE_BYTES) uint4 shared_memory[];
    __shared__ int rows[T::GROUP];
    const Weights &weights = product.weights;
    int group = is_routed(product) ? blockIdx.y : blockIdx.x;
    int band_block = is_routed(product) ? blockIdx.x : blockIdx.y;
    int first_band = (band_block * FED_WARPS + warp_index()) * T::BANDS;
    if (product.groups_are_new) {
        wait_for_input();
    }
    int expert = group_expert(product, group, T::GROUP);
    int count = list_rows(product, group, rows);
    if (expert == NO_EXPERT) {
        wait_for_input();
        return;
    }

    Stream<T> stream = {reinterpret_cast<typename T::Stage *>(shared_memory)};
    stream.tiles = weights.band_tiles;
    Finish finishes[T::BANDS];
#pragma unroll
    for (int band = 0; band < T::BANDS; band++) {
        stream.bands[band] = band_at(weights, expert, min(first_band + band, weights.bands - 1));
        stream.scales[band].open(stream.bands[band] + weights.band_bytes, weights.spares);
        finishes[band] = load_finish(product, expert, first_band + band);
    }
#pragma unroll
    for (int round = 0; round < T::STAGES - 1; round++) {
        stream.fetch_weights(round);
    }
    wait_for_input();
    constexpr int UNIT = T::GROUP <= 32 ? MMA_ROWS : T::GROUP;
    with_rows_rounded<UNIT, T::GROUP>(count, [&](auto rounded) {
        run_stream<T, decltype(rounded)::value / MMA_ROWS>(product, stream, rows, finishes);
    });
}

template <typename T>
void launch_tiling(CudaDevice *gpu, const Product &product)
{
    unsigned band_blocks = DIVIDE_UP(product.weights.bands, FED_WARPS * T::BANDS);
    unsigned groups = group_count(product, T::GROUP);
    dim3 blocks = is_routed(product) ? dim3(band_blocks, groups) : dim3(groups, band_blocks);
    launch(gpu, streamed_kernel<T>, {blocks, FED_THREADS, T::STAGES * sizeof(typename T::Stage)},
           product);
}

/* So that a stage has about 2 KB of each band. */
constexpr int stage_tiles(Layout layout)
{
    return DIVIDE_UP(tile_bytes(LAYOUT_BF16), tile_bytes(layout));
}

template <Layout LAYOUT>
void launch_routed(CudaDevice *gpu, const Product &product)
{
    constexpr int TILES = stage_tiles(LAYOUT);
    if (product.groups.size == 8) {
        launch_tiling<Tiling<LAYOUT, 8, 2, TILES, 2>>(gpu, product);
    } else if (product.groups.size == 16) {
        launch_tiling<Tiling<LAYOUT, 16, 2, TILES, 2>>(gpu, product);
    } else if constexpr (holds_fp4(LAYOUT)) {
        launch_tiling<Tiling<LAYOUT, 32, 1, TILES, 2>>(gpu, product);
    } else {
        launch_tiling<Tiling<LAYOUT, 32, 2, TILES, 3>>(gpu, product);
    }
}

template <Layout LAYOUT>
void launch_dense(CudaDevice *gpu, const Product &product)
{
    constexpr bool IS_FP4 = holds_fp4(LAYOUT);
    int large_blocks = group_count(product, 64) * DIVIDE_UP(product.weights.bands, 8);
    if (product.rows.capacity > 32 && large_blocks >= 2 * gpu->multiprocessors) {
        launch_tiling<Tiling<LAYOUT, 64, 2, 1, IS_FP4 ? 4 : 3>>(gpu, product);
    } else {
        launch_tiling<Tiling<LAYOUT, 32, IS_FP4 ? 1 : 2, stage_tiles(LAYOUT), 3>>(gpu, product);
    }
}

} // namespace

bool streaming_pays(const CudaDevice *gpu, const Product &product)
{
    int blocks = group_count(product, 32) * DIVIDE_UP(product.weights.bands, 2 * FED_WARPS);
    return is_routed(product) || (product.rows.capacity > 16 && 2 * blocks >= gpu->multiprocessors);
}

void multiply_streamed(CudaDevice *gpu, const Product &product)
{
    if (is_routed(product)) {
        AllLayouts::with(product.weights.layout,
                         [&](auto layout) { launch_routed<layout.value>(gpu, product); });
    } else {
        DenseLayouts::with(product.weights.layout,
                           [&](auto layout) { launch_dense<layout.value>(gpu, product); });
    }
}
