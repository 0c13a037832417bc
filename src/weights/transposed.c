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
    turned.stored = (StoredRows){
        .format = format_is_quantized(source->format) ? FORMAT_F32 : source->format,
        .rows = source->columns,
        .columns = source->rows,
        .global_scale = 1,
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

bool transposed_read(Checkpoint *checkpoint, const StoredMatrix *matrix, StoredRows *rows,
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
    *rows = matrix->stored;
    rows->columns = source.stored.rows;
    rows->values = memory_new(rows->rows, format_value_bytes(rows->format, rows->columns));
    RowSink sink = {
        .format = source.stored.format,
        .write = turn_piece,
        .context = &(Turning){matrix->transposition, *rows},
    };
    return checkpoint_stream(checkpoint, &source, &sink, error);
}
