/* Reads a tower from its model's checkpoint, where it has 16 or 32 bits. Its matrices differ from
 * their tensors: they are padded, and some are stored as convolutions. */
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

typedef struct {
    const Load *load;
    const TensorList *tensors;
    bool *used;       /* one for each of those */
    ThreadPool *pool; /* for quantizing */
} TowerReader;

/* ---- Tensors ---- */

/* What follows the tower's scope, which some checkpoints spell "visual". NULL for another part's.
 */
static const char *name_in_tower(const char *name)
{
    static const char scope[] = "visual.";
    name += strncmp(name, MODEL_PREFIX, strlen(MODEL_PREFIX)) == 0 ? strlen(MODEL_PREFIX) : 0;
    return strncmp(name, scope, strlen(scope)) == 0 ? name + strlen(scope) : NULL;
}

static int compare_names(const void *name, const void *tensor)
{
    return strcmp(name, ((const Tensor *)tensor)->name);
}

static const Tensor *find_tensor(const TowerReader *reader, const char *name)
{
    const TensorList *tensors = reader->tensors;
    return bsearch(name, tensors->items, tensors->count, sizeof(Tensor), compare_names);
}

static bool view(const TowerReader *reader, const char *name, int rows, int columns,
                 StoredRows *stored, Error *error)
{
    const Tensor *tensor = find_tensor(reader, name);
    tensor = tensor ? tensor : find_tensor(reader, name + strlen(MODEL_PREFIX));
    if (!tensor) {
        error_set(error, ERROR_INVALID, "tensor %s is missing", name);
        return false;
    }
    reader->used[tensor - reader->tensors->items] = true;
    return tensor_view_flat(tensor, rows, columns, stored, error);
}

static bool refuse_infinite(const char *name, Error *error)
{
    return error_set(error, ERROR_INVALID, "tensor %s has a value that is not finite", name);
}

static bool read_floats(const TowerReader *reader, const char *name, int lines, int width,
                        float *values, Error *error)
{
    StoredRows stored;
    if (!view(reader, name, lines, width, &stored, error)) {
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

static bool check_all_used(const TowerReader *reader, Error *error)
{
    for (size_t i = 0; i < reader->tensors->count; i++) {
        const char *name = reader->tensors->items[i].name;
        if (!reader->used[i] && name_in_tower(name) && !strstr(name, "inv_freq")) {
            return error_set(error, ERROR_INVALID, "tensor %s is unexpected", name);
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

static bool write_part(const TowerReader *reader, const Weight *weight, int part,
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

static bool read_weight(const TowerReader *reader, Weight *weight, Error *error)
{
    const Load *load = reader->load;
    int count = weight->shape.part_count;
    assert(count <= MOST_PARTS);
    StoredRows parts[MOST_PARTS];
    bool ok = true;
    for (int part = 0; ok && part < count; part++) {
        PartIndex index = {0, part};
        char *name = string_format("%s.weight", weight_module(weight, index).text);
        ok = view(reader, name, weight->spec.parts[part].rows, weight->spec.columns, &parts[part],
                  error) &&
             load_choose_format(load, weight, index, parts[part].format, error);
        free(name);
    }
    ok = ok && load_create_matrix(load, weight, error);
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
    return check_all_used(reader, error);
}

bool tower_read_checkpoint(const Load *load, Error *error)
{
    Checkpoint *checkpoint = checkpoint_open(load->folder, error);
    if (!checkpoint) {
        return false;
    }
    const LoadOptions *options = load->options;
    TowerReader reader = {
        .load = load,
        .tensors = checkpoint_tensors(checkpoint),
        .used = memory_new(checkpoint_tensors(checkpoint)->count, sizeof(bool)),
        .pool = thread_pool_create(options->module_format_count > 0 ? options->threads : 1, error),
    };
    bool ok = reader.pool && read_all(&reader, error);
    thread_pool_destroy(reader.pool);
    free(reader.used);
    checkpoint_close(checkpoint);
    return ok;
}
