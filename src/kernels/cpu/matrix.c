#include "kernels/cpu/matrix.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"

enum {
    SHARED_BLOCK_BYTES = 64 << 20,
    LARGEST_SHARING_MATRIX = SHARED_BLOCK_BYTES / 8,
    ARRAY_ALIGNMENT = 64,
};

/* Decode reads every weight once a token, and with 4 KB pages would miss the TLB all the way. Only
 * large blocks get huge pages, so small matrices share one. */
struct WeightBlock {
    void *allocation;
    uint8_t *next;
    size_t left;
    int matrices;
};

static WeightBlock *block_create(Device *device, size_t bytes, Error *error)
{
    uint8_t *allocation = host_allocate(device, bytes, error);
    if (!allocation) {
        return NULL;
    }
    WeightBlock *block = memory_new(1, sizeof *block);
    *block = (WeightBlock){.allocation = allocation, .next = allocation, .left = bytes};
    return block;
}

static WeightBlock *block_with_room(CpuDevice *cpu, size_t bytes, Error *error)
{
    if (bytes > LARGEST_SHARING_MATRIX) {
        return block_create(&cpu->host.device, bytes, error);
    }
    if (!cpu->open_block || cpu->open_block->left < bytes) {
        cpu->open_block = block_create(&cpu->host.device, SHARED_BLOCK_BYTES, error);
    }
    return cpu->open_block;
}

Matrix *cpu_matrix_create(Device *device, const MatrixShape *shape, Error *error)
{
    assert(shape->columns % MATRIX_COLUMN_UNIT == 0);
    int panels_per_expert = DIVIDE_UP(matrix_rows(shape), PANEL_ROWS);
    size_t panels = (size_t)shape->experts * panels_per_expert;
    size_t elements = panels * PANEL_ROWS * shape->columns;
    size_t value_bytes = format_value_bytes(shape->format, elements);
    size_t scale_bytes = format_scale_bytes(shape->format, elements);
    size_t floats = panels + (shape->format == FORMAT_FP8 ? panels * PANEL_ROWS : 0);
    size_t bytes = ROUND_UP(value_bytes + scale_bytes + floats * sizeof(float), ARRAY_ALIGNMENT);

    WeightBlock *block = block_with_room(cpu_device(device), bytes, error);
    if (!block) {
        return NULL;
    }
    CpuMatrix *matrix = memory_new(1, sizeof *matrix + shape->experts);
    *matrix = (CpuMatrix){
        .matrix = {.shape = *shape, .bytes = bytes},
        .panels_per_expert = panels_per_expert,
        .values = block->next,
        .scales = block->next + value_bytes,
        .global_scales = (float *)(block->next + value_bytes + scale_bytes),
        .block = block,
    };
    matrix->row_scales = shape->format == FORMAT_FP8 ? matrix->global_scales + panels : NULL;
    block->next += bytes;
    block->left -= bytes;
    block->matrices++;
    return &matrix->matrix;
}

void cpu_matrix_destroy(Device *device, Matrix *matrix)
{
    if (!matrix) {
        return;
    }
    CpuDevice *cpu = cpu_device(device);
    WeightBlock *block = cpu_matrix(matrix)->block;
    free(matrix);
    if (--block->matrices > 0) {
        return;
    }
    if (cpu->open_block == block) {
        cpu->open_block = NULL;
    }
    host_release(device, block->allocation);
    free(block);
}

/* [rows][row_bytes / unit] to [row_bytes / unit][16], where `unit` is a constant once inlined. */
static inline __attribute__((always_inline)) void transpose(uint8_t *panel, const uint8_t *stored,
                                                            int rows, size_t row_bytes, size_t unit)
{
    for (int row = 0; row < rows; row++) {
#pragma GCC unroll 4
        for (size_t at = 0; at < row_bytes; at += unit) {
            memcpy(panel + at * PANEL_ROWS + row * unit, stored + row * row_bytes + at, unit);
        }
    }
}

typedef struct {
    const CpuMatrix *matrix;
    const StoredRows *stored;
    size_t first_panel;
} Repacking;

static void repack_panel(void *context, int index, int thread)
{
    (void)thread;
    const Repacking *job = context;
    const StoredRows *stored = job->stored;
    size_t panel = job->first_panel + index;
    size_t first_row = (size_t)index * PANEL_ROWS;
    int rows = MIN(PANEL_ROWS, stored->rows - (int)first_row);

    size_t row_bytes = format_value_bytes(stored->format, stored->columns);
    const uint8_t *values = (const uint8_t *)stored->values + first_row * row_bytes;
    if (stored->format == FORMAT_BF16 || stored->format == FORMAT_F16 ||
        format_is_fp8(stored->format)) {
        transpose(panel_values(job->matrix, panel), values, rows, row_bytes, 2);
    } else {
        transpose(panel_values(job->matrix, panel), values, rows, row_bytes, 4);
    }
    if (stored->format == FORMAT_FP8) {
        static_assert((int)PANEL_ROWS == FP8_TILE_ROWS, "a panel is one row of tiles");
        size_t bytes = format_scale_bytes(FORMAT_FP8, (size_t)PANEL_ROWS * stored->columns);
        memcpy(panel_scales(job->matrix, panel), stored->scales + index * bytes, bytes);
        memcpy(job->matrix->row_scales + panel * PANEL_ROWS, stored->row_scales + first_row,
               rows * sizeof(float));
    } else if (format_is_quantized(stored->format)) {
        size_t groups = format_scale_bytes(stored->format, stored->columns);
        transpose(panel_scales(job->matrix, panel), stored->scales + first_row * groups, rows,
                  groups, 1);
    }
    job->matrix->global_scales[panel] = stored->format == FORMAT_NVFP4 ? stored->global_scale : 1;
}

bool cpu_matrix_write(Device *device, Matrix *matrix, const MatrixPiece *piece, Error *error)
{
    (void)error;
    const MatrixShape *shape = &matrix->shape;
    assert(piece->stored.format == shape->format && piece->stored.columns == shape->columns);
    assert(piece->expert < shape->experts && piece->part < shape->part_count);
    assert(piece->first_row + piece->stored.rows <= shape->part_rows[piece->part]);
    int first_row = piece->first_row;
    for (int part = 0; part < piece->part; part++) {
        first_row += shape->part_rows[part];
    }
    assert(first_row % PANEL_ROWS == 0);

    if (format_is_fp4(shape->format)) {
        uint8_t *largest = &((CpuMatrix *)matrix)->largest_scales[piece->expert];
        uint8_t of_piece = narrow_largest_scale(&piece->stored);
        *largest = MAX(*largest, of_piece);
    }
    Repacking job = {.matrix = cpu_matrix(matrix), .stored = &piece->stored};
    job.first_panel =
        (size_t)piece->expert * job.matrix->panels_per_expert + first_row / PANEL_ROWS;
    thread_pool_run(cpu_device(device)->pool, DIVIDE_UP(piece->stored.rows, PANEL_ROWS),
                    repack_panel, &job);
    return true;
}

/* Random weights are random bits, with the exponent bits forced so that nothing is infinite or
 * tiny. The global scale then brings their root mean square to the deviation asked for. */
typedef struct {
    uint64_t kept;
    uint64_t forced;
} RandomBits;

static const struct {
    RandomBits values;
    RandomBits scales;
    float mean_square;
} random_formats[] = {
    /* Magnitudes from 1 to 2. */
    [FORMAT_F32] = {{0x807FFFFF807FFFFF, 0x3F8000003F800000}, {0, 0}, 7.0F / 3},
    [FORMAT_BF16] = {{0x807F807F807F807F, 0x3F803F803F803F80}, {0, 0}, 7.0F / 3},
    [FORMAT_F16] = {{0x83FF83FF83FF83FF, 0x3C003C003C003C00}, {0, 0}, 7.0F / 3},
    /* Any code, with scales from 1 to 2. */
    [FORMAT_NVFP4] = {{UINT64_MAX, 0}, {0x0707070707070707, 0x3838383838383838}, 8.56F * 2.15F},
    /* Any code, with scales of 1/2 and 1. */
    [FORMAT_MXFP4] = {{UINT64_MAX, 0}, {0x0101010101010101, 0x7E7E7E7E7E7E7E7E}, 8.56F * 0.625F},
    /* Magnitudes from 1 to 2, with scales of 1/2 and 1, or of 1. */
    [FORMAT_MXFP8] = {{0x8787878787878787, 0x3838383838383838},
                      {0x0101010101010101, 0x7E7E7E7E7E7E7E7E},
                      2.15F * 0.625F},
    [FORMAT_FP8] = {{0x8787878787878787, 0x3838383838383838}, {0, 0x3F8000003F800000}, 2.15F},
};

static void fill_randomly(uint8_t *from, const uint8_t *to, RandomBits bits, uint64_t seed)
{
    Random random = {.seed = seed};
    for (; from < to; from += sizeof(uint64_t)) {
        uint64_t word = (random_next(&random) & bits.kept) | bits.forced;
        memcpy(from, &word, sizeof word);
    }
}

typedef struct {
    const CpuMatrix *matrix;
    uint64_t seed;
    float deviation;
} Randomizing;

static void randomize_panel(void *context, int panel, int thread)
{
    (void)thread;
    const Randomizing *job = context;
    const CpuMatrix *matrix = job->matrix;
    Format format = matrix->matrix.shape.format;
    fill_randomly(panel_values(matrix, panel), panel_values(matrix, panel + 1),
                  random_formats[format].values, random_at(job->seed, 2ULL * panel));
    fill_randomly(panel_scales(matrix, panel), panel_scales(matrix, panel + 1),
                  random_formats[format].scales, random_at(job->seed, 2ULL * panel + 1));
    for (int row = 0; matrix->row_scales && row < PANEL_ROWS; row++) {
        matrix->row_scales[(size_t)panel * PANEL_ROWS + row] = 1;
    }
    matrix->global_scales[panel] = job->deviation / sqrtf(random_formats[format].mean_square);
}

bool cpu_matrix_randomize(Device *device, Matrix *matrix, uint64_t seed, float deviation,
                          Error *error)
{
    (void)error;
    RandomBits scales = random_formats[matrix->shape.format].scales;
    memset(((CpuMatrix *)matrix)->largest_scales, (uint8_t)(scales.kept | scales.forced),
           matrix->shape.experts);
    Randomizing job = {.matrix = cpu_matrix(matrix), .seed = seed, .deviation = deviation};
    thread_pool_run(cpu_device(device)->pool, matrix->shape.experts * job.matrix->panels_per_expert,
                    randomize_panel, &job);
    return true;
}

/* narrow_weight(), in steps that every vector unit has. Adding a number whose last place is that of
 * E4M3 does the rounding. The factor keeps all weights below the largest E4M3. */
static inline float round_weight(float weight, float factor)
{
    const int32_t exponent_bits = 0x7F800000;
    float scaled = weight * factor;
    int32_t octave = (int32_t)float_to_bits(scaled) & exponent_bits;
    float large = float_from_bits(MAX(octave, (int32_t)float_to_bits(0x1p-6F))) * 0x1.8p20F;
    return ((scaled + large) - large) / factor;
}

void panel_widen_fp4(const CpuMatrix *matrix, size_t panel, int first_column, bool to_e4m3,
                     float *widened)
{
    Format format = matrix->matrix.shape.format;
    const uint8_t *values = panel_values(matrix, panel);
    const uint8_t *scales = panel_scales(matrix, panel);
    for (int word = 0; word < MATRIX_COLUMN_UNIT; word += FP4_WORD_COLUMNS) {
        int column = first_column + word;
        const uint8_t *word_scales = scales + column / format_group(format) * PANEL_ROWS;
        for (int row = 0; row < PANEL_ROWS; row++) {
            float scale = fp4_scale_to_float(format, word_scales[row]);
            size_t first_code = (size_t)column * PANEL_ROWS + row * FP4_WORD_COLUMNS;
            for (int i = 0; i < FP4_WORD_COLUMNS; i++) {
                widened[(word + i) * PANEL_ROWS + row] =
                    e2m1_to_float(fp4_code_at(values, first_code + i)) * scale;
            }
        }
    }
    if (to_e4m3) {
        uint8_t largest = matrix->largest_scales[panel / matrix->panels_per_expert];
        float factor = narrow_weight_factor(fp4_scale_to_float(format, largest));
        for (int i = 0; i < MATRIX_COLUMN_UNIT * PANEL_ROWS; i++) {
            widened[i] = round_weight(widened[i], factor);
        }
    }
}

void cpu_matrix_read_row(const CpuMatrix *matrix, int row, float *values)
{
    const MatrixShape *shape = &matrix->matrix.shape;
    assert(!format_is_quantized(shape->format) && row >= 0 && row < matrix_rows(shape));
    int panel = row / PANEL_ROWS;
    StoredRows transposed = {
        .format = shape->format,
        .rows = shape->columns,
        .columns = PANEL_ROWS,
        .values = panel_values(matrix, panel),
    };
    for (int i = 0; i < shape->columns; i++) {
        values[i] = stored_element(&transposed, i, row % PANEL_ROWS) * matrix->global_scales[panel];
    }
}
