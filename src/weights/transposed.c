/* A matrix that is stored transposed. Its source is streamed as any other, and turned on the way.
 */
#include <stdlib.h>

#include "base/memory.h"
#include "weights/checkpoint_internal.h"

enum {
    TILE_ROWS = 32, /* of the source: that many of its cache lines stay in use */
};

StoredMatrix stored_matrix_transpose(const StoredMatrix *matrix)
{
    assert(!stored_matrix_is_transposed(matrix) && matrix->kept_columns.count == 0);
    const StoredRows *source = &matrix->stored;
    StoredMatrix turned = *matrix;
    turned.transposition = (Transposition){.source = *source, .step = 1};
    bool widens = format_is_quantized(source->format) && !matrix->groups_run_down;
    turned.stored = (StoredRows){
        .format = widens ? FORMAT_F32 : source->format,
        .rows = source->columns,
        .columns = source->rows,
        .global_scale = widens ? 1 : source->global_scale,
    };
    return turned;
}

typedef struct {
    Transposition from;
    StoredRows to;
} Turning;

static bool turn_piece(void *context, int first_row, const StoredRows *piece, Error *error)
{
    (void)error;
    const Turning *turning = context;
    size_t bytes = format_value_bytes(turning->to.format, 1);
    for (int tile = 0; tile < piece->rows; tile += TILE_ROWS) {
        for (int row = 0; row < turning->to.rows; row++) {
            int column = turning->from.first_column + row * turning->from.step;
            char *to = (char *)turning->to.values +
                       ((size_t)row * turning->to.columns + first_row) * bytes;
            for (int i = tile; i < MIN(tile + TILE_ROWS, piece->rows); i++) {
                size_t at = (size_t)i * piece->columns + column;
                if (bytes == sizeof(uint16_t)) {
                    memcpy(to + i * bytes, (const char *)piece->values + at * bytes,
                           sizeof(uint16_t));
                } else {
                    float value = stored_element(piece, i, column);
                    memcpy(to + i * bytes, &value, sizeof value);
                }
            }
        }
    }
    return true;
}

/* `from` has `lines` lines, each with a byte for every column of the source. They become that many
 * neighbours in each row of `to`. */
static void turn_bytes(const Turning *turning, const uint8_t *from, size_t lines, uint8_t *to,
                       size_t row_bytes)
{
    size_t line_bytes = turning->from.source.columns;
    for (size_t tile = 0; tile < lines; tile += TILE_ROWS) {
        size_t end = MIN(tile + TILE_ROWS, lines);
        for (int row = 0; row < turning->to.rows; row++) {
            int column = turning->from.first_column + row * turning->from.step;
            for (size_t line = tile; line < end; line++) {
                to[row * row_bytes + line] = from[line * line_bytes + column];
            }
        }
    }
}

/* For a source whose groups run down. */
static bool turn_quantized_piece(void *context, int first_row, const StoredRows *piece,
                                 Error *error)
{
    (void)error;
    const Turning *turning = context;
    const StoredRows *to = &turning->to;
    Format format = to->format;
    turn_bytes(turning, piece->values, format_value_bytes(format, piece->rows),
               (uint8_t *)to->values + format_value_bytes(format, first_row),
               format_value_bytes(format, to->columns));
    if (to->scales) {
        turn_bytes(turning, piece->scales, format_scale_bytes(format, piece->rows),
                   (uint8_t *)to->scales + format_scale_bytes(format, first_row),
                   format_scale_bytes(format, to->columns));
    }
    return true;
}

/* Gives every weight of `rows` the one scale of the source's expert. */
static ScaleGrid turn_grid(const ScaleGrid *source, const StoredRows *rows)
{
    return (ScaleGrid){
        .tensor = source->tensor,
        .block_rows = rows->rows,
        .block_columns = rows->columns,
        .stack_rows = rows->rows,
        .first_row = source->first_row / source->stack_rows * rows->rows,
        .columns = rows->columns,
    };
}

bool transposed_read(Checkpoint *checkpoint, const StoredMatrix *matrix, StoredMatrix *turned,
                     Error *error)
{
    StoredMatrix source = *matrix;
    source.stored = matrix->transposition.source;
    source.transposition = (Transposition){0};
    source.kept_columns = (Extent){0};
    if (matrix->kept_columns.count > 0) {
        source =
            stored_matrix_slice(&source, matrix->kept_columns.first, matrix->kept_columns.count);
    }
    *turned =
        (StoredMatrix){.name = matrix->name, .values = matrix->values, .stored = matrix->stored};
    StoredRows *rows = &turned->stored;
    rows->columns = source.stored.rows;
    size_t value_bytes = format_value_bytes(rows->format, (size_t)rows->rows * rows->columns);
    size_t scale_bytes = format_is_fp4(rows->format) ? stored_scale_bytes(rows) : 0;
    uint8_t *memory = memory_new(value_bytes + scale_bytes, 1);
    rows->values = memory;
    rows->scales = scale_bytes > 0 ? memory + value_bytes : NULL;
    if (rows->format == FORMAT_FP8) {
        turned->grid = turn_grid(&source.grid, rows);
    }
    RowSink sink = {
        .format = source.stored.format,
        .write = matrix->groups_run_down ? turn_quantized_piece : turn_piece,
        .context = &(Turning){matrix->transposition, *rows},
    };
    return checkpoint_stream(checkpoint, &source, &sink, error);
}
