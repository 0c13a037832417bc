/* Reads a tower from its model's checkpoint. Its matrices differ from their tensors: some are
 * padded, and some are stored as convolutions. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/thread_pool.h"
#include "model/towers/tower.h"
#include "weights/quantize.h"

enum {
    SLICE_ROWS = 2 * STREAM_ROW_UNIT,
    MOST_PARTS = 2, /* a gate and an up */
};

/* A tower lies beside a nested language model, and some checkpoints have it at the top. */
static const Spelling SPELLINGS[] = {
    {".language_model.visual.", ".visual."},
    {"." TOWER_SCOPE ".", ".visual."},
    {0},
};

typedef struct {
    const Load *load;
    Checkpoint *checkpoint;
    ThreadPool *pool; /* for quantizing */
} TowerReader;

/* ---- Tensors ---- */

static bool refuse_infinite(const char *name, Error *error)
{
    return error_set(error, ERROR_INVALID, "tensor %s has a value that is not finite", name);
}

static bool read_floats(const TowerReader *reader, const char *name, int lines, int width,
                        float *values, Error *error)
{
    StoredRows stored;
    if (!checkpoint_view_flat(reader->checkpoint, name, lines, width, &stored, error)) {
        return false;
    }
    for (int i = 0; i < lines * width; i++) {
        values[i] = stored_element(&stored, i / width, i % width);
        if (!isfinite(values[i])) {
            return refuse_infinite(name, error);
        }
    }
    return true;
}

/* ---- Vectors ---- */

static bool read_vector(const TowerReader *reader, Vector *vector, Error *error)
{
    int lines = vector->lines > 0 ? vector->lines : vector->count;
    float *values = memory_new(vector->count, sizeof *values);
    bool ok = read_floats(reader, vector->name, lines, vector->count / lines, values, error) &&
              load_vector(reader->load, vector, values, error);
    free(values);
    return ok;
}

static bool read_bias(const TowerReader *reader, Weight *weight, Error *error)
{
    float *values = memory_new(weight_bias_count(weight), sizeof *values);
    bool ok = true;
    for (int part = 0; ok && part < weight->shape.part_count; part++) {
        char *name = string_format("%s.bias", weight_module(weight, (PartIndex){0, part}).text);
        ok = read_floats(reader, name, weight->spec.parts[part].rows, 1,
                         values + part * weight->shape.part_rows[0], error);
        free(name);
    }
    ok = ok && load_floats(reader->load, values, weight_bias_count(weight), &weight->bias, error);
    free(values);
    return ok;
}

/* ---- Matrices ---- */

/* Copies stored rows into zeroed ones as wide as the matrix. In a convolution over so many patches,
 * a channel's weights are neighbours, and in the matrix a patch's are. */
static void arrange(char *to, int columns, const StoredRows *from, int patches)
{
    size_t element = format_value_bytes(from->format, 1);
    int channels = from->columns / patches;
    for (int row = 0; row < from->rows; row++) {
        const char *stored = (const char *)from->values + (size_t)row * from->columns * element;
        char *arranged = to + (size_t)row * columns * element;
        if (patches == 1) {
            memcpy(arranged, stored, from->columns * element);
            continue;
        }
        for (int i = 0; i < from->columns; i++) {
            memcpy(arranged + (i % patches * channels + i / patches) * element,
                   stored + i * element, element);
        }
    }
}

/* `piece` has the rows as they are stored. */
static bool write_piece(const TowerReader *reader, const Weight *weight, MatrixPiece piece,
                        float global_scale, Error *error)
{
    const Tower *tower = reader->load->tower;
    Device *device = reader->load->device;
    Format format = weight->shape.format;
    int patches = weight == tower->downsample ? tower_token_patches(tower) : 1;
    size_t elements = (size_t)piece.stored.rows * weight->shape.columns;
    char *arranged = NULL;
    if (patches > 1 || piece.stored.columns != weight->shape.columns) {
        arranged = memory_new(format_value_bytes(piece.stored.format, elements), 1);
        arrange(arranged, weight->shape.columns, &piece.stored, patches);
        piece.stored.values = arranged;
        piece.stored.columns = weight->shape.columns;
    }
    QuantizeTarget target = {.format = format, .global_scale = global_scale};
    if (format_is_quantized(format)) {
        target.values = memory_new(format_value_bytes(format, elements), 1);
        target.scales = memory_new(format_scale_bytes(format, elements), 1);
        piece.stored = quantize_rows(&piece.stored, &target, reader->pool);
    }
    bool ok = device->methods->matrix_write(device, weight->matrix, &piece, error);
    free(target.scales);
    free(target.values);
    free(arranged);
    return ok;
}

/* `stored` has 16 or 32 bits. */
static bool write_floats(const TowerReader *reader, const Weight *weight, int part,
                         const StoredRows *stored, Error *error)
{
    float largest = quantize_largest(stored);
    if (!isfinite(largest)) {
        return refuse_infinite(weight_module(weight, (PartIndex){0, part}).text, error);
    }
    float global_scale = quantize_global_scale(weight->shape.format, largest);
    for (int row = 0; row < stored->rows; row += SLICE_ROWS) {
        MatrixPiece piece = {0, part, row,
                             stored_rows_slice(stored, row, MIN(SLICE_ROWS, stored->rows - row))};
        if (!write_piece(reader, weight, piece, global_scale, error)) {
            return false;
        }
    }
    return true;
}

static bool write_widened(const TowerReader *reader, const Weight *weight, int part,
                          const StoredMatrix *matrix, Error *error)
{
    StoredRows wide = {
        .format = weight->shape.format,
        .rows = matrix->stored.rows,
        .columns = matrix->stored.columns,
        .global_scale = 1,
    };
    void *values = memory_new(wide.rows, format_value_bytes(wide.format, wide.columns));
    wide.values = values;
    bool ok = checkpoint_widen(reader->checkpoint, matrix, wide.format, values, error) &&
              write_floats(reader, weight, part, &wide, error);
    free(values);
    return ok;
}

typedef struct {
    Device *device;
    const Weight *weight;
    int part;
} Destination;

static bool write_as_stored(void *context, int first_row, const StoredRows *rows, Error *error)
{
    const Destination *to = context;
    MatrixPiece piece = {0, to->part, first_row, *rows};
    return to->device->methods->matrix_write(to->device, to->weight->matrix, &piece, error);
}

static bool write_part(const TowerReader *reader, const Weight *weight, int part,
                       const StoredMatrix *matrix, Error *error)
{
    if (!format_is_quantized(matrix->stored.format)) {
        return write_floats(reader, weight, part, &matrix->stored, error);
    }
    if (!format_is_quantized(weight->shape.format)) {
        return write_widened(reader, weight, part, matrix, error);
    }
    RowSink sink = {
        .format = weight->shape.format,
        .write = write_as_stored,
        .context = &(Destination){reader->load->device, weight, part},
    };
    return checkpoint_stream(reader->checkpoint, matrix, &sink, error);
}

static bool find_part(const TowerReader *reader, const Weight *weight, int part,
                      StoredMatrix *matrix, Error *error)
{
    const Tower *tower = reader->load->tower;
    ModuleName module = weight_module(weight, (PartIndex){0, part});
    int rows = weight->spec.parts[part].rows;
    int columns = weight->spec.columns;
    if (weight != tower->patch_embedding && weight != tower->downsample) {
        return checkpoint_find_ragged(reader->checkpoint, module.text, rows, columns, matrix,
                                      error);
    }
    *matrix = (StoredMatrix){0};
    char *name = string_format("%s.weight", module.text);
    bool ok = checkpoint_view_flat(reader->checkpoint, name, rows, columns, &matrix->stored, error);
    free(name);
    return ok;
}

/* A projection stays as it is stored, unless it needs padding. Any other quantized matrix gets the
 * width of the patches' embedding, which is read first. */
static Format format_to_run(const Tower *tower, const Weight *weight, Format stored)
{
    const MatrixShape *shape = &weight->shape;
    bool is_padded =
        shape->columns != weight->spec.columns || shape->part_rows[0] != weight->spec.parts[0].rows;
    if (!format_is_quantized(stored) || (load_is_projection(weight, 0) && !is_padded)) {
        return shape->format;
    }
    return tower->patch_embedding->shape.format == FORMAT_F32 ? FORMAT_F32 : FORMAT_BF16;
}

static bool read_weight(const TowerReader *reader, Weight *weight, Error *error)
{
    const Load *load = reader->load;
    int count = weight->shape.part_count;
    assert(count <= MOST_PARTS);
    StoredMatrix parts[MOST_PARTS] = {0};
    for (int part = 0; part < count; part++) {
        if (!find_part(reader, weight, part, &parts[part], error) ||
            !load_choose_format(load, weight, (PartIndex){0, part}, parts[part].stored.format,
                                error)) {
            return false;
        }
    }
    weight->shape.format = format_to_run(load->tower, weight, parts[0].stored.format);
    bool ok = load_create_matrix(load, weight, error);
    for (int part = 0; ok && !load->device->hollow && part < count; part++) {
        ok = write_part(reader, weight, part, &parts[part], error);
    }
    return ok && (!weight->spec.biased || read_bias(reader, weight, error));
}

static bool read_all(const TowerReader *reader, Error *error)
{
    const Parameters *parameters = &reader->load->blueprint->parameters;
    for (Weight *weight = parameters->weights; weight; weight = weight->next) {
        if (!read_weight(reader, weight, error)) {
            return false;
        }
    }
    for (Vector *vector = parameters->vectors; vector; vector = vector->next) {
        if (vector->role != VECTOR_COMPUTED && !read_vector(reader, vector, error)) {
            return false;
        }
    }
    return checkpoint_check_all_used(reader->checkpoint, error);
}

bool tower_read_checkpoint(const Load *load, Error *error)
{
    Checkpoint *checkpoint = checkpoint_open(load->folder, error);
    if (!checkpoint) {
        return false;
    }
    checkpoint_skip_all_but(checkpoint, "*visual.*");
    checkpoint_skip(checkpoint, "*inv_freq*");
    checkpoint_allow_spellings(checkpoint, SPELLINGS);
    const LoadOptions *options = load->options;
    TowerReader reader = {
        .load = load,
        .checkpoint = checkpoint,
        .pool = thread_pool_create(options->module_format_count > 0 ? options->threads : 1, error),
    };
    bool ok = reader.pool && read_all(&reader, error);
    thread_pool_destroy(reader.pool);
    checkpoint_close(checkpoint);
    return ok;
}
