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
 * pair at a time, each to its place, which is slower.
 *
 * With rows of 8 bits (see narrow.cuh) a stage is two tiles, and so as many bytes and as many MMAs.
 */
#include <utility>

#include "kernels/cuda/hopper.cuh"
#include "kernels/cuda/narrow.cuh"

namespace
{

constexpr int WARP_BANDS = 2;
constexpr int BLOCK_BANDS = WARP_BANDS * CONSUMERS * WARPGROUP / WARP;
constexpr int COLUMNS = HOPPER_GROUP / MMA_ROWS;
constexpr int PAIRS = TILE_COLUMNS / 2;

/* Below about 100 rows, widening to E4M3 takes longer than the MMAs. */
constexpr int NARROW_ROW_UNIT = 64;
constexpr int NARROW_STAGES = 6;

struct NarrowShared {
    MagnitudeTable table;
    float factors[CONSUMERS * WARPGROUP / WARP][HOPPER_GROUP]; /* of the rows */
};

template <Layout LAYOUT, int BITS>
struct Shared {
    static constexpr int WIDE_STAGES = holds_fp4(LAYOUT) ? 8 : LAYOUT == LAYOUT_BF16 ? 4 : 6;
    static constexpr int STAGES = BITS == 16 ? WIDE_STAGES : NARROW_STAGES;
    uint32_t activations[STAGES][HOPPER_GROUP][PAIRS];
    char weights[STAGES][BLOCK_BANDS][tiles_bytes(LAYOUT, stage_tiles(BITS))];
    int rows[CONSUMERS * WARPGROUP / WARP][HOPPER_GROUP]; /* a copy for each consuming warp */
    Ring<STAGES> ring;
    std::conditional_t<BITS == 8, NarrowShared, char> narrow;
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
template <typename Copier, Layout LAYOUT, int BITS>
__device__ void produce(const Product &product, int groups, Shared<LAYOUT, BITS> &shared)
{
    constexpr int STAGES = Shared<LAYOUT, BITS>::STAGES;
    constexpr int TILES = stage_tiles(BITS);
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
        Copier copier(row == NO_ROW ? 0 : (input_row<BITS>(product, row) - product.input) / 2);
        int band = min(patch.first_band + my_band, weights.bands - 1);
        const char *tiles = band_at(weights, patch.expert, band);

        for (int tile = 0; tile < weights.band_tiles; tile += TILES, filling++) {
            shared.ring.await_empty(filling);
            if (lane_index() < COPIERS) {
                /* A stage has room for a header, which only a run's first tile brings. */
                int absent = tile % RUN_TILES == 0 ? 0 : header_bytes(LAYOUT);
                int bytes = TILES > 1 && tile + 1 < weights.band_tiles ? tiles_bytes(LAYOUT, 2)
                                                                       : tiles_bytes(LAYOUT, 1);
                shared.ring.fill_in_bulk(filling,
                                         shared.weights[filling % STAGES][my_band] + absent,
                                         tiles + tiles_bytes(LAYOUT, tile), bytes - absent);
            }
            if (has_rows) {
                copier.copy(&shared.activations[filling % STAGES][warp_index() * WARP],
                            reinterpret_cast<const uint32_t *>(product.input) +
                                tile / TILES * PAIRS);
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

/* What a warp keeps of its patch's weights. */
template <Layout LAYOUT>
struct Bands {
    BandScales<LAYOUT> scales[WARP_BANDS];
    E4m3Widener<LAYOUT> widener; /* only at 8 bits */
};

/* The four A operands of one band's stage. A second tile that is not there meets only zeros. */
template <int BITS, Layout LAYOUT>
__device__ void widen_stage(uint4 (&fragments)[2][2], const char *tiles, int stage,
                            Bands<LAYOUT> &bands, int band)
{
    Tile<LAYOUT> weights[stage_tiles(BITS)];
#pragma unroll
    for (int i = 0; i < stage_tiles(BITS); i++) {
        int place = stage % (RUN_TILES / stage_tiles(BITS)) * stage_tiles(BITS) + i;
        weights[i] = read_shared_tile(tiles + i * tile_bytes(LAYOUT), place, bands.scales[band]);
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
        if constexpr (BITS == 16) {
            weights[0].widen(half, fragments[half]);
        } else {
            bands.widener.widen(weights[half], fragments[half]);
        }
        pin_registers(fragments[half]);
    }
}

template <int ROWS, Layout LAYOUT, int BITS>
__device__ void multiply_patch(Sums &sums, int stages, Shared<LAYOUT, BITS> &shared,
                               unsigned first_filling, Bands<LAYOUT> &bands)
{
    constexpr int STAGES = Shared<LAYOUT, BITS>::STAGES;
    uint4 fragments[WARP_BANDS][2][2];
#pragma unroll 1
    for (int stage = 0; stage < stages; stage++) {
        unsigned filling = first_filling + stage;
        shared.ring.await_full(filling);
        uint64_t rows = describe_panel(shared.activations[filling % STAGES]);
#pragma unroll
        for (int band = 0; band < WARP_BANDS; band++) {
            const char *bytes =
                shared.weights[filling % STAGES][consuming_warp() * WARP_BANDS + band];
            widen_stage<BITS>(fragments[band], bytes + header_bytes(LAYOUT), stage, bands, band);
            wgmma_begin();
#pragma unroll
            for (int step = 0; step < 4; step++) {
                wgmma_wide<ROWS, BITS>(sums[band], fragments[band][step / 2][step % 2],
                                       rows + 2 * step);
            }
            wgmma_commit();
            /* With this overlap in every width, the assembler finds too few registers. */
            if (ROWS == HOPPER_GROUP) {
                wgmma_await<1>();
            } else if (band == WARP_BANDS - 1) {
                wgmma_await<0>();
            }
            if (band == 0 && stage > 0) {
                shared.ring.release(filling - 1);
            }
        }
    }
    wgmma_await<0>();
    pin_registers(sums[0]);
    pin_registers(sums[1]);
    shared.ring.release(first_filling + stages - 1);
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

template <int BITS, Layout LAYOUT>
__device__ void open_bands(const Weights &weights, const Patch &patch, Bands<LAYOUT> &bands)
{
#pragma unroll
    for (int i = 0; i < WARP_BANDS; i++) {
        int after = min(patch.first_band + consuming_warp() * WARP_BANDS + i + 1, weights.bands);
        bands.scales[i].open(band_at(weights, max(patch.expert, 0), after), weights.spares);
    }
    if (BITS == 8) {
        bands.widener.open(weights, max(patch.expert, 0));
    }
}

/* Starts copying the factors of a lane's four rows. They take no registers while the MMAs run. */
__device__ void fetch_factors(const Product &product, int4 rows, float *factors)
{
    const int four[] = {rows.x, rows.y, rows.z, rows.w};
    uint32_t to = shared_address(factors + 4 * lane_index());
    for (int i = 0; i < 4; i++) {
        if (four[i] != NO_ROW) {
            copy_pairs<1, 0>(to + 4 * i, reinterpret_cast<const uint32_t *>(product.input_factors),
                             input_index(product, four[i]));
        }
    }
}

/* All that a patch needs from global memory is asked for while the one before it runs. */
template <Layout LAYOUT, int BITS>
__device__ void consume(const Product &product, int groups, Shared<LAYOUT, BITS> &shared)
{
    constexpr int ROW_UNIT = BITS == 16 ? PROMPT_ROW_UNIT : NARROW_ROW_UNIT;
    int stages = DIVIDE_UP(product.weights.band_tiles, stage_tiles(BITS));
    int *rows = shared.rows[consuming_warp()];
    Patch next = find_patch(product, groups, blockIdx.x);
    int4 next_rows = load_rows(product, groups, next.group);
    Bands<LAYOUT> bands;
    if constexpr (BITS == 8) {
        bands.widener.table = &shared.narrow.table;
    }
    open_bands<BITS>(product.weights, next, bands);
    unsigned filling = 0;
    for (int index = blockIdx.x; next.expert != NO_EXPERT; filling += stages) {
        __syncwarp();
        reinterpret_cast<int4 *>(rows)[lane_index()] = next_rows;
        if constexpr (BITS == 8) {
            fetch_factors(product, next_rows, shared.narrow.factors[consuming_warp()]);
        }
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
        with_rows_rounded<ROW_UNIT, HOPPER_GROUP>(count, [&](auto rounded) {
            multiply_patch<decltype(rounded)::value>(sums, stages, shared, filling, bands);
        });
        if constexpr (BITS == 8) {
            const float *factors = shared.narrow.factors[consuming_warp()];
            float of_weights = bands.widener.factor();
            finish_copies();
            __syncwarp();
            scale_sums(sums, [&](int member) { return factors[member] * of_weights; });
        }
        open_bands<BITS>(product.weights, next, bands);
        __syncwarp();
        store_patch(product, sums, finishes, rows);
    }
}

template <Layout LAYOUT, int BITS>
__device__ void run_block(const Product &product, int groups)
{
    extern __shared__ __align__(PANEL_ALIGNMENT) uint4 panels[];
    auto &shared = *reinterpret_cast<Shared<LAYOUT, BITS> *>(panels);
    if constexpr (BITS == 8) {
        shared.narrow.table.fill(LAYOUT);
    }
    shared.ring.open(BLOCK_BANDS);
    wait_for_input();
    if (consumer_index() < 0) {
        become_producer();
        if (BITS == 8 || product.input_in_panels) {
            produce<RowCopier<4>>(product, groups, shared);
        } else {
            produce<RowCopier<1>>(product, groups, shared);
        }
    } else {
        become_consumer();
        consume(product, groups, shared);
    }
}

template <Layout LAYOUT, int BITS>
__global__ void __launch_bounds__(HOPPER_THREADS, 1)
    hopper_kernel(const __grid_constant__ Product product, int groups)
{
    HOPPER_ONLY(run_block<LAYOUT, BITS>(product, groups));
}

} // namespace

void multiply_hopper(CudaDevice *gpu, const Product &product)
{
    int groups = group_count(product, HOPPER_GROUP);
    int patches = groups * DIVIDE_UP(product.weights.bands, BLOCK_BANDS);
    with_operands<false>(product, [&](auto layout, auto bits) {
        constexpr int BITS = decltype(bits)::value;
        constexpr Layout LAYOUT = decltype(layout)::value;
        Grid grid = {dim3(MIN(patches, gpu->multiprocessors)), HOPPER_THREADS,
                     sizeof(Shared<LAYOUT, BITS>)};
        launch(gpu, hopper_kernel<LAYOUT, BITS>, grid, product, groups);
    });
}
