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
    float factors[NARROW_STAGES][HOPPER_GROUP]; /* of the rows; with a patch's last stage */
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
        uint32_t source = row == NO_ROW ? 0 : input_index(product, row);
        Copier copier(source * DIVIDE_UP(weights.band_tiles, TILES) * PAIRS);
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
            if constexpr (BITS == 8) {
                if (tile + TILES >= weights.band_tiles) {
                    float *factor = &shared.narrow.factors[filling % STAGES][threadIdx.x];
                    copy_pairs<1, 0>(shared_address(factor),
                                     reinterpret_cast<const uint32_t *>(product.input_factors),
                                     source);
                }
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

/* A lane's share of one band's stage. A second tile that is not there meets only zeros. */
template <Layout LAYOUT, int BITS>
struct BandStage {
    static constexpr int TILES = stage_tiles(BITS);
    Tile<LAYOUT> tiles[TILES];

    __device__ static int place(int stage, int tile)
    {
        return stage % (RUN_TILES / TILES) * TILES + tile;
    }

    __device__ void load(const char *bytes, int stage, BandScales<LAYOUT> &scales)
    {
#pragma unroll
        for (int i = 0; i < TILES; i++) {
            const char *tile = bytes + header_bytes(LAYOUT) + i * tile_bytes(LAYOUT);
            scales.load(tile, place(stage, i));
            tiles[i].load_shared(tile);
        }
    }

    /* Into its four A operands. */
    __device__ void widen(uint4 (&fragments)[2][2], int stage, Bands<LAYOUT> &bands, int band)
    {
#pragma unroll
        for (int i = 0; i < TILES; i++) {
            bands.scales[band].give(tiles[i], place(stage, i));
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if constexpr (BITS == 16) {
                tiles[0].widen(half, fragments[half]);
            } else {
                bands.widener.widen(tiles[half], fragments[half]);
            }
            pin_registers(fragments[half]);
        }
    }
};

/* The caller must release the last stage. */
template <int ROWS, Layout LAYOUT, int BITS>
__device__ void multiply_patch(Sums &sums, int stages, Shared<LAYOUT, BITS> &shared,
                               unsigned first_filling, Bands<LAYOUT> &bands)
{
    constexpr int STAGES = Shared<LAYOUT, BITS>::STAGES;
    /* The MMAs keep shared memory busy, so a load goes before them if its registers allow. */
    constexpr bool LOADS_AHEAD = holds_fp4(LAYOUT);
    BandStage<LAYOUT, BITS> weights;
    auto load = [&](int stage, int band) {
        unsigned filling = first_filling + stage;
        if (band == 0) {
            shared.ring.await_full(filling);
        }
        weights.load(shared.weights[filling % STAGES][consuming_warp() * WARP_BANDS + band], stage,
                     bands.scales[band]);
    };
    if (LOADS_AHEAD) {
        load(0, 0);
    }
    uint4 fragments[WARP_BANDS][2][2];
#pragma unroll 1
    for (int stage = 0; stage < stages; stage++) {
        unsigned filling = first_filling + stage;
        uint64_t rows = describe_panel(shared.activations[filling % STAGES]);
#pragma unroll
        for (int band = 0; band < WARP_BANDS; band++) {
            if (!LOADS_AHEAD) {
                load(stage, band);
            }
            weights.widen(fragments[band], stage, bands, band);
            if (LOADS_AHEAD && band + 1 < WARP_BANDS) {
                load(stage, band + 1);
            } else if (LOADS_AHEAD && stage + 1 < stages) {
                load(stage + 1, 0);
            }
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

/* One column of the output, in which a row's address takes one instruction. */
template <typename T>
struct OutputColumn {
    char *top;
    uint32_t row_bytes;

    __device__ OutputColumn(const Product &product, int column)
        : top(reinterpret_cast<char *>(output_at<T>(product, 0, column))),
          row_bytes(product.output.rows.width * sizeof(T))
    {
        asm("" : "+l"(top), "+r"(row_bytes));
    }

    __device__ T *operator[](uint32_t row) const
    {
        return reinterpret_cast<T *>(top + size_t{row} * row_bytes);
    }
};

/* As store_sums() does, but with one address for both bands, and no branch, so that the work on
 * several outputs overlaps. An addition is left to L2, so that no load is waited for. Each output
 * gets one, so their order cannot matter. */
__device__ void store_patch(const Product &product, const Sums &sums,
                            const Finish (&finishes)[WARP_BANDS], const int *rows)
{
    int width = product.weights.output_width;
    int column = finishes[0].column;
    const bool inside[WARP_BANDS] = {column < width, finishes[1].column < width};
    auto wanted = [&](int row, int band) { return row != NO_ROW && inside[band]; };
    auto for_each = [&](auto store) { for_each_sum(sums, finishes, rows, store); };
    if (product.weights.gated) {
        OutputColumn<Bf16> to(product, product.output_in_panels ? panel_column(column) : column);
        int step = product.output_in_panels ? panel_column(BAND_ROWS / 2) : BAND_ROWS / 2;
        with_gate(product.weights, [&](auto gate) {
            for_each([&](int row, int band, float2 sum) {
                store_if(wanted(row, band), to[row] + band * step, gate(sum));
            });
        });
    } else if (width % 2 != 0) {
        for_each([&](int row, int band, float2 sum) {
            store_unaligned(product, row, column + band * BAND_ROWS, sum.x);
            store_unaligned(product, row, column + band * BAND_ROWS + 1, sum.y);
        });
    } else if (product.output.rows.format == FORMAT_BF16) {
        OutputColumn<Bf16> to(product, column);
        for_each([&](int row, int band, float2 sum) {
            store_if(wanted(row, band), to[row] + band * BAND_ROWS, pack_pair(sum.x, sum.y));
        });
    } else if (product.output.add) {
        OutputColumn<float> to(product, column);
        for_each([&](int row, int band, float2 sum) {
            add_if(wanted(row, band), to[row] + band * BAND_ROWS, sum);
        });
    } else {
        OutputColumn<float> to(product, column);
        for_each([&](int row, int band, float2 sum) {
            store_if(wanted(row, band), to[row] + band * BAND_ROWS, sum);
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
        unsigned last = filling + stages - 1;
        if constexpr (BITS == 8) {
            const float *factors = shared.narrow.factors[last % NARROW_STAGES];
            float of_weights = bands.widener.factor();
            scale_sums(sums, [&](int member) { return factors[member] * of_weights; });
        }
        shared.ring.release(last);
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
    /* Routed experts' rows are always in panels, and copying those takes fewer registers. */
    constexpr bool ONLY_PANELS = BITS == 8 || is_compressed(LAYOUT);
    constexpr int PRODUCER_REGISTERS = ONLY_PANELS ? 56 : USUAL_PRODUCER_REGISTERS;
    if (consumer_index() < 0) {
        become_producer<PRODUCER_REGISTERS>();
        if (ONLY_PANELS || product.input_in_panels) {
            produce<RowCopier<4>>(product, groups, shared);
        } else {
            produce<RowCopier<1>>(product, groups, shared);
        }
    } else {
        become_consumer<PRODUCER_REGISTERS>();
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
    assert(!is_compressed(product.weights.layout) || product.input_in_panels || product.bits == 8);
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
