/* Finds where the rows of a weight's part are. Most have a module to themselves. The others share a
 * tensor: as a stack of experts, or in bands that take turns. */
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "model/reader.h"

static ModuleName name_in_scope(const Weight *weight, const char *name, const char *suffix)
{
    ModuleName joined;
    snprintf(joined.text, sizeof joined.text, "%s.%s%s", weight->spec.scope, name, suffix);
    return joined;
}

static StoredMatrix from_row(const StoredMatrix *matrix, int row)
{
    return stored_matrix_slice(matrix, row, matrix->stored.rows - row);
}

/* ---- Stacks of experts ---- */

static bool find_in_stack(const Reader *reader, const char *name, const Weight *weight,
                          PartIndex index, StoredMatrix *found, Error *error)
{
    const WeightSpec *spec = &weight->spec;
    int parts = weight->shape.part_count;
    int part_rows = spec->parts[0].rows; /* gate and up have the same */
    bool is_turned = spec->woven && checkpoint_has(reader->checkpoint, name);
    int rows = is_turned ? spec->columns : parts * part_rows;
    int columns = is_turned ? parts * part_rows : spec->columns;
    StoredMatrix stack;
    if (!checkpoint_find_experts(reader->checkpoint, name, spec->experts, rows, columns, is_turned,
                                 &stack, error)) {
        return false;
    }
    StoredMatrix expert = stored_matrix_slice(&stack, index.expert * rows, rows);
    if (is_turned) {
        expert = stored_matrix_transpose(&expert);
    }
    *found = is_turned || format_is_fp4(stack.stored.format)
                 ? stored_matrix_unweave(&expert, index.part, parts)
                 : stored_matrix_slice(&expert, index.part * part_rows, part_rows);
    return true;
}

/* ---- Bands ---- */

static bool find_in_bands(const Reader *reader, const Weight *weight, PartIndex index, int row,
                          StoredMatrix *found, Error *error)
{
    const WeightPart *part = &weight->spec.parts[index.part];
    Bands bands = part->bands;
    int band_rows = part->rows / bands.count;
    int columns = weight->spec.columns;
    StoredMatrix whole;
    if (!checkpoint_find_matrix(reader->checkpoint, weight_module(weight, index).text,
                                bands.count * bands.stride, bands.transposed ? band_rows : columns,
                                &whole, error)) {
        return false;
    }
    StoredMatrix band = stored_matrix_slice(&whole, row / band_rows * bands.stride + bands.first,
                                            bands.transposed ? columns : band_rows);
    if (bands.transposed) {
        band = stored_matrix_transpose(&band);
    }
    *found = from_row(&band, row % band_rows);
    return true;
}

/* ---- Parts that were quantized as one matrix, in chunks ---- */

/* Only its maker's block FP8 is in chunks. Others who save such a module put its parts in order. */
static bool find_in_fused(const Reader *reader, const char *module, const Weight *weight, int part,
                          int row, StoredMatrix *found, Error *error)
{
    const WeightSpec *spec = &weight->spec;
    char *scales = string_format("%s.weight_scale_inv", module);
    int chunks = checkpoint_has(reader->checkpoint, scales) ? spec->chunks : 1;
    free(scales);
    int first = 0;
    int chunk_rows = 0;
    for (int i = 0; i < weight->shape.part_count; i++) {
        first += i < part ? spec->parts[i].rows / chunks : 0;
        chunk_rows += spec->parts[i].rows / chunks;
    }
    StoredMatrix whole;
    if (!checkpoint_find_chunks(reader->checkpoint, module, chunks, chunk_rows, spec->columns,
                                &whole, error)) {
        return false;
    }
    int own_rows = spec->parts[part].rows / chunks;
    *found = stored_matrix_slice(&whole, row / own_rows * chunk_rows + first + row % own_rows,
                                 own_rows - row % own_rows);
    return true;
}

static bool find_cut_apart(const Reader *reader, const Weight *weight, int part,
                           StoredMatrix *found, Error *error)
{
    const WeightSpec *spec = &weight->spec;
    return checkpoint_find_chunks(
        reader->checkpoint, weight_module(weight, (PartIndex){0, part}).text, spec->chunks,
        spec->parts[part].rows / spec->chunks, spec->columns, found, error);
}

/* Cutting the chunks apart again leaves a block that straddled two parts with the earlier one. So
 * a part's first rows in each chunk may take their scales from the part before. */
static bool find_in_former_chunks(const Reader *reader, const Weight *weight, int part, int row,
                                  StoredMatrix *found, Error *error)
{
    StoredMatrix whole;
    StoredMatrix before = {0};
    if (!find_cut_apart(reader, weight, part, &whole, error) ||
        (part > 0 && !find_cut_apart(reader, weight, part - 1, &before, error))) {
        return false;
    }
    *found = from_row(&whole, row);
    ScaleGrid lender = before.grid;
    if (!lender.tensor || lender.stack_rows == before.stored.rows ||
        lender.stack_rows % lender.block_rows == 0) {
        return true;
    }
    int own_rows = whole.stored.rows / weight->spec.chunks;
    int borrowed = lender.block_rows - lender.stack_rows % lender.block_rows;
    if (!whole.grid.tensor || own_rows != lender.block_rows || 2 * borrowed != own_rows) {
        return error_set(error, ERROR_INVALID,
                         "%s: the blocks of tensor %s start afresh every %d rows, and those of %s "
                         "cannot follow from that",
                         lender.tensor->file, lender.tensor->name, lender.stack_rows, whole.name);
    }
    int place = row % own_rows;
    *found = stored_matrix_slice(&whole, row, borrowed - place % borrowed);
    if (place < borrowed) {
        found->grid = lender;
        found->grid.first_row = (row / own_rows + 1) * lender.stack_rows - borrowed + place;
    }
    return true;
}

bool reader_find_rows(const Reader *reader, const Weight *weight, PartIndex index, int row,
                      StoredMatrix *found, Error *error)
{
    const WeightSpec *spec = &weight->spec;
    if (spec->parts[index.part].bands.count > 0) {
        return find_in_bands(reader, weight, index, row, found, error);
    }
    if (spec->fused) {
        ModuleName module = name_in_scope(weight, spec->fused, "");
        return checkpoint_has_matrix(reader->checkpoint, module.text)
                   ? find_in_fused(reader, module.text, weight, index.part, row, found, error)
                   : find_in_former_chunks(reader, weight, index.part, row, found, error);
    }
    ModuleName stack =
        spec->experts > 0 ? name_in_scope(weight, spec->stacked, "") : (ModuleName){0};
    StoredMatrix whole;
    bool ok =
        spec->experts > 0 && checkpoint_has_experts(reader->checkpoint, stack.text)
            ? find_in_stack(reader, stack.text, weight, index, &whole, error)
            : checkpoint_find_matrix(reader->checkpoint, weight_module(weight, index).text,
                                     spec->parts[index.part].rows, spec->columns, &whole, error);
    if (ok) {
        *found = from_row(&whole, row);
    }
    return ok;
}

bool reader_shares_module(const Reader *reader, const Weight *weight)
{
    const WeightSpec *spec = &weight->spec;
    return spec->parts[0].bands.count > 0 ||
           (spec->fused &&
            checkpoint_has_matrix(reader->checkpoint, name_in_scope(weight, spec->fused, "").text));
}

/* ---- Biases ---- */

/* [expert][row], in the order of the declared parts. */
static bool read_stored_biases(const Reader *reader, const Weight *weight, int rows, float *values,
                               Error *error)
{
    const WeightSpec *spec = &weight->spec;
    int parts = weight->shape.part_count;
    if (spec->experts == 0) {
        bool ok = true;
        for (int part = 0; ok && part < parts; values += spec->parts[part++].rows) {
            char *name = string_format("%s.bias", weight_module(weight, (PartIndex){0, part}).text);
            ok = spec->parts[part].kind == PART_CONTROL ||
                 checkpoint_read_vector(reader->checkpoint, name, spec->parts[part].rows, values,
                                        error);
            free(name);
        }
        return ok;
    }
    assert(spec->woven);
    float *woven = memory_new((size_t)spec->experts * rows, sizeof *woven);
    bool ok = checkpoint_read_lines(reader->checkpoint,
                                    name_in_scope(weight, spec->stacked, "_bias").text,
                                    spec->experts, rows, woven, error);
    for (size_t i = 0; i < (size_t)spec->experts * rows; i++) {
        size_t row = i % rows;
        values[i - row + row % parts * (rows / parts) + row / parts] = woven[i];
    }
    free(woven);
    return ok;
}

bool reader_load_biases(const Reader *reader, Weight *weight, Error *error)
{
    const MatrixShape *shape = &weight->shape;
    int stored_rows = 0;
    for (int part = 0; part < shape->part_count; part++) {
        stored_rows += weight->spec.parts[part].rows;
    }
    float *stored = memory_new((size_t)shape->experts * stored_rows, sizeof *stored);
    float *held = memory_new(weight_bias_count(weight), sizeof *held);
    bool ok = read_stored_biases(reader, weight, stored_rows, stored, error);
    float *from = stored;
    float *to = held;
    for (int position = 0; position < weight_part_count(weight); position++) {
        int index = weight_part_at(weight, position).part;
        const WeightPart *part = &weight->spec.parts[index];
        cut_values(part->cut, from, 1, part->rows);
        memcpy(to, from, cut_size(part->cut, part->rows) * sizeof *to);
        from += part->rows;
        to += shape->part_rows[index];
    }
    if (ok && weight_needs_bias(weight)) {
        ok = load_floats(reader->load, held, weight_bias_count(weight), &weight->bias, error);
    }
    free(stored);
    free(held);
    return ok;
}
