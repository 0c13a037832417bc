/* Recognises experts that are stacked in one tensor NAME, by what lies beside it:
 *
 *                    values         scales
 *     transformers   NAME           NAME_scale_inv, in block FP8
 *     gpt-oss        NAME_blocks    NAME_scales
 *     ModelOpt       NAME           NAME_weight_scale, and in NVFP4 one NAME_weight_scale_2
 */
#include <limits.h>
#include <stdlib.h>

#include "base/memory.h"
#include "weights/checkpoint_internal.h"

/* gpt-oss on the hub, and as it was first published. */
static const struct {
    const char *values;
    const char *scales;
} stacked_suffixes[] = {{"_blocks", "_scales"}, {".blocks", ".scales"}};

static const Tensor *take_suffixed(Checkpoint *checkpoint, const char *name, const char *suffix,
                                   Error *error)
{
    char *whole = string_format("%s%s", name, suffix);
    const Tensor *tensor = checkpoint_take(checkpoint, whole, error);
    free(whole);
    return tensor;
}

static bool has_suffixed(const Checkpoint *checkpoint, const char *name, const char *suffix)
{
    char *whole = string_format("%s%s", name, suffix);
    bool is_there = checkpoint_has(checkpoint, whole);
    free(whole);
    return is_there;
}

/* An index into stacked_suffixes, or -1. */
static int stacked_spelling(const Checkpoint *checkpoint, const char *name)
{
    for (size_t i = 0; i < COUNT_OF(stacked_suffixes); i++) {
        if (has_suffixed(checkpoint, name, stacked_suffixes[i].values)) {
            return (int)i;
        }
    }
    return -1;
}

bool checkpoint_has_experts(const Checkpoint *checkpoint, const char *name)
{
    return checkpoint_has(checkpoint, name) || stacked_spelling(checkpoint, name) >= 0;
}

/* `matrix` comes with its values, rows and columns. */
static bool view_stacked_mxfp4(const Tensor *scales, int experts, StoredMatrix *matrix,
                               Error *error)
{
    StoredRows *stored = &matrix->stored;
    if (!tensor_holds_nibbles(matrix->values) || !tensor_holds_e8m0(scales)) {
        const Tensor *wrong = tensor_holds_e8m0(scales) ? matrix->values : scales;
        return error_set(error, ERROR_INVALID, "%s: tensor %s is %s, but MXFP4 needs U8",
                         wrong->file, wrong->name, wrong->dtype);
    }
    stored->format = FORMAT_MXFP4;
    stored->scales = scales->data;
    matrix->scales = scales;
    int group = format_group(FORMAT_MXFP4);
    int rows = stored->rows / experts;
    int groups = stored->columns / group;
    return stored_matrix_check_columns(matrix, error) &&
           tensor_check_shape(matrix->values, (Shape){4, {experts, rows, groups, group / 2}},
                              error) &&
           tensor_check_shape(scales, (Shape){3, {experts, rows, groups}}, error);
}

/* Likewise. This is how transformers holds block FP8. */
static bool view_stacked_fp8(const Tensor *scales, int experts, StoredMatrix *matrix, Error *error)
{
    int rows = matrix->stored.rows / experts;
    int columns = matrix->stored.columns;
    matrix->stored.format = FORMAT_FP8;
    return stored_matrix_check_columns(matrix, error) &&
           tensor_check_shape(matrix->values, (Shape){3, {experts, rows, columns}}, error) &&
           fp8_find_grid(scales, experts, rows, columns, &matrix->grid, error);
}

/* Likewise. ModelOpt packs each expert as any matrix, and then transposes the bytes. */
static bool view_turned_nvfp4(Checkpoint *checkpoint, const char *name, const Tensor *scales,
                              int experts, StoredMatrix *matrix, Error *error)
{
    StoredRows *stored = &matrix->stored;
    stored->format = FORMAT_NVFP4;
    stored->scales = scales->data;
    matrix->scales = scales;
    int rows = stored->rows / experts;
    int groups = rows / format_group(FORMAT_NVFP4);
    const Tensor *global = take_suffixed(checkpoint, name, "_weight_scale_2", error);
    return global && tensor_read_scale(global, &stored->global_scale, error) &&
           tensor_check_shape(matrix->values, (Shape){3, {experts, rows / 2, stored->columns}},
                              error) &&
           tensor_check_shape(scales, (Shape){3, {experts, groups, stored->columns}}, error);
}

/* Likewise, with one scale for the stack or one for each expert. */
static bool view_turned_fp8(const Tensor *scales, int experts, StoredMatrix *matrix, Error *error)
{
    if (scales->shape.rank > 0) {
        return view_stacked_fp8(scales, experts, matrix, error);
    }
    StoredRows *stored = &matrix->stored;
    stored->format = FORMAT_FP8;
    Shape shape = {3, {experts, stored->rows / experts, stored->columns}};
    return tensor_check_shape(matrix->values, shape, error) &&
           fp8_find_grid(scales, 0, stored->rows, stored->columns, &matrix->grid, error);
}

/* In its other formats ModelOpt groups weights of several outputs, which no kernel can take. */
static bool view_modelopt(Checkpoint *checkpoint, const char *name, int experts,
                          StoredMatrix *matrix, Error *error)
{
    const Tensor *scales = take_suffixed(checkpoint, name, "_weight_scale", error);
    matrix->groups_run_down = true;
    if (tensor_holds_nibbles(matrix->values) && tensor_is(scales, "F8_E4M3")) {
        return view_turned_nvfp4(checkpoint, name, scales, experts, matrix, error);
    }
    const Shape *shape = &scales->shape;
    bool is_whole = shape->rank == 0 || (shape->rank == 1 && shape->sizes[0] == experts);
    if (tensor_is(matrix->values, "F8_E4M3") && is_whole) {
        return view_turned_fp8(scales, experts, matrix, error);
    }
    return error_set(error, ERROR_INVALID,
                     "%s: tensor %s scales stacked experts as ModelOpt does in MXFP4, MXFP8 or "
                     "block FP8, which is not supported: use its NVFP4 or FP8 export, or the "
                     "model as it was published",
                     scales->file, scales->name);
}

bool checkpoint_find_experts(Checkpoint *checkpoint, const char *name, int experts, int rows,
                             int columns, bool is_turned, StoredMatrix *matrix, Error *error)
{
    if ((int64_t)experts * rows > INT_MAX) {
        return error_set(error, ERROR_INVALID, "%s would have more than %d rows", name, INT_MAX);
    }
    int spelling = stacked_spelling(checkpoint, name);
    const char *suffix = spelling < 0 ? "" : stacked_suffixes[spelling].values;
    const Tensor *values = take_suffixed(checkpoint, name, suffix, error);
    if (!values) {
        return false;
    }
    *matrix = stored_matrix_of(values, experts * rows, columns);
    if (is_turned && has_suffixed(checkpoint, name, "_weight_scale")) {
        return view_modelopt(checkpoint, name, experts, matrix, error);
    }
    if (spelling < 0 && tensor_is(values, "F8_E4M3")) {
        const Tensor *scales = take_suffixed(checkpoint, name, "_scale_inv", error);
        return scales && view_stacked_fp8(scales, experts, matrix, error);
    }
    if (spelling < 0) {
        return tensor_view_floats(values, experts * rows, columns, &matrix->stored, error) &&
               tensor_check_shape(values, (Shape){3, {experts, rows, columns}}, error);
    }
    const Tensor *scales =
        take_suffixed(checkpoint, name, stacked_suffixes[spelling].scales, error);
    return scales && view_stacked_mxfp4(scales, experts, matrix, error);
}
