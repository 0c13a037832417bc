/* The rows that a model works on during a step. */
#include "model/model_internal.h"

enum {
    SCRATCH_ROW_UNIT = 128, /* so that a block's rows are aligned to 256 bytes in any format */
};

void model_release_activations(Model *model)
{
    Pass *pass = &model->pass;
    Rows *all[] = {&pass->residual,   &pass->streams,       &pass->stream_gates,
                   &pass->stream_mix, &pass->stream_mixing, &pass->scratch,
                   &pass->term,       &pass->logits,        &pass->own_logits};
    for (size_t index = 0; index < COUNT_OF(all); index++) {
        pass->device->methods->release(pass->device, all[index]->data);
        all[index]->data = NULL;
    }
    for (int index = 0; model->drafter && index < DRAFTER_MAX_BUFFERS; index++) {
        Rows *rows = &model->drafter->buffers[index].rows;
        pass->device->methods->release(pass->device, rows->data);
        rows->data = NULL;
    }
}

/* `rows` has its width and format. */
static bool allocate_rows(Device *device, int count, Rows *rows, Error *error)
{
    size_t bytes = format_value_bytes(rows->format, (size_t)count * (size_t)rows->width);
    rows->data = device->methods->allocate(device, bytes, error);
    return rows->data != NULL;
}

static bool allocate_streams(Pass *pass, const Blueprint *blueprint, int rows, Error *error)
{
    Device *device = pass->device;
    pass->streams = (Rows){.width = blueprint->streams * blueprint->hidden, .format = FORMAT_F32};
    pass->stream_gates = (Rows){.width = STREAMS_MAX_COUNT, .format = FORMAT_F32};
    pass->stream_mix = (Rows){.width = blueprint->hidden, .format = device->activation_format};
    pass->stream_mixing = (Rows){.width = HYPER_MIXING_WIDTH, .format = FORMAT_F32};
    return allocate_rows(device, rows, &pass->streams, error) &&
           (!blueprint->mixes_streams ||
            allocate_rows(device, rows, &pass->stream_mixing, error)) &&
           allocate_rows(device, rows, &pass->stream_gates, error) &&
           allocate_rows(device, rows, &pass->stream_mix, error);
}

static int scratch_width(const Blueprint *blueprint)
{
    int width = 0;
    for (int index = 0; index < blueprint->layer_count; index++) {
        const Layer *layer = &blueprint->layers[index];
        width = MAX(width, MAX(layer->mixer->scratch_width, layer->ffn->scratch_width));
        width = MAX(width, layer->injector ? layer->injector->scratch_width : 0);
    }
    return width;
}

static bool allocate_scratch(Model *model, int rows, Error *error)
{
    Pass *pass = &model->pass;
    int width = scratch_width(&model->description.blueprint);
    if (model->drafter) {
        width = MAX(width, model->drafter->scratch_width);
        width = MAX(width, scratch_width(&model->drafter->blueprint));
    }
    Format format = pass->device->activation_format;
    int aligned_rows = ROUND_UP(rows, SCRATCH_ROW_UNIT);
    pass->scratch = (Rows){.width = width, .format = format};
    pass->column_size = format_value_bytes(format, (size_t)aligned_rows);
    return allocate_rows(pass->device, aligned_rows, &pass->scratch, error);
}

static bool allocate_for_exchanges(Model *model, int rows, int samples, Error *error)
{
    const Blueprint *blueprint = &model->description.blueprint;
    Pass *pass = &model->pass;
    pass->term = (Rows){.width = blueprint->hidden, .format = FORMAT_F32};
    pass->own_logits = (Rows){.width = matrix_rows(&blueprint->head->shape), .format = FORMAT_F32};
    return allocate_rows(pass->device, rows, &pass->term, error) &&
           allocate_rows(pass->device, samples, &pass->own_logits, error);
}

static bool allocate_for_drafter(Drafter *drafter, Device *device, StepCounts limits, Error *error)
{
    for (int index = 0; index < DRAFTER_MAX_BUFFERS; index++) {
        DraftBuffer *buffer = &drafter->buffers[index];
        buffer->rows.format = buffer->is_activation ? device->activation_format : FORMAT_F32;
        int rows = buffer->is_for_step ? limits.rows : limits.generated_rows;
        if (buffer->rows.width > 0 && !allocate_rows(device, rows, &buffer->rows, error)) {
            return false;
        }
    }
    return true;
}

bool model_reserve(Model *model, StepCounts limits, Error *error)
{
    if (model->group) {
        return ranks_reserve(model, limits, error);
    }
    const Blueprint *blueprint = &model->description.blueprint;
    Pass *pass = &model->pass;
    int rows = MAX(limits.rows, 1);
    int samples = MAX(limits.samples, 1);
    model_release_activations(model);
    if (model->tower) {
        tower_size_rows(model->tower, pass->device, limits);
    }
    pass->residual = (Rows){.width = blueprint->hidden, .format = FORMAT_F32};
    pass->logits = (Rows){.width = blueprint->vocabulary, .format = FORMAT_F32};
    return allocate_rows(pass->device, rows, &pass->residual, error) &&
           allocate_rows(pass->device, samples, &pass->logits, error) &&
           allocate_scratch(model, rows, error) &&
           (!model->drafter || allocate_for_drafter(model->drafter, pass->device, limits, error)) &&
           (blueprint->streams == 0 || allocate_streams(pass, blueprint, rows, error)) &&
           (blueprint->split.ranks == 1 || allocate_for_exchanges(model, rows, samples, error));
}
