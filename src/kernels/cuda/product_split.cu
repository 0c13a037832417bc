/* The product of a dense matrix with a few generated rows. Its time is that of reading the weights.
 *
 * A block takes one or two bands and a group of 8, 16 or 32 rows. Its warps split the columns, so
 * that even a small matrix has all of its bytes in flight at once, and their sums are added in warp
 * order. The split depends on the matrix's shape alone. Weights and activations both go straight to
 * registers (see tiles.cuh), a round of tiles at a time. The first round's weights are asked for
 * before the input is ready.
 *
 * Shared memory holds more bytes in flight than registers do. So where a large matrix's band fits
 * there, a group of 8 rows has it staged (see row_product.cuh). */
#include "kernels/cuda/row_product.cuh"
#include "kernels/cuda/shot.cuh"

namespace
{

/* BANDS bands times COLUMNS * 8 rows of the step, ROUND tiles at a time. */
template <Layout LAYOUT, int BANDS, int COLUMNS, int ROUND>
struct WarpProduct {
    static constexpr int BYTES = tile_bytes(LAYOUT);

    const char *bands[BANDS];     /* at this warp's first tile */
    const uint4 *inputs[COLUMNS]; /* likewise; NULL where the group has no row */
    int tiles;
    Tile<LAYOUT> weights[ROUND][BANDS];
    float sums[BANDS][COLUMNS][4];

    /* The first call also asks L2 for all the later rounds. */
    __device__ void load_weights(int first)
    {
#pragma unroll
        for (int band = 0; band < BANDS; band++) {
#pragma unroll
            for (int i = 0; i < ROUND; i++) {
                weights[i][band].load(bands[band] + min(first + i, tiles - 1) * BYTES);
            }
            int next = first + ROUND;
            if (first == 0 && next < tiles) {
                prefetch(bands[band] + next * BYTES, (tiles - next) * BYTES);
            }
        }
    }

    /* Past the warp's last tile the activations are zeros, and add nothing. */
    __device__ void multiply_round(int first)
    {
        uint4 values[ROUND][COLUMNS][2];
#pragma unroll
        for (int i = 0; i < ROUND; i++) {
#pragma unroll
            for (int column = 0; column < COLUMNS; column++) {
                bool present = inputs[column] && first + i < tiles;
                const uint4 *from = inputs[column] + (first + i) * (TILE_COLUMNS / 8);
                values[i][column][0] = present ? from[0] : uint4{};
                values[i][column][1] = present ? from[1] : uint4{};
            }
        }
        __syncwarp(); /* keeps the loads up here, where they wait together */
#pragma unroll
        for (int i = 0; i < ROUND; i++) {
            multiply_tile(sums, weights[i],
                          [&](int column, int half) { return values[i][column][half]; });
        }
    }

    /* Once the first round's weights have been asked for. */
    __device__ void finish()
    {
        multiply_round(0);
        for (int first = ROUND; first < tiles; first += ROUND) {
            load_weights(first);
            multiply_round(first);
        }
    }
};

/* One MMA's worth of the block's output, and all that storing it takes. */
struct Patch {
    Finish finish;
    int rows[2];
};

template <int BANDS, int COLUMNS>
__device__ Patch load_patch(const Product &product, int index)
{
    int member = index % COLUMNS * MMA_ROWS + 2 * quad_lane();
    Patch patch;
    patch.finish = load_finish(product, group_slice(product, blockIdx.x),
                               blockIdx.y * BANDS + index / COLUMNS);
    patch.rows[0] = group_row(product, blockIdx.x, COLUMNS * MMA_ROWS, member);
    patch.rows[1] = group_row(product, blockIdx.x, COLUMNS * MMA_ROWS, member + 1);
    return patch;
}

/* `partials` has one for each lane, and the next split's lie `stride` further on. */
__device__ void add_splits(float2 (&sums)[2], const float4 *partials, int stride)
{
#pragma unroll 4
    for (int split = 0; split < blockDim.x / WARP; split++) {
        float4 partial = partials[split * stride + lane_index()];
        sums[0] = make_float2(sums[0].x + partial.x, sums[0].y + partial.z);
        sums[1] = make_float2(sums[1].x + partial.y, sums[1].y + partial.w);
    }
}

__device__ void store_patch(const Product &product, const Patch &patch, const float4 *partials,
                            int stride)
{
    float2 sums[2] = {};
    add_splits(sums, partials, stride);
    store_sums(product, patch.finish, patch.rows, sums);
}

__device__ void await_input(const Product &product)
{
    if (product.alongside) {
        go_alongside();
    } else {
        wait_for_input();
    }
}

/* The grid is (groups, blocks of bands), so blocks that read the same weights run together. One
 * that SUMS has one row, and takes the shot. */
template <Layout LAYOUT, int BANDS, int COLUMNS, int ROUND, int REGISTERS, bool SUMS>
__global__ void __maxnreg__(REGISTERS)
    split_kernel(const __grid_constant__ Shot shot, const __grid_constant__ Product product,
                 int split_tiles)
{
    constexpr int GROUP = COLUMNS * MMA_ROWS;
    constexpr int PATCHES = BANDS * COLUMNS;
    extern __shared__ float4 partials[];
    const Weights &weights = product.weights;
    int first_tile = warp_index() * split_tiles;

    int rows[COLUMNS];
#pragma unroll
    for (int column = 0; column < COLUMNS; column++) {
        rows[column] = group_row(product, blockIdx.x, GROUP, column * MMA_ROWS + quad_index());
    }
    if (group_expert(product, blockIdx.x, GROUP) == NO_EXPERT) {
        wait_for_input();
        return;
    }

    WarpProduct<LAYOUT, BANDS, COLUMNS, ROUND> warp = {};
    warp.tiles = min(split_tiles, weights.band_tiles - first_tile);
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
        int clamped = min(static_cast<int>(blockIdx.y) * BANDS + band, weights.bands - 1);
        warp.bands[band] = band_at(weights, group_slice(product, blockIdx.x), clamped) +
                           tile_offset(LAYOUT, first_tile);
    }
    warp.load_weights(0);
#pragma unroll
    for (int column = 0; column < COLUMNS; column++) {
        const Bf16 *input = input_row(product, rows[column]) + first_tile * TILE_COLUMNS +
                            quad_lane() * LANE_COLUMNS;
        warp.inputs[column] =
            rows[column] != NO_ROW ? reinterpret_cast<const uint4 *>(input) : NULL;
    }
    Patch patch = load_patch<BANDS, COLUMNS>(product, warp_index() % PATCHES);
    TermPair term(shot, patch.finish.column, SUMS && warp_index() == 0 && quad_lane() == 0);
    await_input(product);

    term.pairs.claim(shot);
    warp.finish();
#pragma unroll
    for (int index = 0; index < PATCHES; index++) {
        const float *sum = warp.sums[index / COLUMNS][index % COLUMNS];
        partials[(warp_index() * PATCHES + index) * WARP + lane_index()] =
            make_float4(sum[0], sum[1], sum[2], sum[3]);
    }
    __syncthreads();
    if (term.is_due()) {
        float2 sums[2] = {};
        add_splits(sums, partials, WARP);
        term.sum(shot, finish_sums(patch.finish, sums[0]));
    }
    if (SUMS) {
        return;
    }
    for (int index = warp_index(); index < PATCHES; index += blockDim.x / WARP) {
        if (index != warp_index()) {
            patch = load_patch<BANDS, COLUMNS>(product, index);
        }
        store_patch(product, patch, partials + index * WARP, PATCHES * WARP);
    }
    if (product.alongside) {
        end_alongside();
    }
}

/* On the same grid. A warp's sums take the place of its weights. Bands of FP4 are small, so more
 * blocks must fit. */
template <Layout LAYOUT>
__global__ void __maxnreg__(holds_fp4(LAYOUT) ? 40 : 64)
    staged_kernel(const __grid_constant__ Product product, const __grid_constant__ Pieces pieces)
{
    __shared__ RowProduct::Shared shared;
    if (group_expert(product, blockIdx.x, MMA_ROWS) == NO_EXPERT) {
        wait_for_input();
        return;
    }
    RowProduct block(pieces, shared);
    if (warp_index() == 0) {
        block.fetch(band_at(product.weights, group_slice(product, blockIdx.x), blockIdx.y));
    }
    int row = group_row(product, blockIdx.x, MMA_ROWS, quad_index());
    __syncthreads();
    __shared__ Patch patches[WARP]; /* registers are short */
    if (warp_index() == 0) {
        patches[lane_index()] = load_patch<1, 1>(product, 0);
    }
    await_input(product);

    const Bf16 *input = row != NO_ROW ? input_row(product, row) : nullptr;
    constexpr int ROUND = holds_fp4(LAYOUT) ? 2 : SPLIT_TILES;
    float4 sums = block.sum_rows<LAYOUT, ROUND>({pieces, 0, warp_index()}, input);
    auto *partials = reinterpret_cast<float4 *>(block.weights);
    int stride = pieces.split_tiles * tile_bytes(LAYOUT) / sizeof(float4);
    __syncwarp();
    partials[warp_index() * stride + lane_index()] = sums;
    __syncthreads();
    if (warp_index() == 0) {
        store_patch(product, patches[lane_index()], partials, stride);
    }
    if (product.alongside) {
        end_alongside();
    }
}

template <Layout LAYOUT, int BANDS, int COLUMNS, int ROUND, int REGISTERS>
void launch_tiling(CudaDevice *gpu, const Product &product)
{
    int split_tiles = tiles_a_split(product.weights);
    int splits = DIVIDE_UP(product.weights.band_tiles, split_tiles);
    Grid grid;
    grid.blocks =
        dim3(group_count(product, COLUMNS * MMA_ROWS), DIVIDE_UP(product.weights.bands, BANDS));
    grid.threads = splits * WARP;
    grid.shared_bytes = sizeof(float4) * splits * BANDS * COLUMNS * WARP;
    auto *kernel = split_kernel<LAYOUT, BANDS, COLUMNS, ROUND, REGISTERS, false>;
    if constexpr (BANDS * COLUMNS == 1) {
        ShotKernels(kernel, split_kernel<LAYOUT, BANDS, COLUMNS, ROUND, REGISTERS, true>)
            .launch_for_term(gpu, grid, product.output, product, split_tiles);
    } else {
        launch(gpu, kernel, grid, Shot{}, product, split_tiles);
    }
}

bool staging_pays(const CudaDevice *gpu, const Product &product, const Pieces &pieces)
{
    int blocks = group_count(product, MMA_ROWS) * product.weights.bands;
    int least = holds_fp4(pieces.layout) ? 16 * gpu->multiprocessors : gpu->multiprocessors / 2;
    return product.rows.capacity <= MMA_ROWS && blocks >= least && pieces_fit(pieces, 0);
}

template <Layout LAYOUT>
void launch_layout(CudaDevice *gpu, const Product &product)
{
    const Weights &weights = product.weights;
    Pieces pieces = plan_pieces(gpu, weights, 1, weights.band_tiles);
    int group = generated_group_size(product.rows.capacity);
    if (staging_pays(gpu, product, pieces)) {
        Grid grid = {dim3(group_count(product, MMA_ROWS), weights.bands), pieces.splits * WARP,
                     static_cast<size_t>(pieces_bytes(pieces))};
        launch(gpu, staged_kernel<LAYOUT>, grid, product, pieces);
    } else if (group == MMA_ROWS && weights.band_tiles > 3 * MAX_SPLITS) {
        /* Two of the largest blocks fit on a multiprocessor. */
        launch_tiling<LAYOUT, 1, 1, holds_fp4(LAYOUT) ? 2 : 1, 64>(gpu, product);
    } else if (group == MMA_ROWS && LAYOUT == LAYOUT_BF16 && weights.bands > gpu->multiprocessors) {
        /* With 128 registers, some of the blocks would ask for their weights late. */
        launch_tiling<LAYOUT_BF16, 1, 1, 2, 80>(gpu, product);
    } else if (group == MMA_ROWS) {
        /* With 80 registers, a small matrix's blocks are all resident at once. */
        launch_tiling<LAYOUT, 1, 1, 4, holds_fp4(LAYOUT) ? 80 : 128>(gpu, product);
    } else if (group == 2 * MMA_ROWS) {
        launch_tiling<LAYOUT, 2, 2, holds_fp4(LAYOUT) ? 2 : 1, 128>(gpu, product);
    } else {
        launch_tiling<LAYOUT, 2, 4, 1, 128>(gpu, product);
    }
}

} // namespace

void multiply_split(CudaDevice *gpu, const Product &product)
{
    DenseLayouts::with(product.weights.layout,
                       [&](auto layout) { launch_layout<decltype(layout)::value>(gpu, product); });
}
