#include "model/drafters/drafter.h"

#include <stdlib.h>

#include "base/memory.h"
#include "model/blocks/blocks.h"

void *drafter_new(size_t size, const Blueprint *model, const char *scope, Extent layers)
{
    Drafter *drafter = memory_new(1, size);
    Blueprint *blueprint = &drafter->blueprint;
    *blueprint = *model;
    blueprint->parameters = (Parameters){0};
    blueprint->streams = 0;
    blueprint->mixes_streams = false;
    blueprint->before_head = NULL;
    trunk_name_layers(blueprint, scope, layers);
    return drafter;
}

void drafter_free(Drafter *drafter, Device *device)
{
    if (drafter) {
        parameters_free(&drafter->blueprint.parameters, device);
        parameters_free(&drafter->head_copy, device);
        free(drafter);
    }
}

void drafter_project(const Pass *pass, const Weight *weight, Input input, Output output)
{
    LinearOp linear = weight_linear(weight, input, output);
    pass->device->ops->linear(pass->device, &linear);
}

void drafter_place(const Pass *pass, Input input, Rows output, int first_column)
{
    PlaceOp place = {
        .input = input,
        .piece = {0, input.rows.width},
        .pieces = 1,
        .output = output,
        .first_column = first_column,
    };
    draft_ops(pass)->place(pass->device, &place);
}
