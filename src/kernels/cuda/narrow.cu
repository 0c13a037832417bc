/* Rounds a product's BF16 rows to 8 or 4 bits, in the layout of narrow.cuh. A warp takes one row,
 * and a lane eight columns at a time, of which it makes two words. */
#include "kernels/cuda/narrow.cuh"

extern "C" {
#include "kernels/narrow_proof.h"
}

namespace
{

constexpr int WARPS = 8;
constexpr int STAGE_COLUMNS = stage_tiles(8) * TILE_COLUMNS;
constexpr int STAGE_WORDS = 32;

struct Job {
    const Bf16 *input;
    int width;
    bool in_panels;
    RowRange range;
    int inputs_a_row; /* of the range */
    bool for_wgmma;
    float input_scale;
    ExpertScales by_expert;
    bool alongside;
    uint32_t *words;
    float *factors;
};

/* Where in a stage a lane's eight columns lie. */
struct Place {
    int tile;
    int block; /* of 16 columns, and so the lane of a quad that has their weights */
    int half;

    __device__ explicit Place(int column)
        : tile(column / TILE_COLUMNS % 2), block(column / LANE_COLUMNS % 4), half(column / 8 % 2)
    {
    }
};

/* Zeros beyond the row's end. */
__device__ Octet load_columns(const Job &job, const Bf16 *row, int column)
{
    if (column >= job.width) {
        return {};
    }
    if (!job.in_panels) {
        return load_octet(row + column);
    }
    auto pair = [&](int i) {
        return *reinterpret_cast<const uint32_t *>(row + panel_column(column) +
                                                   panel_column(2 * i));
    };
    return unpack_octet(make_uint4(pair(0), pair(1), pair(2), pair(3)));
}

__device__ float largest_of(const Octet &octet, float largest)
{
#pragma unroll
    for (float value : octet.values) {
        largest = fmaxf(largest, fabsf(value));
    }
    return largest;
}

/* Returns the row's factor. wgmma reads a tile as 64 bytes in a row; mma.sync's lanes each take the
 * 16 that an InputTile gives them. */
__device__ float round_to_e4m3(const Job &job, const Bf16 *row, uint32_t *words)
{
    float largest = 0;
#pragma unroll 4
    for (int column = 8 * lane_index(); column < job.width; column += 8 * WARP) {
        largest = largest_of(load_octet(row + column), largest);
    }
    float factor = narrow_row_factor(reduce_lanes(largest, Larger()));
    Place place(8 * lane_index());
    int first = job.for_wgmma ? 16 * place.tile + 4 * place.half + place.block
                              : 8 * place.block + 4 * place.tile + place.half;
    int second = first + (job.for_wgmma ? 8 : 2);
    for (int column = 8 * lane_index(); column < ROUND_UP(job.width, STAGE_COLUMNS);
         column += 8 * WARP) {
        Octet scaled =
            map_octet(load_columns(job, row, column), [&](float x) { return x * factor; });
        const float *x = scaled.values;
        uint32_t *stage = words + column / STAGE_COLUMNS * STAGE_WORDS;
        stage[first] = pack_four_e4m3(x[4], x[2], x[0], x[6]);
        stage[second] = pack_four_e4m3(x[5], x[3], x[1], x[7]);
    }
    return 1 / factor;
}

/* A lane of the product gets two words of codes, then the tile's scales twice. */
__device__ void round_to_nvfp4(const Job &job, const Bf16 *row, uint32_t *words, float input_scale)
{
    constexpr uint32_t NIBBLE_OF_COLUMN = 0x73405162;
    Place place(8 * lane_index());
    int taker = place.block / 2 * 2 + place.half;
    int first = 8 * taker + 4 * place.tile + place.block % 2;
    for (int start = 0; start < job.width; start += 8 * WARP) {
        int column = start + 8 * lane_index();
        Octet octet = load_columns(job, row, column);
        uint32_t scale =
            narrow_block_scale(reduce_lanes<2>(largest_of(octet, 0), Larger()), input_scale);
        float step = e4m3_to_float(scale) * input_scale;
        uint32_t codes = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            codes |= narrow_code(octet.values[i], step) << 4 * (NIBBLE_OF_COLUMN >> 4 * i & 7);
        }
        uint32_t scales = reduce_lanes<8>(scale << 8 * (place.block % 2 * 2 + place.block / 2),
                                          [](uint32_t a, uint32_t b) { return a | b; });
        if (column < job.width) {
            uint32_t *stage = words + column / STAGE_COLUMNS * STAGE_WORDS;
            stage[first] = codes;
            stage[first + 2] = scales;
        }
    }
}

template <int BITS>
__device__ void round_row(const Job &job, size_t row)
{
    const Bf16 *from = job.input + row * job.width;
    uint32_t *to = job.words + row * DIVIDE_UP(job.width, STAGE_COLUMNS) * STAGE_WORDS;
    float factor = job.input_scale;
    if (BITS == 8) {
        factor = round_to_e4m3(job, from, to);
    } else {
        if (job.by_expert.scales) {
            factor = job.by_expert.scales[__ldcg(&job.by_expert.chosen[row])];
        }
        round_to_nvfp4(job, from, to, factor);
    }
    if (lane_index() == 0) {
        job.factors[row] = factor;
    }
}

template <int BITS>
__global__ void __launch_bounds__(WARPS *WARP) narrow_kernel(const __grid_constant__ Job job)
{
    size_t row = job.range.first * job.inputs_a_row + blockIdx.x * WARPS + warp_index();
    bool present = row < static_cast<size_t>(*job.range.end) * job.inputs_a_row;
    if (job.alongside) {
        go_alongside();
    } else {
        wait_for_input();
    }
    if (present) {
        round_row<BITS>(job, row);
    }
    if (job.alongside) {
        end_alongside();
    }
}

} // namespace

void narrow_input(Scratch *scratch, Product *product, Narrowing narrowing, ExpertScales by_expert,
                  bool alongside)
{
    assert(narrowing.bits == 4 ? holds_nvfp4(product->weights.layout)
                               : holds_fp4(product->weights.layout));
    Job job = {
        .input = product->input,
        .width = product->weights.band_tiles * TILE_COLUMNS,
        .in_panels = product->input_in_panels,
        .range = product->rows,
        .inputs_a_row = MAX(by_expert.top_k, 1),
        .for_wgmma = uses_wgmma(scratch->gpu, product->rows, narrowing.bits),
        .input_scale = narrowing.input_scale,
        .by_expert = by_expert,
        .alongside = alongside,
    };
    size_t rows = static_cast<size_t>(job.range.first + job.range.capacity) * job.inputs_a_row;
    job.words = scratch->take<uint32_t>(rows * DIVIDE_UP(job.width, STAGE_COLUMNS) * STAGE_WORDS);
    job.factors = scratch->take<float>(rows);
    dim3 blocks(DIVIDE_UP(job.range.capacity * job.inputs_a_row, WARPS));
    launch(scratch->gpu, narrowing.bits == 8 ? narrow_kernel<8> : narrow_kernel<4>,
           {blocks, WARPS * WARP, 0}, job);
    product->input = reinterpret_cast<const Bf16 *>(job.words);
    product->bits = narrowing.bits;
    product->input_factors = job.factors;
}

/* What counts is the code that this build has for the card, which may be an older card's. */
bool cuda_narrows(Device *device, int bits, Error *error)
{
    cudaFuncAttributes attributes = {};
    if (!cuda_ok(cudaFuncGetAttributes(&attributes, narrow_kernel<8>), "starting", error)) {
        return false;
    }
    int version = attributes.binaryVersion;
    if (bits == 8 ? version < 89 : version / 10 != 12) {
        return error_set(error, ERROR_INVALID,
                         "it needs %s, and this GPU runs the kernels for sm_%d",
                         bits == 8 ? "sm_89 or later" : "sm_120 or sm_121", version);
    }
    return bits == 8 || narrow_prove(device, error);
}
