/* Finds vectors and single numbers among a checkpoint's tensors, and checks dtypes and shapes. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "base/memory.h"
#include "weights/checkpoint_internal.h"
#include "weights/recipe.h"

static const struct {
    const char *dtype;
    Format format;
} float_dtypes[] = {
    {"BF16", FORMAT_BF16},
    {"F16", FORMAT_F16},
    {"F32", FORMAT_F32},
};

static void print_shape(Buffer *text, const Shape *shape)
{
    for (int i = 0; i < shape->rank; i++) {
        buffer_printf(text, "%s%" PRId64, i > 0 ? ", " : "", shape->sizes[i]);
    }
}

bool tensor_check_shape(const Tensor *tensor, Shape expected, Error *error)
{
    if (tensor->shape.rank == expected.rank &&
        memcmp(tensor->shape.sizes, expected.sizes, sizeof expected.sizes) == 0) {
        return true;
    }
    Buffer found = {0};
    Buffer wanted = {0};
    print_shape(&found, &tensor->shape);
    print_shape(&wanted, &expected);
    error_set(error, ERROR_INVALID,
              "%s: tensor %s has the shape [%s], but config.json implies [%s]", tensor->file,
              tensor->name, buffer_text(&found), buffer_text(&wanted));
    buffer_free(&found);
    buffer_free(&wanted);
    return false;
}

bool float_format_of(const Tensor *tensor, Format *format)
{
    for (size_t i = 0; i < COUNT_OF(float_dtypes); i++) {
        if (strcmp(tensor->dtype, float_dtypes[i].dtype) == 0) {
            *format = float_dtypes[i].format;
            return true;
        }
    }
    return false;
}

bool tensor_holds_e8m0(const Tensor *tensor)
{
    return strcmp(tensor->dtype, "U8") == 0 || strcmp(tensor->dtype, "F8_E8M0") == 0;
}

bool tensor_view_floats(const Tensor *tensor, int rows, int columns, StoredRows *stored,
                        Error *error)
{
    *stored = (StoredRows){
        .rows = rows,
        .columns = columns,
        .values = tensor->data,
        .global_scale = 1,
    };
    if (float_format_of(tensor, &stored->format)) {
        assert(!format_is_quantized(stored->format));
        return true;
    }
    return error_set(error, ERROR_INVALID, "%s: tensor %s is %s, " UNSUPPORTED_FORMAT_ADVICE,
                     tensor->file, tensor->name, tensor->dtype);
}

bool checkpoint_view_flat(Checkpoint *checkpoint, const char *name, int rows, int columns,
                          StoredRows *stored, Error *error)
{
    const Tensor *tensor = checkpoint_take(checkpoint, name, error);
    if (!tensor) {
        return false;
    }
    if (!tensor_view_floats(tensor, rows, columns, stored, error)) {
        return error_set(error, ERROR_INVALID, "%s: tensor %s is %s, but must be BF16, F16 or F32",
                         tensor->file, tensor->name, tensor->dtype);
    }
    bool fits = tensor->shape.rank > 0 && tensor->shape.sizes[0] == rows &&
                tensor->bytes == format_value_bytes(stored->format, (size_t)rows * columns);
    return fits || tensor_check_shape(tensor, (Shape){2, {rows, columns}}, error);
}

/* Transposing puts element [row][column] in values[column][row]. */
static bool read_floats(Checkpoint *checkpoint, const char *name, Shape shape, bool transposes,
                        float *values, Error *error)
{
    int rows = (int)(shape.sizes[0] * (shape.rank > 2 ? shape.sizes[1] : 1));
    int columns = shape.rank > 1 ? (int)shape.sizes[shape.rank - 1] : 1;
    StoredRows stored;
    const Tensor *tensor = checkpoint_take(checkpoint, name, error);
    if (!tensor || !tensor_check_shape(tensor, shape, error) ||
        !tensor_view_floats(tensor, rows, columns, &stored, error)) {
        return false;
    }
    for (int i = 0; i < rows * columns; i++) {
        values[i] = transposes ? stored_element(&stored, i % rows, i / rows)
                               : stored_element(&stored, i / columns, i % columns);
        if (!isfinite(values[i])) {
            return error_set(error, ERROR_INVALID, "%s: tensor %s has a value that is not finite",
                             tensor->file, tensor->name);
        }
    }
    return true;
}

bool checkpoint_read_vector(Checkpoint *checkpoint, const char *name, int count, float *values,
                            Error *error)
{
    return read_floats(checkpoint, name, (Shape){1, {count}}, false, values, error);
}

bool checkpoint_read_lines(Checkpoint *checkpoint, const char *name, int lines, int count,
                           float *values, Error *error)
{
    return read_floats(checkpoint, name, (Shape){2, {lines, count}}, false, values, error);
}

bool checkpoint_read_planes(Checkpoint *checkpoint, const char *name, int planes, int lines,
                            int count, float *values, Error *error)
{
    return read_floats(checkpoint, name, (Shape){3, {planes, lines, count}}, false, values, error);
}

bool checkpoint_read_indices(Checkpoint *checkpoint, const char *name, int lines, int count,
                             int limit, float *values, Error *error)
{
    const Tensor *tensor = checkpoint_take(checkpoint, name, error);
    if (!tensor || !tensor_check_shape(tensor, (Shape){2, {lines, count}}, error)) {
        return false;
    }
    bool is_wide = strcmp(tensor->dtype, "I64") == 0;
    if (!is_wide && strcmp(tensor->dtype, "I32") != 0) {
        return error_set(
            error, ERROR_INVALID,
            "%s: tensor %s is %s, but it must be I64 or I32: a conversion has spoiled it",
            tensor->file, tensor->name, tensor->dtype);
    }
    size_t bytes = is_wide ? sizeof(int64_t) : sizeof(int32_t);
    for (size_t i = 0; i < (size_t)lines * count; i++) {
        uint64_t index = 0; /* a negative one reads as a large one */
        memcpy(&index, tensor->data + i * bytes, bytes);
        if (index >= (uint64_t)limit) {
            return error_set(error, ERROR_INVALID, "%s: tensor %s has a value outside 0 to %d",
                             tensor->file, tensor->name, limit - 1);
        }
        values[i] = (float)index;
    }
    return true;
}

bool checkpoint_read_convolution(Checkpoint *checkpoint, const char *name, int channels, int taps,
                                 float *values, Error *error)
{
    return read_floats(checkpoint, name, (Shape){3, {channels, 1, taps}}, true, values, error);
}

bool checkpoint_read_integers(Checkpoint *checkpoint, const char *name, int count, int64_t *values,
                              Error *error)
{
    const Tensor *tensor = checkpoint_take(checkpoint, name, error);
    if (!tensor || !tensor_check_shape(tensor, (Shape){1, {count}}, error)) {
        return false;
    }
    if (strcmp(tensor->dtype, "I64") != 0) {
        return error_set(error, ERROR_INVALID,
                         "%s: tensor %s is %s, but it must be I64: a conversion has spoiled it",
                         tensor->file, tensor->name, tensor->dtype);
    }
    memcpy(values, tensor->data, tensor->bytes);
    return true;
}

const Tensor *checkpoint_take_member(Checkpoint *checkpoint, const char *module, const char *suffix,
                                     Error *error)
{
    char *name = string_format("%s.%s", module, suffix);
    const Tensor *tensor = checkpoint_take(checkpoint, name, error);
    free(name);
    return tensor;
}

bool tensor_read_scale(const Tensor *tensor, float *scale, Error *error)
{
    StoredRows stored;
    if (!tensor_view_floats(tensor, 1, 1, &stored, error)) {
        return false;
    }
    bool is_single = tensor->bytes == format_value_bytes(stored.format, 1);
    *scale = is_single ? stored_element(&stored, 0, 0) : NAN;
    if (!isfinite(*scale) || *scale < 0) {
        return error_set(error, ERROR_INVALID,
                         "%s: tensor %s must be one finite number that is not negative",
                         tensor->file, tensor->name);
    }
    return true;
}

bool checkpoint_read_scale(Checkpoint *checkpoint, const char *module, const char *suffix,
                           float *scale, Error *error)
{
    const Tensor *tensor = checkpoint_take_member(checkpoint, module, suffix, error);
    return tensor && tensor_read_scale(tensor, scale, error);
}
