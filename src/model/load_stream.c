/* Sends a checkpoint's matrices to the device. Mapping a file's pages and copying them out takes
 * one thread several times as long as the bus needs, so a GPU is fed by several. */
#include <pthread.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/thread_pool.h"
#include "model/reader.h"
#include "weights/quantize.h"

enum {
    SLICE_ROWS = 16 * STREAM_ROW_UNIT,
    MAX_COPYING_THREADS = 8,
};

/* Some rows of one part of a weight: the work of one thread. */
typedef struct {
    PartIndex index;
    int first_row;
    StoredMatrix stored;
} Slice;

/* The weights on their way to the device, one at a time. */
typedef struct {
    const Reader *reader;
    ThreadPool *pool;
    uint64_t total_bytes;
    const Weight *weight;
    Slice *slices;
    size_t count;
    size_t capacity;
    float global_scale;   /* for the slices that are quantized, which are of one expert */
    pthread_mutex_t lock; /* for the two below */
    size_t first_failed;  /* so that the same fault is reported however the threads ran */
    Error error;
} Transfer;

typedef struct {
    const Transfer *transfer;
    const Slice *slice;
    bool shows_progress;
} Destination;

static bool write_piece(void *context, int first_row, const StoredRows *rows, Error *error)
{
    const Destination *destination = context;
    const Reader *reader = destination->transfer->reader;
    uint64_t streamed =
        checkpoint_streamed_bytes(reader->checkpoint) * reader->load->blueprint->split.ranks;
    if (destination->shows_progress && streamed < destination->transfer->total_bytes) {
        log_progress(&reader->load->options->log, LOAD_JOB, streamed,
                     destination->transfer->total_bytes);
    }

    MatrixPiece piece = {
        .expert = destination->slice->index.expert,
        .part = destination->slice->index.part,
        .first_row = destination->slice->first_row + first_row,
        .stored = *rows,
    };
    Device *device = reader->load->device;
    return load_goes_on(reader->load, error) &&
           device->methods->matrix_write(device, destination->transfer->weight->matrix, &piece,
                                         error);
}

static bool is_quantized_here(const Weight *weight, const StoredMatrix *stored)
{
    return format_is_quantized(weight->shape.format) &&
           weight->shape.format != stored->stored.format;
}

/* Of what this rank holds of a part: the rows from `row` on, as far as they lie together. */
static bool find_held(const Reader *reader, const Weight *weight, PartIndex index, int row,
                      StoredMatrix *held, Error *error)
{
    const WeightPart *part = &weight->spec.parts[index.part];
    Cut cut = cut_resolve(part->cut, part->rows);
    const Extent *run = cut.runs;
    for (; row >= run->count; run++) {
        row -= run->count;
    }
    StoredMatrix found;
    if (!reader_find_rows(reader, weight, index, run->first + row, &found, error)) {
        return false;
    }
    found = stored_matrix_slice(&found, 0, MIN(found.stored.rows, run->count - row));
    *held = stored_matrix_narrow(
        &found, cut_resolve(weight->spec.column_cut, weight->spec.columns).runs[0]);
    return true;
}

static int rows_held(const Weight *weight, int part)
{
    return cut_size(weight->spec.parts[part].cut, weight->spec.parts[part].rows);
}

/* A rank measures only its own cut. The scale is a power of two, so a smaller one changes no weight
 * but those of the very smallest groups, which it rounds better. */
bool reader_global_scale(const Reader *reader, const Weight *weight, int expert, float *scale,
                         Error *error)
{
    Format format = weight->shape.format;
    float largest = 0;
    for (int part = 0; format == FORMAT_NVFP4 && part < weight->shape.part_count; part++) {
        StoredMatrix held;
        for (int row = 0; row < rows_held(weight, part); row += held.stored.rows) {
            if (!find_held(reader, weight, (PartIndex){expert, part}, row, &held, error) ||
                (is_quantized_here(weight, &held) &&
                 !checkpoint_measure(reader->checkpoint, &held, &largest, error))) {
                return false;
            }
        }
    }
    *scale = quantize_global_scale(format, largest);
    return true;
}

static void stream_slice(void *context, int index, int thread)
{
    Transfer *transfer = context;
    const Slice *slice = &transfer->slices[index];
    Destination destination = {transfer, slice, thread == 0};
    RowSink sink = {
        .format = transfer->weight->shape.format,
        .global_scale = transfer->global_scale,
        .pool = is_quantized_here(transfer->weight, &slice->stored) ? transfer->pool : NULL,
        .write = write_piece,
        .context = &destination,
    };
    Error error;
    if (!checkpoint_stream(transfer->reader->checkpoint, &slice->stored, &sink, &error)) {
        pthread_mutex_lock(&transfer->lock);
        if ((size_t)index < transfer->first_failed) {
            transfer->first_failed = index;
            transfer->error = error;
        }
        pthread_mutex_unlock(&transfer->lock);
    }
}

static void add_slices(Transfer *transfer, PartIndex index, int first_row, const StoredMatrix *part)
{
    static_assert(STREAM_ROW_UNIT % MATRIX_ROW_UNIT == 0, "a device takes whole units of rows");
    int rows = part->stored.rows;
    /* Each slice of those would read all of its source. */
    int most = part->compressed.codec || stored_matrix_is_transposed(part) ? rows : SLICE_ROWS;
    for (int first = 0; first < rows; first += most) {
        transfer->slices = memory_grow(transfer->slices, &transfer->capacity, transfer->count + 1,
                                       sizeof *transfer->slices);
        transfer->slices[transfer->count++] = (Slice){
            index, first_row + first, stored_matrix_slice(part, first, MIN(most, rows - first))};
    }
}

/* Sends the slices that have been added. The threads either quantize one slice together, or copy a
 * slice each. */
static bool run_transfer(Transfer *transfer, bool quantizing, Error *error)
{
    if (transfer->reader->load->device->writes_in_parallel && !quantizing) {
        thread_pool_run(transfer->pool, (int)transfer->count, stream_slice, transfer);
    } else {
        for (size_t i = 0; i < transfer->count && transfer->first_failed == SIZE_MAX; i++) {
            stream_slice(transfer, (int)i, 0);
        }
    }
    transfer->count = 0;
    if (transfer->first_failed != SIZE_MAX) {
        *error = transfer->error;
        return false;
    }
    return true;
}

/* An expert to be quantized is sent at once, while measuring it has left it in the caches. */
static bool add_expert(Transfer *transfer, int expert, Error *error)
{
    const Weight *weight = transfer->weight;
    bool quantizing = false;
    for (int part = 0; part < weight->shape.part_count; part++) {
        PartIndex index = {expert, part};
        StoredMatrix held;
        for (int row = 0; row < rows_held(weight, part); row += held.stored.rows) {
            if (!find_held(transfer->reader, weight, index, row, &held, error)) {
                return false;
            }
            add_slices(transfer, index, row, &held);
            quantizing |= is_quantized_here(weight, &held);
        }
    }
    return !quantizing ||
           (reader_global_scale(transfer->reader, weight, expert, &transfer->global_scale, error) &&
            run_transfer(transfer, true, error));
}

static bool stream_weight(Transfer *transfer, Weight *weight, Error *error)
{
    transfer->weight = weight;
    bool ok = load_create_matrix(transfer->reader->load, weight, error);
    for (int expert = 0; ok && expert < weight->shape.experts; expert++) {
        ok = add_expert(transfer, expert, error);
    }
    return ok && run_transfer(transfer, false, error);
}

static int count_threads(const Load *load)
{
    int threads = load->options->threads ? load->options->threads : thread_pool_usable_cores();
    Quantization wanted = load->options->quantization;
    if ((wanted != QUANTIZATION_NONE && !load->recipe->quantized) ||
        load->options->module_format_count > 0) {
        return threads;
    }
    return load->device->writes_in_parallel ? MIN(threads, MAX_COPYING_THREADS) : 1;
}

bool reader_stream_all(const Reader *reader, Error *error)
{
    const Load *load = reader->load;
    Transfer transfer = {
        .reader = reader,
        .pool = thread_pool_create(count_threads(load), error),
        .total_bytes = checkpoint_total_bytes(reader->checkpoint),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .first_failed = SIZE_MAX,
    };
    bool ok = transfer.pool != NULL;
    for (Weight *weight = load->blueprint->parameters.weights; ok && weight;
         weight = weight->next) {
        ok = !weight_needs_matrix(weight) || stream_weight(&transfer, weight, error);
    }
    if (ok) {
        log_progress(&load->options->log, LOAD_JOB, transfer.total_bytes, transfer.total_bytes);
    }
    thread_pool_destroy(transfer.pool);
    free(transfer.slices);
    return ok;
}
