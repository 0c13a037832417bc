/* A product of weights and BF16 rows: what a linear and a layer of experts both come down to.
 *
 * A block multiplies some bands with one group of rows. A dense matrix takes its rows in order.
 * Routed experts take the groups that routing.cu has made, in which a row stands once for each
 * expert that it chose, as a pair: row * top_k + choice. A dense matrix in slices is like so many
 * experts that every row chooses, each with an input of its own.
 *
 * Rows are the MMA's columns, which never meet, so a row's bits do not depend on its group. */
#pragma once

#include "kernels/cuda/tiles.cuh"

enum {
    MMA_ROWS = 8, /* of the step, in one MMA */
    PROMPT_ROW_UNIT = 16,
    PROMPT_GROUP = 64,
    HOPPER_GROUP = 128,
    SPLIT_TILES = 4, /* or more, where that would make too many splits */
    MAX_SPLITS = 16,
    NO_ROW = -1,
    NO_EXPERT = -1,
};

/* With a size of 1 the pairs are not sorted: group i is pair i, and there is no list of them. */
struct Groups {
    int size;
    int capacity;
    int32_t *experts; /* [capacity]; NO_EXPERT past the last group */
    int32_t *pairs;   /* [capacity][size]; NO_ROW past a group's last */
};

struct Product {
    Weights weights;
    const Bf16 *input;
    const float *bias; /* expert after expert */
    Output output;
    RowRange rows;
    Groups groups;       /* only for routed experts */
    int pairs_an_input;  /* top_k if the input has a row for each row, and 1 if for each pair */
    bool groups_are_new; /* the kernel just before this one makes them */
    bool alongside;      /* it need not wait for that kernel; see release_next() */
    /* Only where uses_wgmma(), and the output only if the matrix is gated. */
    bool input_in_panels;
    bool output_in_panels;
    /* narrow_input() sets these. The input is then as narrow.cuh says. */
    int bits;
    const float *input_factors;
    int slices; /* of a dense matrix; or 0 */
};

/* In place of wait_for_input(), for a kernel whose input is older than the kernel before it. The
 * kernel after it must read nothing of those two before its own wait. */
__device__ inline void go_alongside()
{
    release_next();
    __threadfence(); /* empties L1, as a wait would */
}

/* One block's wait holds up such a kernel's end, and the others make room for the rest. */
__device__ inline void end_alongside()
{
    if (blockIdx.x == 0 && blockIdx.y == gridDim.y - 1) {
        wait_for_input();
    }
}

static inline bool uses_wgmma(const CudaDevice *gpu, RowRange rows, int bits = 0)
{
    return rows.prompt && gpu->has_wgmma && bits != 4;
}

/* How many tiles the prompt products find in 128 bytes of a row. */
__host__ __device__ constexpr int stage_tiles(int bits)
{
    return bits == 16 ? 1 : 2;
}

/* wgmma reads its B operand from shared memory, and so takes a tile's columns in its own order and
 * not in that of tiles.cuh. Rows that are `in panels` have them in that order already. This is the
 * place of a column. */
__device__ inline int panel_column(int column)
{
    int pair = column % TILE_COLUMNS / 2;
    return column / TILE_COLUMNS * TILE_COLUMNS + pair % 8 * 8 + pair / 8 * 2 + column % 2;
}

/* Generated rows are summed a split at a time, and the splits' sums are added in order. This is
 * part of the arithmetic, so the batch has no say in it. */
__host__ __device__ inline int tiles_a_split(const Weights &weights)
{
    return MAX(SPLIT_TILES, DIVIDE_UP(weights.band_tiles, MAX_SPLITS));
}

/* The size of a group of generated rows, when about `rows` of them meet the same weights. */
static inline int generated_group_size(int rows)
{
    if (rows <= MMA_ROWS) {
        return MMA_ROWS;
    }
    return rows <= 2 * MMA_ROWS ? 2 * MMA_ROWS : 4 * MMA_ROWS;
}

bool streaming_pays(const CudaDevice *gpu, const Product &product);
void multiply_streamed(CudaDevice *gpu, const Product &product);
bool pairs_fit(const CudaDevice *gpu, const Matrix *matrix);
void multiply_pairs_apart(CudaDevice *gpu, const Product &product);
void multiply_split(CudaDevice *gpu, const Product &product);
void multiply_prompt(CudaDevice *gpu, const Product &product);
void multiply_hopper(CudaDevice *gpu, const Product &product);

static inline void multiply(CudaDevice *gpu, const Product &product)
{
    if (uses_wgmma(gpu, product.rows, product.bits)) {
        multiply_hopper(gpu, product);
    } else if (product.rows.prompt) {
        multiply_prompt(gpu, product);
    } else if (product.groups.size == 1) {
        multiply_pairs_apart(gpu, product);
    } else if (streaming_pays(gpu, product)) {
        multiply_streamed(gpu, product);
    } else {
        multiply_split(gpu, product);
    }
}

/* A product of `input` with the matrix, into `rows` new rows of scratch. */
static inline Product product_into(Scratch *scratch, const Matrix *matrix, const void *input,
                                   size_t rows, Format format)
{
    Product product = {};
    product.weights = matrix_weights(matrix);
    product.input = static_cast<const Bf16 *>(input);
    int width = product.weights.output_width;
    product.output.rows = {scratch->take<char>(format_value_bytes(format, rows * width)), width,
                           format};
    return product;
}

struct Preparation {
    RowRange range;
    bool of_samples; /* row i is that of sample i */
    bool in_panels;
    int columns; /* unless it is 0, only so many of the first; not with a norm */
};

/* norm.cu. The BF16 rows of an input, in scratch unless they can serve as they are. */
const Bf16 *prepare_input(Scratch *scratch, const Input &input, const Preparation &how);

/* For an input that has a row for each pair; otherwise zeros. */
struct ExpertScales {
    int top_k;
    const int32_t *chosen; /* [pair] */
    const float *scales;   /* NULL, or one for each expert in place of the narrowing's */
};

/* narrow.cu. Replaces the input of a product of prompt rows with a narrow one in scratch. It runs
 * `alongside` the kernel before it if the input is older than that (see release_next()). */
void narrow_input(Scratch *scratch, Product *product, Narrowing narrowing, ExpertScales by_expert,
                  bool alongside = false);

__host__ __device__ inline bool is_routed(const Product &product)
{
    return product.groups.size > 0;
}

static inline int group_count(const Product &product, int size)
{
    return is_routed(product) ? product.groups.capacity
                              : DIVIDE_UP(product.rows.capacity, size) * MAX(product.slices, 1);
}

/* The output row of a group's member, or NO_ROW. Groups are read past L1, which may still hold
 * those of the layer before. */
__device__ inline int group_row(const Product &product, int group, int size, int member)
{
    if (is_routed(product)) {
        return __ldcg(&product.groups.pairs[group * size + member]);
    }
    if (product.slices > 0) {
        int row = product.rows.first + group / product.slices * size + member;
        return row < *product.rows.end ? row * product.slices + group % product.slices : NO_ROW;
    }
    int row = product.rows.first + group * size + member;
    return row < *product.rows.end ? row : NO_ROW;
}

/* Of a matrix that is not routed. */
__device__ inline int group_slice(const Product &product, int group)
{
    return product.slices > 0 ? group % product.slices : 0;
}

__device__ inline int group_expert(const Product &product, int group, int size)
{
    if (is_routed(product)) {
        return __ldcg(&product.groups.experts[group]);
    }
    return group_row(product, group, size, 0) != NO_ROW ? group_slice(product, group) : NO_EXPERT;
}

__device__ inline size_t input_index(const Product &product, int output_row)
{
    return is_routed(product) ? output_row / product.pairs_an_input : output_row;
}

template <int BITS = 16>
__device__ inline const Bf16 *input_row(const Product &product, int output_row)
{
    int stages = DIVIDE_UP(product.weights.band_tiles, stage_tiles(BITS));
    return product.input + input_index(product, output_row) * stages * TILE_COLUMNS;
}

/* Calls `run` with a group's number of rows, rounded up to UNIT, as a compile-time constant. So the
 * MMAs of its empty blocks are not there to run. */
template <int UNIT, int MOST, typename Run>
__device__ inline void with_rows_rounded(int count, Run run)
{
    if constexpr (MOST > UNIT) {
        if (count <= MOST - UNIT) {
            with_rows_rounded<UNIT, MOST - UNIT>(count, run);
            return;
        }
    }
    run(std::integral_constant<int, MOST>());
}

/* What turns the sums of a lane's two weight rows in a band into outputs. */
struct Finish {
    float2 factor;
    float2 bias;
    int column; /* of the output */
};

__device__ inline Finish load_finish(const Product &product, int expert, int band)
{
    const Weights &weights = product.weights;
    Finish finish = {load_factors(weights, expert, band, quad_index())};
    finish.column =
        weights.gated ? band * BAND_ROWS / 2 + quad_index() : band * BAND_ROWS + 2 * quad_index();
    int second_bias = weights.gated ? finish.column + weights.output_width
                                    : min(finish.column + 1, weights.output_width - 1);
    if (product.bias && finish.column < weights.output_width) {
        const float *bias = product.bias + (expert * weights.output_width << weights.gated);
        finish.bias = make_float2(bias[finish.column], bias[second_bias]);
    }
    return finish;
}

__device__ inline Bf16 gate_plainly(float2 sums)
{
    return __float2bfloat16(silu(sums.x) * sums.y);
}

/* Calls `run` with the function that makes what a gated matrix stores of its two sums. */
template <typename Run>
__device__ inline void with_gate(const Weights &weights, Run run)
{
    if (weights.gates_plainly) {
        run([](float2 sums) { return gate_plainly(sums); });
        return;
    }
    run([&](float2 sums) {
        const Activation &how = weights.activation;
        float gate = fminf(sums.x, how.limit);
        float up = fmaxf(fminf(sums.y, how.limit), -how.limit);
        return __float2bfloat16(gate * sigmoid(how.slope * gate) * (up + how.up_offset));
    });
}

__device__ inline float2 finish_sums(const Finish &finish, float2 sums)
{
    return make_float2(fmaf(sums.x, finish.factor.x, finish.bias.x),
                       fmaf(sums.y, finish.factor.y, finish.bias.y));
}

/* The same two in BF16, as a product would store them. */
__device__ inline float2 round_sums(const Finish &finish, float2 sums)
{
    sums = finish_sums(finish, sums);
    return unpack_pair(pack_pair(sums.x, sums.y));
}

template <typename T>
__device__ inline T *output_at(const Product &product, int row, int column)
{
    return row_at<T>(product.output.rows, row) + column;
}

/* An odd width, such as some vocabularies have, leaves no pair aligned. */
__device__ inline void store_unaligned(const Product &product, int row, int column, float value)
{
    if (row == NO_ROW || column >= product.weights.output_width) {
        return;
    }
    if (product.output.rows.format == FORMAT_BF16) {
        *output_at<Bf16>(product, row, column) = __float2bfloat16(value);
        return;
    }
    float *to = output_at<float>(product, row, column);
    *to = product.output.add ? *to + value : value;
}

/* Finishes and stores a lane's sums in one band, for COUNT rows. */
template <int COUNT>
__device__ inline void store_sums(const Product &product, const Finish &finish,
                                  const int (&rows)[COUNT], float2 (&sums)[COUNT])
{
    int column = finish.column;
    if (column >= product.weights.output_width) {
        return;
    }
    auto for_each_row = [&](auto store) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            if (rows[i] != NO_ROW) {
                store(rows[i], sums[i]);
            }
        }
    };
    for_each_row([&](int, float2 &sum) { sum = finish_sums(finish, sum); });

    if (product.weights.gated) {
        with_gate(product.weights, [&](auto gate) {
            for_each_row(
                [&](int row, float2 &sum) { *output_at<Bf16>(product, row, column) = gate(sum); });
        });
    } else if (product.weights.output_width % 2 != 0) {
        for_each_row([&](int row, float2 &sum) {
            store_unaligned(product, row, column, sum.x);
            store_unaligned(product, row, column + 1, sum.y);
        });
    } else if (product.output.rows.format == FORMAT_BF16) {
        for_each_row([&](int row, float2 &sum) {
            *reinterpret_cast<uint32_t *>(output_at<Bf16>(product, row, column)) =
                pack_pair(sum.x, sum.y);
        });
    } else {
        auto pair_at = [&](int row) {
            return reinterpret_cast<float2 *>(output_at<float>(product, row, column));
        };
        if (product.output.add) { /* all the loads first, so that they wait together */
            float2 old[COUNT];
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                old[i] = rows[i] != NO_ROW ? *pair_at(rows[i]) : float2{};
            }
#pragma unroll
            for (int i = 0; i < COUNT; i++) {
                sums[i] = make_float2(old[i].x + sums[i].x, old[i].y + sums[i].y);
            }
        }
        for_each_row([&](int row, float2 &sum) { *pair_at(row) = sum; });
    }
}

/* The member of a group that a lane's i-th pair of sums belongs to. */
__device__ inline int summed_member(int i)
{
    return i / 2 * MMA_ROWS + 2 * quad_lane() + i % 2;
}

/* The same, for sums as they stand in the MMAs' accumulators. */
template <int COLUMNS>
__device__ inline void store_band(const Product &product, const Finish &finish,
                                  const int (&rows)[2 * COLUMNS], const float (&sums)[COLUMNS][4])
{
    float2 pairs[2 * COLUMNS];
#pragma unroll
    for (int i = 0; i < 2 * COLUMNS; i++) {
        pairs[i] = make_float2(sums[i / 2][i % 2], sums[i / 2][2 + i % 2]);
    }
    store_sums(product, finish, rows, pairs);
}
