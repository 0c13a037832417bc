#include "weights/fp8.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "weights/checkpoint_internal.h"
#include "weights/recipe.h"

enum {
    E4M3_NAN = 0x7F, /* with either sign */
};

static const int BLOCK_SIDES[] = {128, 32};

bool fp8_takes_block(int rows, int columns)
{
    bool takes = false;
    for (size_t i = 0; i < COUNT_OF(BLOCK_SIDES); i++) {
        takes |= rows == BLOCK_SIDES[i] && columns == BLOCK_SIDES[i];
    }
    return takes;
}

/* Makers differ in where they put sizes of 1: [N] or [N, 1], and [R, C] or [R, 1, C, 1]. */
static Shape squeezed(Shape shape)
{
    Shape kept = {0};
    for (int i = 0; i < shape.rank; i++) {
        if (shape.sizes[i] != 1) {
            kept.sizes[kept.rank++] = shape.sizes[i];
        }
    }
    return kept;
}

static bool fits(const ScaleGrid *grid, int experts, int columns)
{
    const Shape *stored = &grid->tensor->shape;
    int down = DIVIDE_UP(grid->stack_rows, grid->block_rows);
    int across = DIVIDE_UP(columns, grid->block_columns);
    if (stored->rank == 2 && experts == 0) { /* so that a transposed one is not taken */
        return stored->sizes[0] == down && stored->sizes[1] == across;
    }
    Shape found = squeezed(*stored);
    Shape wanted = squeezed((Shape){3, {MAX(experts, 1), down, across}});
    return memcmp(found.sizes, wanted.sizes, sizeof found.sizes) == 0 && found.rank == wanted.rank;
}

bool fp8_find_grid(const Tensor *scales, int experts, int rows, int columns, ScaleGrid *grid,
                   Error *error)
{
    Format format;
    if (!float_format_of(scales, &format) && !tensor_holds_e8m0(scales)) {
        return error_set(
            error, ERROR_INVALID,
            "%s: tensor %s is %s, but the scales of FP8 must be F32, BF16, F16 or E8M0",
            scales->file, scales->name, scales->dtype);
    }
    const int blocks[][2] = {
        {rows, columns},
        {1, columns},
        {BLOCK_SIDES[0], BLOCK_SIDES[0]},
        {BLOCK_SIDES[1], BLOCK_SIDES[1]},
    };
    for (size_t i = 0; i < COUNT_OF(blocks); i++) {
        *grid = (ScaleGrid){scales, blocks[i][0], blocks[i][1], rows, .columns = columns};
        if (fits(grid, experts, columns)) {
            return true;
        }
    }
    return error_set(error, ERROR_INVALID,
                     "%s: tensor %s scales FP8 weights of [%d, %d] neither as a whole, by row, nor "
                     "in blocks of 128x128 or 32x32, " UNSUPPORTED_FORMAT_ADVICE,
                     scales->file, scales->name, rows, columns);
}

bool fp8_find_chunked_grid(const Tensor *scales, int chunks, int rows, int columns, ScaleGrid *grid)
{
    int side = BLOCK_SIDES[0];
    *grid = (ScaleGrid){scales, side, side, rows, .columns = columns};
    Format format;
    return chunks > 1 && (float_format_of(scales, &format) || tensor_holds_e8m0(scales)) &&
           scales->shape.rank == 2 && scales->shape.sizes[0] == chunks * DIVIDE_UP(rows, side) &&
           scales->shape.sizes[1] == DIVIDE_UP(columns, side);
}

static size_t line_of_row(const ScaleGrid *grid, int row)
{
    int place = grid->first_row + row;
    size_t down = DIVIDE_UP(grid->stack_rows, grid->block_rows);
    return place / grid->stack_rows * down + place % grid->stack_rows / grid->block_rows;
}

/* The scales that cover one row, as a row of their own. E8M0 has no Format, and is left as F32. */
static StoredRows scales_of_row(const ScaleGrid *grid, int row, bool *is_e8m0)
{
    size_t line = line_of_row(grid, row);
    StoredRows scales = {.rows = 1, .columns = DIVIDE_UP(grid->columns, grid->block_columns)};
    *is_e8m0 = !float_format_of(grid->tensor, &scales.format);
    size_t before = line * scales.columns;
    scales.values =
        grid->tensor->data + (*is_e8m0 ? before : format_value_bytes(scales.format, before));
    return scales;
}

/* The scale of the row at every FP8_TILE_COLUMNS columns, of which there are `count`. */
static bool read_scales(const ScaleGrid *grid, int row, float *values, int count, Error *error)
{
    bool is_e8m0;
    StoredRows scales = scales_of_row(grid, row, &is_e8m0);
    bool are_good = true;
    for (int i = 0; i < count; i++) {
        int block = (grid->first_column + i * FP8_TILE_COLUMNS) / grid->block_columns;
        values[i] = is_e8m0 ? e8m0_to_float(((const uint8_t *)scales.values)[block])
                            : stored_element(&scales, 0, block);
        are_good &= values[i] >= 0 && values[i] <= FP8_LARGEST_SCALE;
    }
    return are_good || error_set(error, ERROR_INVALID,
                                 "%s: tensor %s has a scale that is negative, far too large or NaN",
                                 grid->tensor->file, grid->tensor->name);
}

bool fp8_spread_scales(const ScaleGrid *grid, StoredRows *stored, float **memory, Error *error)
{
    int across = stored->columns / FP8_TILE_COLUMNS;
    size_t tiles = (size_t)DIVIDE_UP(stored->rows, FP8_TILE_ROWS) * across;
    float *scales = *memory = memory_new(tiles + stored->rows, sizeof *scales);
    for (size_t i = 0; i < tiles + stored->rows; i++) {
        scales[i] = 1;
    }
    stored->scales = (const uint8_t *)scales;
    stored->row_scales = scales + tiles;

    bool by_row = grid->block_columns >= grid->columns;
    for (int row = 0; row < stored->rows; row += by_row ? 1 : FP8_TILE_ROWS) {
        int last = MIN(row + FP8_TILE_ROWS, stored->rows) - 1;
        if (!by_row && line_of_row(grid, row) != line_of_row(grid, last)) {
            return error_set(error, ERROR_INVALID,
                             "%s: the blocks of tensor %s cannot be cut at row %d: try another "
                             "--tensor-parallel-size",
                             grid->tensor->file, grid->tensor->name, grid->first_row);
        }
        float *to = scales + (by_row ? tiles + row : (size_t)row / FP8_TILE_ROWS * across);
        if (!read_scales(grid, row, to, by_row ? 1 : across, error)) {
            return false;
        }
    }
    return true;
}

bool fp8_widen_row(const ScaleGrid *grid, const StoredRows *stored, int row, float *values,
                   Error *error)
{
    int across = DIVIDE_UP(stored->columns, FP8_TILE_COLUMNS);
    float *scales = memory_new(across, sizeof *scales);
    bool ok = read_scales(grid, row, scales, across, error);
    const uint8_t *bytes = (const uint8_t *)stored->values + (size_t)row * stored->columns;
    for (int i = 0; i < stored->columns; i++) {
        values[i] = (bytes[i] & E4M3_NAN) == E4M3_NAN
                        ? NAN
                        : signed_e4m3_to_float(bytes[i]) * scales[i / FP8_TILE_COLUMNS];
    }
    free(scales);
    return ok;
}

bool fp8_has_nan(const StoredRows *stored)
{
    const uint8_t *bytes = stored->values;
    size_t count = (size_t)stored->rows * (size_t)stored->columns;
    uint8_t largest[FP8_TILE_COLUMNS] = {0}; /* a fixed count, which the compiler vectorizes */
    for (size_t first = 0; first < count; first += FP8_TILE_COLUMNS) {
        for (int i = 0; i < FP8_TILE_COLUMNS; i++) {
            uint8_t magnitude = bytes[first + i] & E4M3_NAN;
            largest[i] = MAX(largest[i], magnitude);
        }
    }
    return memchr(largest, E4M3_NAN, sizeof largest) != NULL;
}
