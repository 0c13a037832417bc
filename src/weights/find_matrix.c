/* Recognises a matrix's format by the names, dtypes and shapes of its tensors. The dialects of FP4
 * store the same nibbles and the same block scales, under these names:
 *
 *                          nibbles          block scales     NVFP4's global scale
 *     ModelOpt, MiMo       weight           weight_scale     weight_scale_2
 *     compressed-tensors   weight_packed    weight_scale     weight_global_scale, which divides
 *     DeepSeek             weight           scale
 *
 * FP8 is always a `weight` in E4M3, with a `weight_scale`, `weight_scale_inv` or `scale`. All three
 * multiply, and their shape tells what each scale covers.
 */
#include <stdlib.h>

#include "base/memory.h"
#include "weights/checkpoint_internal.h"
#include "weights/recipe.h"

/* A module that has one of these tensors is in a format that we do not run. */
static const struct {
    const char *suffix;
    const char *format;
} foreign_tensors[] = {
    {"svdquant_lora_a", "SVDQuant"},   {"pre_quant_scale", "AWQ"}, {"qweight", "GPTQ or AWQ"},
    {"weight.absmax", "bitsandbytes"}, {"scales", "MLX"},          {"trellis", "EXL3"},
};

/* The first member whose own name starts with `suffix` and `separator`, or NULL. */
static const Tensor *find_member(Members members, const char *suffix, char separator)
{
    size_t length = strlen(suffix);
    for (size_t i = 0; i < members.count; i++) {
        const char *rest = members.first[i].name + members.prefix_length;
        if (strncmp(rest, suffix, length) == 0 && rest[length] == separator) {
            return &members.first[i];
        }
    }
    return NULL;
}

static bool has_member(Members members, const char *suffix)
{
    return find_member(members, suffix, '\0') != NULL;
}

bool tensor_is(const Tensor *tensor, const char *dtype)
{
    return strcmp(tensor->dtype, dtype) == 0;
}

bool tensor_holds_nibbles(const Tensor *tensor)
{
    return tensor_is(tensor, "U8") || tensor_is(tensor, "I8");
}

static bool refuse_integers(const Tensor *tensor, Error *error)
{
    return error_set(
        error, ERROR_INVALID,
        "%s: tensor %s is %s, so these weights are INT4 or INT8, " UNSUPPORTED_FORMAT_ADVICE,
        tensor->file, tensor->name, tensor->dtype);
}

static bool refuse_foreign(Members members, Error *error)
{
    for (size_t i = 0; i < COUNT_OF(foreign_tensors); i++) {
        const Tensor *tensor = find_member(members, foreign_tensors[i].suffix, '\0');
        if (tensor) {
            return error_set(error, ERROR_INVALID,
                             "%s: tensor %s belongs to %s, " UNSUPPORTED_FORMAT_ADVICE,
                             tensor->file, tensor->name, foreign_tensors[i].format);
        }
    }
    return true;
}

bool stored_matrix_check_columns(const StoredMatrix *matrix, Error *error)
{
    int group = format_group(matrix->stored.format);
    return matrix->stored.columns % group == 0 ||
           error_set(error, ERROR_INVALID,
                     "%s: tensor %s is %s, but config.json implies %d columns, which is not a "
                     "multiple of %d",
                     matrix->values->file, matrix->name, format_name(matrix->stored.format),
                     matrix->stored.columns, group);
}

static bool find_plain_scales(Checkpoint *checkpoint, const char *name, StoredMatrix *matrix,
                              Error *error)
{
    StoredRows *stored = &matrix->stored;
    const Tensor *scales = checkpoint_take(checkpoint, name, error);
    if (!scales) {
        return false;
    }
    if (!tensor_holds_e8m0(scales) && !tensor_is(scales, "F8_E4M3")) {
        return refuse_integers(scales, error);
    }
    stored->format = tensor_holds_e8m0(scales) ? FORMAT_MXFP4 : FORMAT_NVFP4;
    stored->scales = scales->data;
    matrix->scales = scales;
    Shape shape = {2, {stored->rows, stored->columns / format_group(stored->format)}};
    return stored_matrix_check_columns(matrix, error) && tensor_check_shape(scales, shape, error);
}

static bool has_any_stream(Members streams, const CsfScales *csf)
{
    for (const CsfStream *stream = csf_streams(csf->codec, csf->format); stream->suffix; stream++) {
        if (has_member(streams, stream->suffix)) {
            return true;
        }
    }
    return false;
}

static bool find_streams(Checkpoint *checkpoint, const char *name, CsfScales csf,
                         StoredMatrix *matrix, Error *error)
{
    const CsfStream *streams = csf_streams(csf.codec, csf.format);
    for (int i = 0; streams[i].suffix; i++) {
        csf.streams[i] = checkpoint_take_member(checkpoint, name, streams[i].suffix, error);
        if (!csf.streams[i]) {
            return false;
        }
    }
    csf.rows = matrix->stored.rows;
    csf.columns = matrix->stored.columns / format_group(csf.format);
    matrix->stored.format = csf.format;
    matrix->compressed = csf;
    return stored_matrix_check_columns(matrix, error) && csf_check(&csf, error);
}

/* The streams' names begin with `name`. */
static bool find_compressed_scales(Checkpoint *checkpoint, const char *name, bool has_global_scale,
                                   StoredMatrix *matrix, Error *error)
{
    Members streams = checkpoint_members(checkpoint, name);
    const CsfScales candidates[] = {
        {.codec = CSF_SLABS, .format = FORMAT_NVFP4},
        {.codec = CSF_SLABS, .format = FORMAT_MXFP4},
        {.codec = CSF_BLOCKS, .format = has_global_scale ? FORMAT_NVFP4 : FORMAT_MXFP4},
    };
    for (size_t i = 0; i < COUNT_OF(candidates); i++) {
        if (has_any_stream(streams, &candidates[i])) {
            return find_streams(checkpoint, name, candidates[i], matrix, error);
        }
    }
    return error_set(error, ERROR_INVALID,
                     "%s: tensor %s holds scales in an encoding that is not supported: use a "
                     "checkpoint with plain scales, csf or csf_32x2_v1",
                     streams.first->file, streams.first->name);
}

/* A divisor of 0 is left for checkpoint_stream() to refuse: a preview of a model has only zeros. */
static bool read_global_scale(Checkpoint *checkpoint, const char *module, bool divides,
                              StoredRows *stored, Error *error)
{
    const char *suffix = divides ? "weight_global_scale" : "weight_scale_2";
    float scale;
    if (!checkpoint_read_scale(checkpoint, module, suffix, &scale, error)) {
        return false;
    }
    stored->global_scale = divides ? 1 / scale : scale;
    return true;
}

/* `matrix` comes with its values, rows and columns. */
static bool view_fp4(Checkpoint *checkpoint, const char *module, Members members,
                     StoredMatrix *matrix, Error *error)
{
    StoredRows *stored = &matrix->stored;
    bool is_deepseek = has_member(members, "scale") || find_member(members, "scale", '.');
    const char *suffix = is_deepseek ? "scale" : "weight_scale";
    bool has_global_scale =
        has_member(members, "weight_scale_2") || has_member(members, "weight_global_scale");
    char *name = string_format("%s.%s", module, suffix);
    bool found = !has_member(members, suffix) && find_member(members, suffix, '.')
                     ? find_compressed_scales(checkpoint, name, has_global_scale, matrix, error)
                     : find_plain_scales(checkpoint, name, matrix, error);
    free(name);
    return found &&
           tensor_check_shape(matrix->values, (Shape){2, {stored->rows, stored->columns / 2}},
                              error) &&
           (stored->format != FORMAT_NVFP4 ||
            read_global_scale(checkpoint, module, has_member(members, "weight_packed"), stored,
                              error));
}

/* `matrix` comes with its values, rows and columns. */
static bool view_fp8(Checkpoint *checkpoint, const char *module, Members members, int chunks,
                     StoredMatrix *matrix, Error *error)
{
    StoredRows *stored = &matrix->stored;
    const char *suffix = has_member(members, "scale") ? "scale" : "weight_scale";
    suffix = has_member(members, "weight_scale_inv") ? "weight_scale_inv" : suffix;
    const Tensor *scales = checkpoint_take_member(checkpoint, module, suffix, error);
    stored->format = FORMAT_FP8;
    if (!scales ||
        !tensor_check_shape(matrix->values, (Shape){2, {stored->rows, stored->columns}}, error)) {
        return false;
    }
    const Shape *shape = &scales->shape;
    if (!tensor_holds_e8m0(scales) || shape->rank != 2 || shape->sizes[0] != stored->rows ||
        shape->sizes[1] != stored->columns / format_group(FORMAT_MXFP8)) {
        return fp8_find_chunked_grid(scales, chunks, stored->rows / chunks, stored->columns,
                                     &matrix->grid) ||
               fp8_find_grid(scales, 0, stored->rows, stored->columns, &matrix->grid, error);
    }
    stored->format = FORMAT_MXFP8;
    stored->scales = scales->data;
    matrix->scales = scales;
    return stored_matrix_check_columns(matrix, error);
}

StoredMatrix stored_matrix_of(const Tensor *values, int rows, int columns)
{
    return (StoredMatrix){
        .name = values->name,
        .values = values,
        .stored = {.rows = rows, .columns = columns, .values = values->data, .global_scale = 1},
    };
}

bool checkpoint_has_matrix(const Checkpoint *checkpoint, const char *module)
{
    Members members = checkpoint_members(checkpoint, module);
    return has_member(members, "weight") || has_member(members, "weight_packed");
}

/* In FORMAT_FP8 it may have any number of columns. */
static bool find_module(Checkpoint *checkpoint, const char *module, int chunks, int rows,
                        int columns, StoredMatrix *matrix, Error *error)
{
    rows *= chunks;
    Members members = checkpoint_members(checkpoint, module);
    if (!refuse_foreign(members, error)) {
        return false;
    }
    bool is_packed = has_member(members, "weight_packed");
    const Tensor *values =
        members.count == 0 && checkpoint_has(checkpoint, module)
            ? checkpoint_take(checkpoint, module, error)
            : checkpoint_take_member(checkpoint, module, is_packed ? "weight_packed" : "weight",
                                     error);
    if (!values) {
        return false;
    }
    *matrix = stored_matrix_of(values, rows, columns);
    if (tensor_holds_nibbles(values)) {
        return view_fp4(checkpoint, module, members, matrix, error);
    }
    if (is_packed) {
        return refuse_integers(values, error);
    }
    if (tensor_is(values, "F8_E4M3")) {
        return view_fp8(checkpoint, module, members, chunks, matrix, error);
    }
    return tensor_view_floats(values, rows, columns, &matrix->stored, error) &&
           tensor_check_shape(values, (Shape){2, {rows, columns}}, error);
}

bool checkpoint_find_chunks(Checkpoint *checkpoint, const char *module, int chunks, int rows,
                            int columns, StoredMatrix *matrix, Error *error)
{
    return find_module(checkpoint, module, chunks, rows, columns, matrix, error) &&
           (matrix->stored.format != FORMAT_FP8 || stored_matrix_check_columns(matrix, error));
}

bool checkpoint_find_matrix(Checkpoint *checkpoint, const char *module, int rows, int columns,
                            StoredMatrix *matrix, Error *error)
{
    return checkpoint_find_chunks(checkpoint, module, 1, rows, columns, matrix, error);
}

bool checkpoint_find_ragged(Checkpoint *checkpoint, const char *module, int rows, int columns,
                            StoredMatrix *matrix, Error *error)
{
    return find_module(checkpoint, module, 1, rows, columns, matrix, error);
}
