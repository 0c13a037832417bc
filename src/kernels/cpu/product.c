/* The inputs are cut into tiles of up to TILE_INPUTS rows that use the same expert or group, and
 * the outputs into strips of up to STRIP_PANELS panels. There are two parallel loops.
 *
 *  1. Each tile's inputs are normed and packed: as QuantizedGroup [group][input] for the integer
 *     path, and otherwise as FP32 [input][column].
 *  2. Each strip of each tile is multiplied into sums on the stack, and finished there: the global
 *     scale, the bias, the gate, and the add to the output.
 *
 * A packed tile stays in the L2 cache while the weights stream past it. Decode is the same code,
 * with a tile of one row, whose strips are joined into long runs through memory. Narrowed rows have
 * tiles of their own, and are multiplied in FP32: that is for measuring what a GPU's arithmetic
 * costs, and saves no time. */
#include "kernels/cpu/product.h"

#include <stdalign.h>

#include "kernels/cpu/floats.h"

enum {
    STRIP_PANELS = 4,
    STRIP_ROWS = STRIP_PANELS * PANEL_ROWS,
    TASKS_PER_THREAD = 8,
    PART_INPUTS = 8, /* their QuantizedGroups fill whole cache lines */
    /* After each FP32 row, so that rows a power of two long do not share cache sets. */
    ROW_PADDING_BYTES = 64,
};

struct Tile {
    int expert;
    int group;
    int first_row;
    int row_count;
    int first_packed; /* row */
    bool narrowed;
};

typedef struct {
    alignas(64) float values[TILE_INPUTS * STRIP_ROWS];
    size_t stride; /* from one input's to the next's */
} Sums;

/* Some panels of the tile's expert. */
typedef struct {
    const Tile *tile;
    int first_panel;
    int panel_count;
} Strip;

static float *sums_of(Sums *sums, int input)
{
    return sums->values + input * sums->stride;
}

static int group_count(const Product *product)
{
    return MAX(product->groups, 1);
}

/* Of the output. */
static int group_width(const Product *product)
{
    return product->output.rows.width / group_count(product);
}

void product_plan(Product *product, CpuDevice *cpu, int most_rows)
{
    const MatrixShape *shape = &product->matrix->shape;
    assert(product->groups > 0 ? product->input.rows.width >= product->groups * shape->columns
                               : product->input.rows.width == shape->columns);
    assert(product->output.rows.width == matrix_output_width(shape));
    product->cpu = cpu;
    product->quantized = format_is_fp4(shape->format) && !cpu->float32;
    product->packed_row_bytes = product->quantized && !product->narrowing.bits
                                    ? shape->columns / GROUP_COLUMNS * sizeof(QuantizedGroup)
                                    : shape->columns * sizeof(float) + ROW_PADDING_BYTES;
    product->strips = DIVIDE_UP(group_width(product), STRIP_ROWS);

    HostDevice *host = &cpu->host;
    int runs = (product->narrowing.bits ? 2 : 1) * shape->experts;
    size_t groups = group_count(product);
    product->tiles = host_take(host, groups * (most_rows / TILE_INPUTS + runs), sizeof(Tile));
    product->packed = host_take(host, groups * most_rows, product->packed_row_bytes);
    product->normed = host_take(host, (size_t)cpu->threads * shape->columns, sizeof(float));
}

static void *packed_tile(const Product *product, const Tile *tile)
{
    return product->packed + tile->first_packed * product->packed_row_bytes;
}

/* Tiles are packed whole, unless that would leave threads idle. */
static int count_parts(const Product *product)
{
    if (product->tile_count >= product->cpu->threads) {
        return 1;
    }
    int most_rows = 1;
    for (int i = 0; i < product->tile_count; i++) {
        most_rows = MAX(most_rows, product->tiles[i].row_count);
    }
    return DIVIDE_UP(most_rows, PART_INPUTS);
}

static void pack_part(void *context, int index, int thread)
{
    const Product *product = context;
    const Routines *routines = product->cpu->routines;
    const Tile *tile = &product->tiles[index / product->parts];
    int first = index % product->parts * PART_INPUTS;
    int end = product->parts > 1 ? MIN(first + PART_INPUTS, tile->row_count) : tile->row_count;
    int columns = product->matrix->shape.columns;
    float *normed = product->normed + (size_t)thread * columns;
    char *packed = packed_tile(product, tile);

    for (int i = first; i < end; i++) {
        int row = tile->first_row + i;
        int source = product->sources ? product->sources[row] : row;
        const float *values = row_at(product->input.rows, source) + tile->group * columns;
        if (product->input.norm.weight) {
            routines->normalize(normed, values, columns, product->input.norm);
            values = normed;
        }
        if (product->quantized && !tile->narrowed) {
            routines->quantize((QuantizedGroup *)packed + i, tile->row_count, values, columns);
            continue;
        }
        float *copy =
            memcpy(packed + i * product->packed_row_bytes, values, columns * sizeof *values);
        if (tile->narrowed) {
            const float *scales = product->input_scales;
            narrow_row(copy, columns, product->narrowing.bits,
                       scales ? scales[tile->expert] : product->narrowing.input_scale);
        }
    }
}

/* For --dtype float32 and narrowed rows, where accuracy matters and speed does not. */
static void multiply_widened(const Product *product, size_t first_panel, bool to_e4m3,
                             const FloatPanels *whole)
{
    float widened[MATRIX_COLUMN_UNIT * PANEL_ROWS];
    FloatPanels piece = *whole;
    piece.format = FORMAT_F32;
    piece.values = widened;
    piece.panel_count = 1;
    piece.columns = MATRIX_COLUMN_UNIT;
    for (int panel = 0; panel < whole->panel_count; panel++) {
        for (int column = 0; column < whole->columns; column += MATRIX_COLUMN_UNIT) {
            panel_widen_fp4(cpu_matrix(product->matrix), first_panel + panel, column, to_e4m3,
                            widened);
            piece.inputs = whole->inputs + column;
            piece.sums = whole->sums + panel * PANEL_ROWS;
            product->cpu->routines->multiply_float(&piece);
        }
    }
}

static size_t first_panel_in_matrix(const Product *product, Strip strip)
{
    return (size_t)strip.tile->expert * cpu_matrix(product->matrix)->panels_per_expert +
           strip.first_panel;
}

static void multiply_quantized(const Product *product, Strip strip, Sums *sums)
{
    const CpuMatrix *matrix = cpu_matrix(product->matrix);
    size_t first_panel = first_panel_in_matrix(product, strip);
    product->cpu->routines->multiply_fp4(&(Fp4Panels){
        .format = matrix->matrix.shape.format,
        .values = panel_values(matrix, first_panel),
        .scales = panel_scales(matrix, first_panel),
        .panel_count = strip.panel_count,
        .columns = matrix->matrix.shape.columns,
        .inputs = packed_tile(product, strip.tile),
        .input_count = strip.tile->row_count,
        .sums = sums->values,
        .sum_stride = sums->stride,
    });
}

static void multiply_fp8(const Product *product, size_t first_panel, const FloatPanels *whole)
{
    const CpuMatrix *matrix = cpu_matrix(product->matrix);
    product->cpu->routines->multiply_fp8(&(Fp8Panels){
        .format = whole->format,
        .values = whole->values,
        .scales = panel_scales(matrix, first_panel),
        .row_scales = matrix->row_scales ? matrix->row_scales + first_panel * PANEL_ROWS : NULL,
        .panel_count = whole->panel_count,
        .columns = whole->columns,
        .inputs = whole->inputs,
        .input_stride = whole->input_stride,
        .input_count = whole->input_count,
        .sums = whole->sums,
        .sum_stride = whole->sum_stride,
    });
}

static void multiply_floats(const Product *product, Strip strip, Sums *sums)
{
    const MatrixShape *shape = &product->matrix->shape;
    size_t first_panel = first_panel_in_matrix(product, strip);
    FloatPanels panels = {
        .format = shape->format,
        .values = panel_values(cpu_matrix(product->matrix), first_panel),
        .panel_count = strip.panel_count,
        .panel_stride = (size_t)shape->columns * PANEL_ROWS,
        .column_stride = PANEL_ROWS,
        .lookahead = WEIGHT_LOOKAHEAD_BYTES,
        .columns = shape->columns,
        .inputs = packed_tile(product, strip.tile),
        .input_stride = product->packed_row_bytes / sizeof(float),
        .input_count = strip.tile->row_count,
        .sums = sums->values,
        .sum_stride = sums->stride,
    };
    memset(sums->values, 0, strip.tile->row_count * sums->stride * sizeof *sums->values);
    if (format_is_fp4(shape->format)) {
        bool to_e4m3 = strip.tile->narrowed && product->narrowing.bits == 8;
        multiply_widened(product, first_panel, to_e4m3, &panels);
    } else if (format_is_fp8(shape->format)) {
        multiply_fp8(product, first_panel, &panels);
    } else {
        product->cpu->routines->multiply_float(&panels);
    }
}

/* Whole panels have a fixed length, which the compiler turns into vectors. */
static void add_floats(float *restrict to, const float *restrict from, int count)
{
    int whole = count / PANEL_ROWS * PANEL_ROWS;
    for (int i = 0; i < whole; i++) {
        to[i] += from[i];
    }
    for (int i = whole; i < count; i++) {
        to[i] += from[i];
    }
}

/* With the global scales and the bias. */
static void multiply_strip(const Product *product, Strip strip, Sums *sums)
{
    const float *global_scales =
        cpu_matrix(product->matrix)->global_scales + first_panel_in_matrix(product, strip);
    __builtin_prefetch(global_scales);
    sums->stride = (size_t)strip.panel_count * PANEL_ROWS;
    if (product->quantized && !strip.tile->narrowed) {
        multiply_quantized(product, strip, sums);
    } else {
        multiply_floats(product, strip, sums);
    }
    int first = strip.first_panel * PANEL_ROWS;
    int all_rows = matrix_rows(&product->matrix->shape);
    int width = MIN(strip.panel_count * PANEL_ROWS, all_rows - first);
    for (int row = 0; row < strip.tile->row_count; row++) {
        float *values = sums_of(sums, row);
        for (int panel = 0; panel < strip.panel_count; panel++) {
            float scale = global_scales[panel];
            for (int i = 0; i < PANEL_ROWS; i++) {
                values[panel * PANEL_ROWS + i] *= scale;
            }
        }
        if (product->bias) {
            add_floats(values, product->bias + (size_t)strip.tile->expert * all_rows + first,
                       width);
        }
    }
}

/* gate * sigmoid(slope * gate) is the SiLU of slope * gate, over the slope. */
static void activate(const Product *product, float *restrict gates, float *restrict ups, int count)
{
    Activation activation = product->matrix->shape.activation;
    if (activation.limit > 0 || activation.slope != 0 || activation.up_offset != 0) {
        float limit = activation.limit > 0 ? activation.limit : INFINITY;
        float slope = factor_or_one(activation.slope);
        for (int i = 0; i < count; i++) {
            gates[i] = (gates[i] > limit ? limit : gates[i]) * slope;
            ups[i] = fabsf(ups[i]) > limit ? copysignf(limit, ups[i]) : ups[i];
            ups[i] = (ups[i] + activation.up_offset) / slope;
        }
    }
    product->cpu->routines->gate(gates, ups, count);
}

/* `count` strips from `index` on, as one. */
static void run_strip(const Product *product, const Tile *tile, int index, int count)
{
    const Rows *output = &product->output.rows;
    int first = tile->group * group_width(product) + index * STRIP_ROWS;
    int width = MIN(count * STRIP_ROWS, group_width(product) - index * STRIP_ROWS);
    Strip strip = {tile, first / PANEL_ROWS, DIVIDE_UP(width, PANEL_ROWS)};

    Sums sums;
    multiply_strip(product, strip, &sums);
    if (product->matrix->shape.gated) {
        Sums ups;
        strip.first_panel += output->width / PANEL_ROWS;
        multiply_strip(product, strip, &ups);
        for (int row = 0; row < tile->row_count; row++) {
            activate(product, sums_of(&sums, row), sums_of(&ups, row), width);
        }
    }
    for (int row = 0; row < tile->row_count; row++) {
        float *to = (float *)output->data + (size_t)(tile->first_row + row) * output->width + first;
        if (product->output.add) {
            add_floats(to, sums_of(&sums, row), width);
        } else {
            memcpy(to, sums_of(&sums, row), width * sizeof *to);
        }
    }
}

/* Tasks shrink steadily. The first are long runs through memory, which prefetch well, and the last
 * are short, so that the threads finish together. */
static int64_t first_strip_of_task(const Product *product, int task)
{
    int64_t strips = (int64_t)product->tile_count * product->strips;
    int64_t tasks = product->task_count;
    int64_t left = tasks - task;
    return strips - left - (strips - tasks) * left * left / (tasks * tasks);
}

static void run_strips(void *context, int task, int thread)
{
    (void)thread;
    const Product *product = context;
    int64_t end = first_strip_of_task(product, task + 1);
    for (int64_t next = first_strip_of_task(product, task); next < end;) {
        const Tile *tile = &product->tiles[next / product->strips];
        int index = (int)(next % product->strips);
        int most = tile->row_count == 1 ? TILE_INPUTS : 1; /* as many as fit in Sums */
        int count = (int)MIN(MIN(most, product->strips - index), end - next);
        run_strip(product, tile, index, count);
        next += count;
    }
}

/* Cuts a run of rows into tiles. */
static void add_tiles(Product *product, Tile run)
{
    for (int done = 0; done < run.row_count; done += TILE_INPUTS) {
        Tile tile = run;
        tile.first_row += done;
        tile.first_packed += done;
        tile.row_count = MIN(TILE_INPUTS, run.row_count - done);
        product->tiles[product->tile_count++] = tile;
    }
}

static int first_narrowed(const Product *product, int first_row, int end_row)
{
    int row = product->narrowing.bits ? first_row : end_row;
    while (row < end_row &&
           (product->origins ? product->origins[row] : row) < product->generated_rows) {
        row++;
    }
    return row;
}

void product_run(Product *product, int rows)
{
    product->tile_count = 0;
    const int32_t *starts = product->expert_starts;
    for (int expert = 0; expert < product->matrix->shape.experts; expert++) {
        int first = starts ? starts[expert] : 0;
        int end = starts ? starts[expert + 1] : rows;
        int middle = first_narrowed(product, first, end);
        for (int group = 0; group < group_count(product); group++) {
            int packed = group * rows;
            add_tiles(product, (Tile){expert, group, first, middle - first, packed + first, false});
            add_tiles(product, (Tile){expert, group, middle, end - middle, packed + middle, true});
        }
    }
    CpuDevice *cpu = product->cpu;
    product->task_count = (int)MIN((int64_t)product->tile_count * product->strips,
                                   (int64_t)cpu->threads * TASKS_PER_THREAD);
    product->parts = count_parts(product);
    thread_pool_run(cpu->pool, product->tile_count * product->parts, pack_part, product);
    thread_pool_run(cpu->pool, product->task_count, run_strips, product);
}
