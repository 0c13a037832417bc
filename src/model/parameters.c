#include "model/parameters.h"

#include <stdio.h>

const char *parameters_name(Parameters *parameters, const char *scope, const char *name)
{
    scope = scope ? scope : "";
    size_t size = strlen(scope) + strlen(name) + sizeof ".";
    char *joined = arena_new(&parameters->arena, size, 1);
    snprintf(joined, size, "%s%s%s", scope, *scope ? "." : "", name);
    return joined;
}

static MatrixShape shape_of(const WeightSpec *spec)
{
    MatrixShape shape = {
        .experts = MAX(spec->experts, 1),
        .columns = cut_size(spec->column_cut, spec->columns),
        .gated = spec->gated,
        .activation = spec->activation,
    };
    int unit = spec->parts[1].name ? MATRIX_ROW_UNIT : 1;
    while (shape.part_count < MATRIX_MAX_PARTS && spec->parts[shape.part_count].name) {
        const WeightPart *part = &spec->parts[shape.part_count];
        shape.part_rows[shape.part_count++] = ROUND_UP(cut_size(part->cut, part->rows), unit);
    }
    return shape;
}

Weight *parameters_add_weight(Parameters *parameters, const WeightSpec *spec)
{
    Weight *weight = arena_new(&parameters->arena, 1, sizeof *weight);
    weight->spec = *spec;
    weight->shape = shape_of(spec);
    Weight **link = parameters->weights ? &parameters->last_weight->next : &parameters->weights;
    *link = weight;
    parameters->last_weight = weight;
    return weight;
}

void parameters_split_weight(Parameters *parameters, Weight *weight, int part)
{
    assert(part > 0 && !weight->rest && weight->spec.experts == 0);
    Weight *rest = arena_new(&parameters->arena, 1, sizeof *rest);
    *rest = *weight;
    for (int index = 0; index < MATRIX_MAX_PARTS; index++) {
        bool exists = part + index < MATRIX_MAX_PARTS;
        rest->spec.parts[index] = exists ? weight->spec.parts[part + index] : (WeightPart){0};
        rest->shape.part_rows[index] = exists ? weight->shape.part_rows[part + index] : 0;
    }
    for (int index = part; index < MATRIX_MAX_PARTS; index++) {
        weight->spec.parts[index] = (WeightPart){0};
        weight->shape.part_rows[index] = 0;
    }
    rest->shape.part_count -= part;
    weight->shape.part_count = part;
    weight->rest = rest;
    weight->next = rest;
    if (parameters->last_weight == weight) {
        parameters->last_weight = rest;
    }
}

static Vector *add_vector(Parameters *parameters, VectorRole role, int count)
{
    Vector *vector = arena_new(&parameters->arena, 1, sizeof *vector);
    vector->role = role;
    vector->count = count;
    Vector **link = parameters->vectors ? &parameters->last_vector->next : &parameters->vectors;
    *link = vector;
    parameters->last_vector = vector;
    return vector;
}

Vector *parameters_add_vector(Parameters *parameters, VectorRole role, const char *scope,
                              const char *name, int count)
{
    Vector *vector = add_vector(parameters, role, count);
    vector->name = parameters_name(parameters, scope, name);
    return vector;
}

Vector *parameters_add_convolution(Parameters *parameters, const char *scope, int channels,
                                   int taps)
{
    Vector *vector = parameters_add_vector(parameters, VECTOR_CONVOLUTION, scope, "conv1d.weight",
                                           channels * taps);
    vector->taps = taps;
    return vector;
}

LayerCache *parameters_add_cache(Parameters *parameters, const char *scope)
{
    LayerCache *added = arena_new(&parameters->arena, 1, sizeof *added);
    *added = (LayerCache){.scope = scope, .next = parameters->caches};
    parameters->caches = added;
    return added;
}

HostTable *parameters_add_table(Parameters *parameters, const HostTable *table)
{
    HostTable *added = arena_new(&parameters->arena, 1, sizeof *added);
    *added = *table;
    added->next = parameters->tables;
    parameters->tables = added;
    return added;
}

Vector *parameters_add_computed(Parameters *parameters, int count)
{
    Vector *vector = add_vector(parameters, VECTOR_COMPUTED, count);
    vector->computed = arena_new(&parameters->arena, count, sizeof *vector->computed);
    return vector;
}

void parameters_free(Parameters *parameters, Device *device)
{
    if (device) {
        for (Weight *weight = parameters->weights; weight; weight = weight->next) {
            device->methods->matrix_destroy(device, weight->matrix);
            device->methods->release(device, weight->bias);
            device->methods->release(device, weight->input_scales);
        }
        for (Vector *vector = parameters->vectors; vector; vector = vector->next) {
            device->methods->release(device, vector->values);
        }
    }
    for (HostTable *table = parameters->tables; table; table = table->next) {
        row_table_close(table->rows);
    }
    arena_free(&parameters->arena);
}

ModuleName weight_module(const Weight *weight, PartIndex index)
{
    const WeightSpec *spec = &weight->spec;
    const char *name = spec->parts[index.part].name;
    ModuleName module;
    if (spec->experts > 0) {
        snprintf(module.text, sizeof module.text, "%s.%d.%s", spec->scope, index.expert, name);
    } else if (spec->scope) {
        snprintf(module.text, sizeof module.text, "%s.%s", spec->scope, name);
    } else {
        snprintf(module.text, sizeof module.text, "%s", name);
    }
    return module;
}
