/* Recognises experts that are stacked in one tensor NAME, by what lies beside it:
 *
 *                    values         scales
 *     transformers   NAME           NAME_scale_inv, in block FP8
 *     gpt-oss        NAME_blocks    NAME_scales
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

/* An index into stacked_suffixes, or -1. */
static int stacked_spelling(const Checkpoint *checkpoint, const char *name)
{
    int found = -1;
    for (size_t i = 0; found < 0 && i < COUNT_OF(stacked_suffixes); i++) {
        char *whole = string_format("%s%s", name, stacked_suffixes[i].values);
        found = checkpoint_has(checkpoint, whole) ? (int)i : -1;
        free(whole);
    }
    return found;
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

bool checkpoint_find_experts(Checkpoint *checkpoint, const char *name, int experts, int rows,
                             int columns, StoredMatrix *matrix, Error *error)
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
