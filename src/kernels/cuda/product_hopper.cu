/* The product for prompt rows on Hopper (see hopper.cuh).
 *
 * One block stays on each multiprocessor, and takes patches of 16 bands by 128 rows in turn. A
 * stage is one tile of columns: the bands' tiles as they lie in memory, and the rows' activations.
 * Each consuming warp widens two bands into registers, as wgmma's A operand. It widens one while
 * the other's MMAs run, and those are only as wide as the group's blocks of 16 rows that are not
 * empty. A sum runs over all the columns in order, with no split.
 *
 * A multiprocessor issues barely enough instructions to keep its tensor cores busy, so the copies
 * count too. Rows in panels (see product.cuh) are copied 16 bytes at a time. Others are copied a
 * pair at a time, each to its place, which is slower. */
#include <utility>

#include "kernels/cuda/hopper.cuh"
#include "kernels/cuda/product.cuh"

namespace
{

constexpr int WARP_BANDS = 2;
constexpr int BLOCK_BANDS = WARP_BANDS * CONSUMERS * WARPGROUP / WARP;
constexpr int COLUMNS = HOPPER_GROUP / MMA_ROWS;
constexpr int PAIRS = TILE_COLUMNS / 2;

template <Layout LAYOUT>
struct Shared {
    static constexpr int STAGES = holds_fp4(LAYOUT) ? 8 : LAYOUT == LAYOUT_BF16 ? 4 : 6;
    uint32_t activations[STAGES][HOPPER_GROUP][PAIRS];
    char weights[STAGES][BLOCK_BANDS][tiles_bytes(LAYOUT, 1)];
    int rows[CONSUMERS * WARPGROUP / WARP][HOPPER_GROUP]; /* a copy for each consuming warp */
    Ring<STAGES> ring;
};

struct Patch {
    int group;
    int first_band;
    int expert; /* NO_EXPERT past the last patch */
};

/* The patches that run together share a few groups' rows. */
__device__ Patch find_patch(const Product &product, int groups, int index)
{
    int band_blocks = DIVIDE_UP(product.weights.bands, BLOCK_BANDS);
    Patch patch = {index / band_blocks, index % band_blocks * BLOCK_BANDS, NO_EXPERT};
    if (patch.group < groups) {
        patch.expert = group_expert(product, patch.group, HOPPER_GROUP);
    }
    return patch;
}

/* Starts copying the pairs at from[offset]. The compiler would spend six instructions on the two
 * addresses, and the producer could not keep up. */
#define COPY_PAIRS(cache, bytes)                                                       \
    asm volatile("{\n"                                                                 \
                 ".reg .u64 address;\n"                                                \
                 "mad.wide.u32 address, %2, 4, %1;\n"                                  \
                 "cp.async." cache ".shared.global [%0 + %3], [address], " bytes ";\n" \
                 "}" ::"r"(to),                                                        \
                 "l"(from), "r"(offset), "n"(TO_OFFSET)                                \
                 : "memory")

template <int COUNT, int TO_OFFSET>
__device__ void copy_pairs(uint32_t to, const uint32_t *from, uint32_t offset)
{
    if constexpr (COUNT == 4) {
        COPY_PAIRS("cg", "16");
    } else {
        COPY_PAIRS("ca", "4");
    }
}

/* A lane's part in copying its warp's 32 rows. The warp takes ROWS of them at a time, and so a lane
 * as many pairs. Chunks of 16 bytes trade places by the row, as wgmma expects. */
template <int ROWS>
struct RowCopier {
    static constexpr int LANES = WARP / ROWS; /* of a row */
    static constexpr int PASSES = WARP / ROWS;
    uint32_t offsets[PASSES];

    /* Lane i says at which pair of the input row i starts. */
    __device__ explicit RowCopier(uint32_t start)
    {
#pragma unroll
        for (int i = 0; i < PASSES; i++) {
            offsets[i] = __shfl_sync(ALL_LANES, start, i * ROWS + lane_index() / LANES);
        }
    }

    template <int... PASS>
    __device__ void copy(uint32_t to, const uint32_t *from, std::integer_sequence<int, PASS...>)
    {
        (copy_pairs<ROWS, PASS * ROWS * PAIRS * 4>(to ^ PASS * ROWS % 8 * 16, from, offsets[PASS]),
         ...);
    }

    __device__ void copy(uint32_t (*rows)[PAIRS], const uint32_t *tile)
    {
        int row = lane_index() / LANES;
        int pair = lane_index() % LANES * ROWS;
        int place = ROWS == 1 ? panel_column(2 * pair) / 2 : pair;
        copy(shared_address(&rows[row][place ^ 4 * row]), tile + pair,
             std::make_integer_sequence<int, PASSES>());
    }
};

/* A warp copies 32 rows, and its first lanes ask for four bands' tiles. */
template <typename Copier, Layout LAYOUT>
__device__ void produce(const Product &product, int groups, Shared<LAYOUT> &shared)
{
    constexpr int STAGES = Shared<LAYOUT>::STAGES;
    constexpr int COPIERS = BLOCK_BANDS / (WARPGROUP / WARP);
    const Weights &weights = product.weights;
    int my_band = warp_index() * COPIERS + lane_index();
    unsigned filling = 0;
    for (int index = blockIdx.x;; index += gridDim.x) {
        Patch patch = find_patch(product, groups, index);
        int row = patch.group < groups ? group_row(product, patch.group, HOPPER_GROUP, threadIdx.x)
                                       : NO_ROW;
        if (patch.expert == NO_EXPERT) {
            break;
        }
        bool has_rows = __any_sync(ALL_LANES, row != NO_ROW);
        Copier copier(row == NO_ROW ? 0 : (input_row(product, row) - product.input) / 2);
        int band = min(patch.first_band + my_band, weights.bands - 1);
        const char *tiles = band_at(weights, patch.expert, band);

        for (int tile = 0; tile < weights.band_tiles; tile++, filling++) {
            shared.ring.await_empty(filling);
            if (lane_index() < COPIERS) {
                /* A stage has room for a header, which only a run's first tile brings. */
                int absent = tile % RUN_TILES == 0 ? 0 : header_bytes(LAYOUT);
                shared.ring.fill_in_bulk(
                    filling, shared.weights[filling % STAGES][my_band] + absent,
                    tiles + tiles_bytes(LAYOUT, tile), tiles_bytes(LAYOUT, 1) - absent);
            }
            if (has_rows) {
                copier.copy(&shared.activations[filling % STAGES][warp_index() * WARP],
                            reinterpret_cast<const uint32_t *>(product.input) + tile * PAIRS);
            }
            shared.ring.fill(filling);
        }
    }
    finish_copies();
}

using Sums = float[WARP_BANDS][COLUMNS][4];

__device__ int consuming_warp()
{
    return warp_index() - WARPGROUP / WARP;
}

template <Layout LAYOUT, int ROWS>
__device__ void multiply_patch(Sums &sums, int tiles, Shared<LAYOUT> &shared,
                               unsigned first_filling, BandScales<LAYOUT> (&scales)[WARP_BANDS])
{
    constexpr int STAGES = Shared<LAYOUT>::STAGES;
    uint4 fragments[WARP_BANDS][2][2];
#pragma unroll 1
    for (int tile = 0; tile < tiles; tile++) {
        unsigned filling = first_filling + tile;
        shared.ring.await_full(filling);
        uint64_t rows = describe_panel(shared.activations[filling % STAGES]);
#pragma unroll
        for (int band = 0; band < WARP_BANDS; band++) {
            const char *stage =
                shared.weights[filling % STAGES][consuming_warp() * WARP_BANDS + band];
            Tile<LAYOUT> weights =
                read_shared_tile(stage + header_bytes(LAYOUT), tile % RUN_TILES, scales[band]);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                weights.widen(half, fragments[band][half]);
                pin_registers(fragments[band][half]);
            }
            wgmma_begin();
#pragma unroll
            for (int step = 0; step < 4; step++) {
                wgmma_wide<ROWS>(sums[band], fragments[band][step / 2][step % 2], rows + 2 * step);
            }
            wgmma_commit();
            /* With this overlap in every width, the assembler finds too few registers. */
            if (ROWS == HOPPER_GROUP) {
                wgmma_await<1>();
            } else if (band == WARP_BANDS - 1) {
                wgmma_await<0>();
            }
            if (band == 0 && tile > 0) {
                shared.ring.release(filling - 1);
            }
        }
    }
    wgmma_await<0>();
    pin_registers(sums[0]);
    pin_registers(sums[1]);
    shared.ring.release(first_filling + tiles - 1);
}

/* Calls store(row, band, finished sums) for each of a lane's rows. */
template <typename Store>
__device__ void for_each_sum(const Sums &sums, const Finish (&finishes)[WARP_BANDS],
                             const int *rows, Store store)
{
#pragma unroll
    for (int i = 0; i < 2 * COLUMNS; i++) {
        if (i % 8 == 0 && rows[4 * i] == NO_ROW) {
            break;
        }
        int row = rows[summed_member(i)];
#pragma unroll
        for (int band = 0; band < WARP_BANDS; band++) {
            const float *sum = sums[band][i / 2];
            store(row, band, finish_sums(finishes[band], {sum[i % 2], sum[2 + i % 2]}));
        }
    }
}

/* As store_sums() does, but with one address for both bands. An addition is left to L2, so that no
 * load is waited for. Each output gets one, so their order cannot matter. */
__device__ void store_patch(const Product &product, const Sums &sums,
                            const Finish (&finishes)[WARP_BANDS], const int *rows)
{
    int width = product.weights.output_width;
    int column = finishes[0].column;
    const bool inside[WARP_BANDS] = {column < width, finishes[1].column < width};
    auto for_each = [&](auto store) {
        for_each_sum(sums, finishes, rows, [&](int row, int band, float2 sum) {
            if (row != NO_ROW && inside[band]) {
                store(row, band, sum);
            }
        });
    };
    if (product.weights.gated) {
        int place = product.output_in_panels ? panel_column(column) : column;
        int step = product.output_in_panels ? panel_column(BAND_ROWS / 2) : BAND_ROWS / 2;
        for_each([&](int row, int band, float2 sum) {
            output_at<Bf16>(product, row, place)[band * step] = gate_pair(sum);
        });
    } else if (width % 2 != 0) {
        for_each([&](int row, int band, float2 sum) {
            store_unaligned(product, row, column + band * BAND_ROWS, sum.x);
            store_unaligned(product, row, column + band * BAND_ROWS + 1, sum.y);
        });
    } else if (product.output.rows.format == FORMAT_BF16) {
        for_each([&](int row, int band, float2 sum) {
            Bf16 *to = output_at<Bf16>(product, row, column) + band * BAND_ROWS;
            *reinterpret_cast<uint32_t *>(to) = pack_pair(sum.x, sum.y);
        });
    } else if (product.output.add) {
        for_each([&](int row, int band, float2 sum) {
            add_in_memory(output_at<float>(product, row, column) + band * BAND_ROWS, sum);
        });
    } else {
        for_each([&](int row, int band, float2 sum) {
            float *to = output_at<float>(product, row, column) + band * BAND_ROWS;
            *reinterpret_cast<float2 *>(to) = sum;
        });
    }
}

/* A lane's four of a group's rows. */
__device__ int4 load_rows(const Product &product, int groups, int group)
{
    auto row = [&](int i) {
        return group < groups ? group_row(product, group, HOPPER_GROUP, 4 * lane_index() + i)
                              : NO_ROW;
    };
    return make_int4(row(0), row(1), row(2), row(3));
}

template <Layout LAYOUT>
__device__ void open_scales(const Weights &weights, const Patch &patch,
                            BandScales<LAYOUT> (&scales)[WARP_BANDS])
{
#pragma unroll
    for (int i = 0; i < WARP_BANDS; i++) {
        int after = min(patch.first_band + consuming_warp() * WARP_BANDS + i + 1, weights.bands);
        scales[i].open(band_at(weights, max(patch.expert, 0), after), weights.spares);
    }
}

/* All that a patch needs from global memory is asked for while the one before it runs. */
template <Layout LAYOUT>
__device__ void consume(const Product &product, int groups, Shared<LAYOUT> &shared)
{
    int tiles = product.weights.band_tiles;
    int *rows = shared.rows[consuming_warp()];
    Patch next = find_patch(product, groups, blockIdx.x);
    int4 next_rows = load_rows(product, groups, next.group);
    BandScales<LAYOUT> scales[WARP_BANDS];
    open_scales(product.weights, next, scales);
    unsigned filling = 0;
    for (int index = blockIdx.x; next.expert != NO_EXPERT; filling += tiles) {
        __syncwarp();
        reinterpret_cast<int4 *>(rows)[lane_index()] = next_rows;
        int count = 4 * __popc(__ballot_sync(ALL_LANES, next_rows.x != NO_ROW));
        Finish finishes[WARP_BANDS];
#pragma unroll
        for (int band = 0; band < WARP_BANDS; band++) {
            finishes[band] = load_finish(product, next.expert,
                                         next.first_band + consuming_warp() * WARP_BANDS + band);
        }
        index += gridDim.x;
        next = find_patch(product, groups, index);
        next_rows = load_rows(product, groups, next.group);

        Sums sums = {};
        with_rows_rounded<PROMPT_ROW_UNIT, HOPPER_GROUP>(count, [&](auto rounded) {
            multiply_patch<LAYOUT, decltype(rounded)::value>(sums, tiles, shared, filling, scales);
        });
        open_scales(product.weights, next, scales);
        __syncwarp();
        store_patch(product, sums, finishes, rows);
    }
}

template <Layout LAYOUT>
__device__ void run_block(const Product &product, int groups)
{
    extern __shared__ __align__(PANEL_ALIGNMENT) uint4 panels[];
    auto &shared = *reinterpret_cast<Shared<LAYOUT> *>(panels);
    shared.ring.open(BLOCK_BANDS);
    wait_for_input();
    if (consumer_index() < 0) {
        become_producer();
        if (product.input_in_panels) {
            produce<RowCopier<4>>(product, groups, shared);
        } else {
            produce<RowCopier<1>>(product, groups, shared);
        }
    } else {
        become_consumer();
        consume(product, groups, shared);
    }
}

template <Layout LAYOUT>
__global__ void __launch_bounds__(HOPPER_THREADS, 1)
    hopper_kernel(const __grid_constant__ Product product, int groups)
{
    HOPPER_ONLY(run_block<LAYOUT>(product, groups));
}

} // namespace

void multiply_hopper(CudaDevice *gpu, const Product &product)
{
    int groups = group_count(product, HOPPER_GROUP);
    int patches = groups * DIVIDE_UP(product.weights.bands, BLOCK_BANDS);
    AllLayouts::with(product.weights.layout, [&](auto layout) {
        constexpr Layout LAYOUT = decltype(layout)::value;
        Grid grid = {dim3(MIN(patches, gpu->multiprocessors)), HOPPER_THREADS,
                     sizeof(Shared<LAYOUT>)};
        launch(gpu, hopper_kernel<LAYOUT>, grid, product, groups);
    });
}
