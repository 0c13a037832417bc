/* Reads a checkpoint's matrix piece by piece, and checks and converts it on the way. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "weights/checkpoint_internal.h"
#include "weights/quantize.h"

enum {
    PIECE_ELEMENTS = 4 * 1024 * 1024,
    PIECE_BYTES = 8 * 1024 * 1024,
    LARGEST_E4M3 = 0x7E, /* above it lie NaN and the negative numbers */
    LARGEST_E8M0 = 252,  /* above it, six times the scale is infinite */
    SCALE_BLOCK = 64,
};

StoredMatrix stored_matrix_slice(const StoredMatrix *matrix, int first_row, int rows)
{
    const StoredRows *whole = &matrix->stored;
    assert(first_row >= 0 && rows >= 0 && rows <= whole->rows - first_row);
    size_t skipped = (size_t)first_row * (size_t)(1 + matrix->row_gap) * (size_t)whole->columns;
    StoredMatrix slice = *matrix;
    slice.stored.rows = rows;
    if (stored_matrix_is_transposed(matrix)) {
        slice.transposition.first_column += first_row * matrix->transposition.step;
        return slice;
    }
    slice.grid.first_row += first_row;
    slice.compressed.first_row += first_row;
    slice.stored.values = (const char *)whole->values + format_value_bytes(whole->format, skipped);
    if (whole->scales) {
        slice.stored.scales = whole->scales + format_scale_bytes(whole->format, skipped);
    }
    slice.stored.bases = whole->bases ? whole->bases + first_row : NULL;
    return slice;
}

StoredMatrix stored_matrix_narrow(const StoredMatrix *matrix, Extent columns)
{
    assert(columns.count > 0 && extent_end(columns) <= matrix->stored.columns);
    StoredMatrix narrow = *matrix;
    narrow.kept_columns = columns.count < matrix->stored.columns ? columns : (Extent){0};
    return narrow;
}

StoredMatrix stored_matrix_unweave(const StoredMatrix *matrix, int index, int count)
{
    StoredMatrix strand = stored_matrix_slice(matrix, index, matrix->stored.rows / count);
    if (stored_matrix_is_transposed(matrix)) {
        strand.transposition.step *= count;
        return strand;
    }
    assert(format_is_fp4(matrix->stored.format) && matrix->row_gap == 0);
    strand.row_gap = count - 1;
    return strand;
}

static StoredMatrix piece_at(const StoredMatrix *matrix, int first_row)
{
    int units = MAX(1, PIECE_ELEMENTS / STREAM_ROW_UNIT / matrix->stored.columns);
    int rows = MIN(units * STREAM_ROW_UNIT, matrix->stored.rows - first_row);
    return stored_matrix_slice(matrix, first_row, rows);
}

static size_t value_bytes(const StoredRows *stored)
{
    return format_value_bytes(stored->format, (size_t)stored->rows * (size_t)stored->columns);
}

static bool fetch_bytes(const Checkpoint *checkpoint, const char *name, const void *start,
                        size_t size, Error *error)
{
    return size == 0 || mapping_fetch(checkpoint_shard_of(checkpoint, start), start, size) ||
           error_errno(error, "%s: cannot read tensor %s", checkpoint->folder, name);
}

static void release_bytes(const Checkpoint *checkpoint, const void *start, size_t size)
{
    if (size > 0) {
        mapping_release(checkpoint_shard_of(checkpoint, start), start, size);
    }
}

/* A piece with the rows that lie between its own. */
static StoredRows span_of(const StoredMatrix *piece)
{
    StoredRows span = piece->stored;
    span.rows += (span.rows - 1) * piece->row_gap;
    return span;
}

/* A matrix's scales may lie in another shard than its values. */
static bool fetch(const Checkpoint *checkpoint, const StoredMatrix *piece, Error *error)
{
    StoredRows span = span_of(piece);
    return fetch_bytes(checkpoint, piece->name, span.values, value_bytes(&span), error) &&
           (!piece->scales || fetch_bytes(checkpoint, piece->scales->name, span.scales,
                                          stored_scale_bytes(&span), error));
}

static void release(const Checkpoint *checkpoint, const StoredMatrix *piece)
{
    StoredRows span = span_of(piece);
    release_bytes(checkpoint, span.values, value_bytes(&span));
    if (piece->scales) {
        release_bytes(checkpoint, span.scales, stored_scale_bytes(&span));
    }
}

static uint8_t largest_byte(const uint8_t *bytes, size_t count)
{
    uint8_t largest = 0;
    size_t i = 0;
    for (; i + SCALE_BLOCK <= count; i += SCALE_BLOCK) {
        for (size_t j = 0; j < SCALE_BLOCK;
             j++) { /* a fixed count, which the compiler vectorizes */
            largest = MAX(largest, bytes[i + j]);
        }
    }
    for (; i < count; i++) {
        largest = MAX(largest, bytes[i]);
    }
    return largest;
}

static bool check_scales(const StoredMatrix *piece, Error *error)
{
    StoredRows span = piece->stored;
    if (!isfinite(span.global_scale)) {
        return error_set(error, ERROR_INVALID,
                         "%s: tensor %.*s.weight_global_scale is a divisor, and must not be 0",
                         piece->values->file, (int)(strrchr(piece->name, '.') - piece->name),
                         piece->name);
    }
    bool is_nvfp4 = span.format == FORMAT_NVFP4;
    int largest = span.format == FORMAT_MXFP8 ? FP8_LARGEST_E8M0 : LARGEST_E8M0;
    const Tensor *tensor = piece->scales ? piece->scales : piece->compressed.streams[0];
    return largest_byte(span.scales, stored_scale_bytes(&span)) <=
               (is_nvfp4 ? LARGEST_E4M3 : largest) ||
           error_set(error, ERROR_INVALID, "%s: tensor %s has a scale that is %s or NaN",
                     tensor->file, tensor->name, is_nvfp4 ? "negative" : "far too large");
}

/* Room for the part of a piece that is wanted, where that does not lie in one run. */
typedef struct {
    Buffer values;
    Buffer scales;
} Gathered;

static void gathered_free(Gathered *gathered)
{
    buffer_free(&gathered->values);
    buffer_free(&gathered->scales);
}

/* The piece with its own rows next to each other, and only its kept columns. */
static StoredMatrix gather(const StoredMatrix *piece, Gathered *room)
{
    if (piece->row_gap == 0 && piece->kept_columns.count == 0) {
        return *piece;
    }
    Format format = piece->stored.format;
    Extent kept =
        piece->kept_columns.count ? piece->kept_columns : (Extent){0, piece->stored.columns};
    buffer_truncate(&room->values, 0);
    buffer_truncate(&room->scales, 0);
    for (int row = 0; row < piece->stored.rows; row++) {
        StoredRows one = stored_matrix_slice(piece, row, 1).stored;
        buffer_append(&room->values,
                      (const char *)one.values + format_value_bytes(format, kept.first),
                      format_value_bytes(format, kept.count));
        if (one.scales) {
            buffer_append(&room->scales, one.scales + format_scale_bytes(format, kept.first),
                          format_scale_bytes(format, kept.count));
        }
    }
    StoredMatrix gathered = *piece;
    gathered.row_gap = 0;
    gathered.kept_columns = (Extent){0};
    gathered.grid.first_column = kept.first;
    gathered.stored.columns = kept.count;
    gathered.stored.values = room->values.data;
    gathered.stored.scales = (const uint8_t *)room->scales.data;
    return gathered;
}

/* Checks a gathered piece. Unless it is quantized, raises `*largest` to its largest magnitude. */
static bool inspect(const Checkpoint *checkpoint, const StoredMatrix *piece, float *largest,
                    Error *error)
{
    const StoredRows *rows = &piece->stored;
    if (format_is_fp8(rows->format) && fp8_has_nan(rows)) {
        return error_set(error, ERROR_INVALID, "%s: tensor %s has a value that is NaN",
                         piece->values->file, piece->name);
    }
    if (format_is_quantized(rows->format)) {
        return piece->grid.tensor ||
               check_scales(piece, error); /* a grid is checked as it spreads */
    }
    float magnitude = quantize_largest(rows);
    *largest = MAX(*largest, magnitude);
    return isfinite(magnitude) ||
           error_set(error, ERROR_INVALID, "%s: tensor %s has a value that is not finite",
                     checkpoint->folder, piece->name);
}

bool checkpoint_measure(Checkpoint *checkpoint, const StoredMatrix *matrix, float *largest,
                        Error *error)
{
    if (stored_matrix_is_transposed(matrix)) {
        uint64_t streamed = checkpoint->streamed_bytes;
        StoredMatrix turned;
        bool ok = transposed_read(checkpoint, matrix, &turned, error) &&
                  inspect(checkpoint, &turned, largest, error);
        free((void *)turned.stored.values);
        checkpoint->streamed_bytes = streamed;
        return ok;
    }
    Gathered room = {0};
    bool ok = true;
    for (int row = 0; ok && row < matrix->stored.rows;) {
        StoredMatrix piece = piece_at(matrix, row);
        ok = fetch(checkpoint, &piece, error);
        if (ok) {
            StoredMatrix gathered = gather(&piece, &room);
            ok = inspect(checkpoint, &gathered, largest, error);
        }
        if (row > 0) { /* the first piece is needed again at once */
            release(checkpoint, &piece);
        }
        row += piece.stored.rows;
    }
    gathered_free(&room);
    return ok;
}

static StoredRows quantize_piece(Checkpoint *checkpoint, const StoredRows *source,
                                 const RowSink *sink)
{
    size_t elements = (size_t)source->rows * (size_t)source->columns;
    size_t values = format_value_bytes(sink->format, elements);
    size_t scales = format_scale_bytes(sink->format, elements);
    checkpoint->staging =
        memory_grow(checkpoint->staging, &checkpoint->staging_capacity, values + scales, 1);
    QuantizeTarget target = {
        .format = sink->format,
        .global_scale = sink->global_scale,
        .values = checkpoint->staging,
        .scales = checkpoint->staging + values,
    };
    return quantize_rows(source, &target, sink->pool);
}

static bool send_fp8(const StoredMatrix *piece, int first_row, const RowSink *sink, Error *error)
{
    StoredRows output = piece->stored;
    float *scales = NULL;
    bool ok = (!piece->grid.tensor || fp8_spread_scales(&piece->grid, &output, &scales, error)) &&
              sink->write(sink->context, first_row, &output, error);
    free(scales);
    return ok;
}

static bool send_piece(Checkpoint *checkpoint, const StoredMatrix *piece, int first_row,
                       const RowSink *sink, Error *error)
{
    float largest = 0;
    if (!inspect(checkpoint, piece, &largest, error)) {
        return false;
    }
    checkpoint->streamed_bytes +=
        value_bytes(&piece->stored) + (piece->scales ? stored_scale_bytes(&piece->stored) : 0);
    if (format_is_fp8(piece->stored.format)) {
        return send_fp8(piece, first_row, sink, error);
    }
    StoredRows output = piece->stored;
    if (sink->format != output.format) {
        output = quantize_piece(checkpoint, &piece->stored, sink);
    }
    return sink->write(sink->context, first_row, &output, error);
}

static bool stream_pieces(Checkpoint *checkpoint, const StoredMatrix *matrix, const RowSink *sink,
                          Error *error)
{
    Gathered room = {0};
    bool ok = true;
    for (int row = 0; ok && row < matrix->stored.rows;) {
        StoredMatrix piece = piece_at(matrix, row);
        ok = fetch(checkpoint, &piece, error);
        if (ok) {
            StoredMatrix gathered = gather(&piece, &room);
            ok = send_piece(checkpoint, &gathered, row, sink, error);
        }
        release(checkpoint, &piece);
        row += piece.stored.rows;
    }
    gathered_free(&room);
    return ok;
}

static bool expand_scales(Checkpoint *checkpoint, const CsfScales *csf, int rows, uint8_t *scales,
                          uint8_t *bases, Error *error)
{
    bool ok = true;
    for (int i = 0; ok && i < CSF_MAX_STREAMS && csf->streams[i]; i++) {
        const Tensor *stream = csf->streams[i];
        ok = fetch_bytes(checkpoint, stream->name, stream->data, stream->bytes, error);
    }
    ok = ok && csf_expand_rows(csf, (Extent){csf->first_row, rows}, scales, error);
    for (int row = 0; ok && row < rows; row++) {
        bases[row] = csf_base(csf, csf->first_row + row);
    }
    for (int i = 0; i < CSF_MAX_STREAMS && csf->streams[i]; i++) {
        release_bytes(checkpoint, csf->streams[i]->data, csf->streams[i]->bytes);
        checkpoint->streamed_bytes += csf->streams[i]->bytes * rows / csf->rows;
    }
    return ok;
}

static bool stream_transposed(Checkpoint *checkpoint, const StoredMatrix *matrix,
                              const RowSink *sink, Error *error)
{
    StoredMatrix turned;
    bool ok = transposed_read(checkpoint, matrix, &turned, error);
    for (int row = 0; ok && row < turned.stored.rows;) {
        StoredMatrix piece = piece_at(&turned, row);
        ok = send_piece(checkpoint, &piece, row, sink, error);
        row += piece.stored.rows;
    }
    free((void *)turned.stored.values);
    return ok;
}

bool checkpoint_stream(Checkpoint *checkpoint, const StoredMatrix *matrix, const RowSink *sink,
                       Error *error)
{
    const StoredRows *whole = &matrix->stored;
    bool quantizing = sink->format != whole->format;
    assert(!quantizing || (quantize_makes(sink->format) && !format_is_quantized(whole->format)));
    if (quantizing && whole->columns % format_group(sink->format) != 0) {
        return error_field(error, "quantization",
                           "tensor %s has %d columns, which is not a multiple of %d: load it "
                           "without --quantization",
                           matrix->name, whole->columns, format_group(sink->format));
    }
    if (stored_matrix_is_transposed(matrix)) {
        return stream_transposed(checkpoint, matrix, sink, error);
    }
    const Tensor *grid = matrix->grid.tensor;
    if (grid && !fetch_bytes(checkpoint, grid->name, grid->data, grid->bytes, error)) {
        return false;
    }
    if (!matrix->compressed.codec) {
        return stream_pieces(checkpoint, matrix, sink, error);
    }
    const CsfScales *csf = &matrix->compressed;
    uint8_t *scales = memory_new(csf->rows, csf->columns);
    uint8_t *bases = memory_new(whole->rows, 1);
    StoredMatrix expanded = *matrix;
    expanded.stored.bases = bases;
    expanded.stored.scales = scales + (size_t)csf->first_row * csf->columns;
    bool ok = expand_scales(checkpoint, csf, whole->rows, scales, bases, error) &&
              stream_pieces(checkpoint, &expanded, sink, error);
    free(scales);
    free(bases);
    return ok;
}

bool checkpoint_stream_bytes(const Checkpoint *checkpoint, const Tensor *tensor, ByteSink *write,
                             void *context, Error *error)
{
    for (size_t done = 0; done < tensor->bytes; done += PIECE_BYTES) {
        const uint8_t *start = tensor->data + done;
        size_t size = MIN(PIECE_BYTES, tensor->bytes - done);
        if (!fetch_bytes(checkpoint, tensor->name, start, size, error) ||
            !write(context, start, size, error)) {
            return false;
        }
        release_bytes(checkpoint, start, size);
    }
    return true;
}
