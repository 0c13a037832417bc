/* Making matrices, and repacking a checkpoint's rows into their tiles (see tiles.cuh). */
#include <stdlib.h>

#include "kernels/cuda/packing.cuh"

extern "C" {
#include "kernels/narrow.h"
}

namespace
{

constexpr int THREADS = 256;

/* Stored row i becomes the expert's row first_row + i * row_step. */
struct Placement {
    int expert;
    int part;
    int first_row;
    int row_step;
};

/* A lane's 16 columns of one row, on their way to a tile. */
struct Share {
    Layout layout;
    char *tile;
    int lane;
    int parity; /* of the row in the tile */
    int stored_row;
    int column;
};

__device__ void pack_fp4(const Share &share, const StoredRows &stored, size_t element)
{
    uint2 codes = static_cast<const uint2 *>(stored.values)[element / LANE_COLUMNS];
    uint8_t scale = stored.scales[element / format_group(stored.format)];
    if (stored.format == FORMAT_NVFP4 && scale == 0) {
        codes = make_uint2(0, 0); /* a packed scale cannot be zero */
    }
    reinterpret_cast<uint2 *>(share.tile)[2 * share.lane + share.parity] =
        make_uint2(pack_codes(codes.x), pack_codes(codes.y));
    if (!is_compressed(share.layout) && share.column % format_group(stored.format) == 0) {
        share.tile[scale_offset(share.layout, share.lane) + share.parity] =
            pack_scale(share.layout, scale);
    }
}

__device__ void pack_fp8(const Share &share, const StoredRows &stored, size_t element)
{
    const uint2 *values = static_cast<const uint2 *>(stored.values) + element / 8;
    for (int half = 0; half < 2; half++) {
        reinterpret_cast<uint2 *>(share.tile)[2 * (half * WARP + share.lane) + share.parity] =
            make_uint2(pack_e4m3(values[half].x), pack_e4m3(values[half].y));
    }
    if (share.column % FP8_TILE_COLUMNS != 0) {
        return;
    }
    char *scales = share.tile + scale_offset(share.layout, share.lane);
    if (share.layout == LAYOUT_MXFP8) {
        scales[share.parity] = pack_scale(share.layout, stored.scales[element / FP8_TILE_COLUMNS]);
    } else if (share.lane < 4) { /* the first quad's scales are those of all */
        reinterpret_cast<uint32_t *>(scales)[share.parity] =
            pack_fp8_scale(fp8_tile_scale(&stored, share.stored_row, share.column));
    }
}

/* Floats that are not negative are ordered as their bits are. */
__device__ void raise_largest_scale(float *largest, const StoredRows &stored, size_t element)
{
    uint8_t byte = stored.scales[element / format_group(stored.format)];
    unsigned lanes = __activemask();
    float scale = fp4_scale_to_float(stored.format, __reduce_max_sync(lanes, unsigned{byte}));
    if (lane_index() == __ffs(lanes) - 1 && scale > *largest) {
        atomicMax(reinterpret_cast<int *>(largest), __float_as_int(scale));
    }
}

/* A thread takes 16 columns of one row. */
__global__ void pack_kernel(Weights weights, StoredRows stored, Placement placement)
{
    size_t element = (static_cast<size_t>(blockIdx.x) * THREADS + threadIdx.x) * LANE_COLUMNS;
    int stored_row = element / stored.columns;
    int column = element % stored.columns;
    if (stored_row >= stored.rows) {
        return;
    }
    Layout layout = weights.layout;
    int row = placement.first_row + stored_row * placement.row_step;
    float *factors = weights.factors + placement.expert * weights.factors_an_expert;
    if (layout == LAYOUT_FP8 && column == 0) {
        factors[row] = stored.row_scales[stored_row] * WIDENED_FACTOR;
    } else if (element == 0) {
        factors[placement.part] = layout == LAYOUT_BF16 ? 1 : stored.global_scale * WIDENED_FACTOR;
    }

    char *tile = band_at(weights, placement.expert, row / BAND_ROWS) +
                 tile_offset(layout, column / TILE_COLUMNS);
    Share share = {layout, tile, lane_owning(row, column), row % 2, stored_row, column};
    if (holds_fp4(layout)) {
        pack_fp4(share, stored, element);
        raise_largest_scale(&weights.largest_scales[placement.expert], stored, element);
    } else if (layout != LAYOUT_BF16) {
        pack_fp8(share, stored, element);
    } else {
        for (int i = column; i < column + LANE_COLUMNS; i += 2) {
            *bf16_pair_at(weights, placement.expert, row, i) = pack_pair(
                stored_element(&stored, stored_row, i), stored_element(&stored, stored_row, i + 1));
        }
    }
}

/* For compress_kernel(). */
struct StoredScales {
    StoredRows stored;
    int first_row; /* among those of all experts */
    int row_step;

    __host__ __device__ int end_row() const
    {
        return first_row + (stored.rows - 1) * row_step + 1;
    }

    __device__ bool has(int row) const
    {
        return row >= first_row && row < end_row() && (row - first_row) % row_step == 0;
    }

    __device__ uint8_t base(int row) const
    {
        return stored.bases[(row - first_row) / row_step];
    }

    __device__ uint8_t scale(int row, int column) const
    {
        size_t element =
            static_cast<size_t>((row - first_row) / row_step) * stored.columns + column;
        return stored.scales[element / format_group(stored.format)];
    }
};

Placement place_piece(const MatrixShape &shape, const MatrixPiece &piece, int first_row)
{
    if (shape.gated) {
        return {piece.expert, piece.part, 2 * first_row + piece.part, 2};
    }
    for (int part = 0; part < piece.part; part++) {
        first_row += shape.part_rows[part];
    }
    return {piece.expert, piece.part, first_row, 1};
}

float largest_scale(const StoredRows &stored)
{
    size_t bytes = stored_scale_bytes(&stored);
    if (stored.format != FORMAT_FP8) {
        uint8_t largest = 0;
        for (size_t i = 0; i < bytes; i++) {
            largest = MAX(largest, stored.scales[i]);
        }
        return e8m0_to_float(largest);
    }
    float largest = 0;
    for (size_t i = 0; i < bytes; i += sizeof(float)) {
        float scale;
        memcpy(&scale, stored.scales + i, sizeof scale);
        largest = MAX(largest, scale);
    }
    return largest;
}

/* They are stored too large, and must stay finite. Those of trained weights are far below. */
bool check_scales(const StoredRows &stored, Error *error)
{
    if (!format_is_quantized(stored.format) || stored.format == FORMAT_NVFP4) {
        return true;
    }
    int limit =
        FLT_MAX_EXP - 1 - (format_is_fp4(stored.format) ? SCALE_EXPONENT : FP8_SCALE_EXPONENT);
    float largest = largest_scale(stored);
    return largest <= ldexpf(1, limit) ||
           error_set(
               error, ERROR_INVALID,
               "a block's scale is %g, and in %s the GPU takes at most 2^%d: use --device cpu",
               largest, format_name(stored.format), limit);
}

/* A bay that is being filled. */
struct Cargo {
    Bay *bay;
    size_t bytes;

    /* Points `array` to where it will be on the device. */
    template <typename T>
    void add(const T *&array, size_t size)
    {
        if (size > 0) {
            assert(array);
            memcpy(bay->host + bytes, array, size);
            array = reinterpret_cast<const T *>(bay->device + bytes);
            bytes += size;
        }
    }
};

/* How many rows go together: whole units, or else one. */
int rows_a_bay(const StoredRows &stored)
{
    size_t elements = static_cast<size_t>(MATRIX_ROW_UNIT) * stored.columns;
    size_t bytes = format_value_bytes(stored.format, elements) +
                   format_scale_bytes(stored.format, elements) + MATRIX_ROW_UNIT * sizeof(float);
    return MAX(BAY_BYTES / bytes * MATRIX_ROW_UNIT, 1);
}

/* Starts copying rows that fit in one bay to the device, and repacking them there. */
bool send_rows(CudaDevice *gpu, const Weights &weights, StoredRows stored, Placement placement,
               Error *error)
{
    Bay *bay = staging_take(gpu, error);
    if (!bay) {
        return false;
    }
    size_t elements = static_cast<size_t>(stored.rows) * stored.columns;
    Cargo cargo = {bay};
    cargo.add(stored.values, format_value_bytes(stored.format, elements));
    cargo.add(stored.scales, stored_scale_bytes(&stored));
    cargo.add(stored.row_scales, weights.layout == LAYOUT_FP8 ? stored.rows * sizeof(float) : 0);
    cargo.add(stored.bases, is_compressed(weights.layout) ? stored.rows : 0);
    cudaMemcpyAsync(bay->device, bay->host, cargo.bytes, cudaMemcpyHostToDevice, gpu->stream);
    pack_kernel<<<DIVIDE_UP(elements / LANE_COLUMNS, THREADS), THREADS, 0, gpu->stream>>>(
        weights, stored, placement);
    if (is_compressed(weights.layout)) {
        int first_row = placement.expert * weights.bands * BAND_ROWS + placement.first_row;
        StoredScales source = {stored, first_row, placement.row_step};
        int first_band = first_row / BAND_ROWS;
        compress_kernel<<<DIVIDE_UP(source.end_row(), BAND_ROWS) - first_band,
                          COMPRESSING_WARPS * WARP, 0, gpu->stream>>>(weights, source, first_band);
    }
    staging_send(gpu, bay);
    return cuda_ok(cudaGetLastError(), "loading the weights", error);
}

Weights describe_weights(const MatrixShape &shape, const MatrixPlan &plan)
{
    Weights weights = {};
    weights.layout = plan.layout;
    weights.bands = plan.bands;
    weights.band_tiles = plan.band_tiles;
    weights.band_bytes = band_bytes(plan.layout, plan.band_tiles);
    weights.factors_an_expert = plan.factors_an_expert;
    weights.output_width = matrix_output_width(&shape);
    weights.gated = shape.gated;
    Activation given = shape.activation;
    weights.activation = {given.limit > 0 ? given.limit : INFINITY, factor_or_one(given.slope),
                          given.up_offset};
    weights.gates_plainly = given.limit == 0 && given.slope == 0 && given.up_offset == 0;
    int end = 0;
    for (int part = 0; part < MATRIX_MAX_PARTS - 1; part++) {
        end += shape.part_rows[part] / BAND_ROWS;
        weights.part_ends[part] = part + 1 < shape.part_count ? end : weights.bands;
    }
    return weights;
}

} // namespace

Matrix *cuda_matrix_create(Device *device, const MatrixShape *shape, Error *error)
{
    assert(shape->columns % TILE_COLUMNS == 0);
    MatrixPlan plan = plan_matrix(shape);
    Weights weights = describe_weights(*shape, plan);
    weights.tiles = static_cast<char *>(device->methods->allocate(device, plan.bytes, error));
    if (!weights.tiles) {
        return nullptr;
    }
    weights.spares = reinterpret_cast<Record *>(weights.tiles + plan.bands_bytes);
    weights.factors = reinterpret_cast<float *>(weights.spares + plan.records);
    weights.largest_scales = weights.factors + shape->experts * plan.factors_an_expert;

    auto *matrix = static_cast<CudaMatrix *>(memory_new(1, sizeof(CudaMatrix)));
    *matrix = {{*shape, plan.bytes}, weights};
    Record counts = {{0, static_cast<uint32_t>(plan.records - 1)}};
    if (plan.records > 0 &&
        !device->methods->upload(device, weights.spares, &counts, sizeof counts, error)) {
        cuda_matrix_destroy(device, &matrix->base);
        return nullptr;
    }
    return &matrix->base;
}

void cuda_matrix_destroy(Device *device, Matrix *matrix)
{
    if (matrix) {
        device->methods->release(device, matrix_weights(matrix).tiles);
        free(matrix);
    }
}

bool cuda_matrix_write(Device *device, Matrix *matrix, const MatrixPiece *piece, Error *error)
{
    CudaDevice *gpu = cuda_device(device);
    const StoredRows &stored = piece->stored;
    assert(stored.format == matrix->shape.format && (stored.bases || !matrix->shape.has_bases));
    if (!check_scales(stored, error)) {
        return false;
    }
    int slice = rows_a_bay(stored);
    for (int first = 0; first < stored.rows; first += slice) {
        StoredRows rows = stored_rows_slice(&stored, first, MIN(slice, stored.rows - first));
        if (!send_rows(gpu, matrix_weights(matrix), rows,
                       place_piece(matrix->shape, *piece, piece->first_row + first), error)) {
            return false;
        }
    }
    return true;
}
