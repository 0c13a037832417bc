#include "model/model.h"

#include <stdlib.h>

#include "base/memory.h"
#include "model/forward.h"
#include "model/model_internal.h"

enum {
    TOKEN_LOG_BYTES = PAGE_TOKENS * sizeof(int32_t),
};

/* ---- Running ---- */

static void run_model(Device *device, const void *context)
{
    const Model *model = context;
    assert(device == model->pass.device && model->pass.residual.data);
    forward_step(&model->description.blueprint, model->tower, model->drafter, &model->pass);
}

Program model_program(const Model *model)
{
    return model->group ? ranks_program(model) : (Program){.run = run_model, .context = model};
}

/* ---- Opening ---- */

Model *model_open(const char *folder, Error *error)
{
    return model_open_with(folder, NULL, error);
}

Model *model_open_with(const char *folder, const char *overrides, Error *error)
{
    return model_open_rank(folder, overrides, (Split){.ranks = 1}, error);
}

Model *model_open_rank(const char *folder, const char *overrides, Split split, Error *error)
{
    Model *model = memory_new(1, sizeof *model);
    model->folder = string_copy(folder);
    model->overrides = string_copy(overrides);
    model->description.blueprint.split = split;
    if (!description_read_with(folder, overrides, &model->description, error)) {
        model_close(model);
        return NULL;
    }
    return model;
}

const ModelInfo *model_info(const Model *model)
{
    return &model->description.info;
}

/* ---- Loading ---- */

static void lay_out_layers(const Blueprint *blueprint, StateLayout layout)
{
    for (int index = 0; index < blueprint->layer_count; index++) {
        const Layer *layer = &blueprint->layers[index];
        if (layer->injector) {
            layer->injector->methods->lay_out(layer->injector, layout);
        }
        layer->mixer->methods->lay_out(layer->mixer, layout);
    }
}

/* What a drafter reads is no part of what the sizes say of a row. */
static void lay_out_drafter(Drafter *drafter, StateLayout layout)
{
    ModelSizes *sizes = layout.sizes;
    ModelSizes with_drafter = *sizes;
    layout.sizes = &with_drafter;
    if (drafter->shifts_tokens) {
        drafter->token_log = layout_take_page(layout, TOKEN_LOG_BYTES);
    }
    lay_out_layers(&drafter->blueprint, layout);
    sizes->page = with_drafter.page;
    sizes->slot = with_drafter.slot;
}

static void lay_out_state(Model *model)
{
    StateLayout layout = {.device = model->pass.device, .sizes = &model->sizes};
    model->pass.token_log = layout_take_page(layout, TOKEN_LOG_BYTES);
    lay_out_layers(&model->description.blueprint, layout);
    if (model->drafter) {
        lay_out_drafter(model->drafter, layout);
    }
    model->pass.pool.page_stride = model->sizes.page;
    model->pass.slots.slot_stride = model->sizes.slot;
}

static void measure_weights(const Blueprint *blueprint, ModelSizes *sizes)
{
    size_t expert_bytes = 0; /* of one expert from each layer that has them */
    for (const Weight *weight = blueprint->parameters.weights; weight; weight = weight->next) {
        size_t bytes = weight_matrix(weight) ? weight_matrix(weight)->bytes : 0;
        if (weight->bias) {
            bytes += (size_t)weight_bias_count(weight) * sizeof *weight->bias;
        }
        sizes->weights += weight->tied_to ? 0 : bytes;
        if (weight->spec.experts > 0) {
            expert_bytes += bytes / (size_t)weight->spec.experts;
        } else if (weight->spec.role != WEIGHT_EMBEDDING) {
            sizes->always_read += bytes;
        }
    }
    for (const HostTable *table = blueprint->parameters.tables; table; table = table->next) {
        sizes->on_host += row_table_bytes(table->rows);
    }
    for (const Vector *vector = blueprint->parameters.vectors; vector; vector = vector->next) {
        size_t bytes = (size_t)vector_held(vector) * sizeof *vector->values;
        sizes->weights += bytes;
        sizes->always_read += vector->role == VECTOR_EXPERTS ? 0 : bytes;
    }
    sizes->expert = expert_bytes / (size_t)MAX(blueprint->routed_layers, 1);
}

static void measure_all_weights(Model *model)
{
    measure_weights(&model->description.blueprint, &model->sizes);
    if (model->drafter) {
        ModelSizes own = {0};
        measure_weights(&model->drafter->blueprint, &own);
        const Weight *copy = model->drafter->head_copy.weights;
        model->sizes.weights += own.weights + (copy && copy->matrix ? copy->matrix->bytes : 0);
    }
    if (model->tower) {
        ModelSizes own = {0};
        measure_weights(&model->tower->blueprint, &own);
        model->tower->info.weights = own.weights;
        model->sizes.weights += own.weights;
    }
}

/* The format that each matrix ended up in stands for the flags and the recipe that chose it. */
static Digest identify(const Description *description, const Buffer *sources)
{
    Buffer text = {0};
    buffer_printf(&text, "%s\n%s\n", description->config_text, buffer_text(sources));
    for (const Weight *weight = description->blueprint.parameters.weights; weight;
         weight = weight->next) {
        buffer_printf(&text, "%d:%d ", weight->shape.format, weight->shape.part_count);
    }
    Digest identity = digest_extend((Digest){0}, text.data, text.size);
    buffer_free(&text);
    return identity;
}

bool model_load(Model *model, Device *device, const LoadOptions *options, Error *error)
{
    assert(!model->pass.device && !model->group);
    if (device_ranks(device) > 1) {
        return ranks_load(model, device, options, error);
    }
    model->pass.device = device;
    Description *description = &model->description;
    Buffer sources = {0};
    const ShippedDrafter *shipped = NULL;
    LoadOptions for_text = *options;
    const char **rules = model_pick_rules(model, &for_text, false);
    Load load = {
        .folder = model->folder,
        .blueprint = &description->blueprint,
        .device = device,
        .recipe = &description->recipe,
        .options = &for_text,
        .sources = &sources,
        .shipped = drafter_may_ship(&options->drafter) ? &shipped : NULL,
        .tower_follows = options->with_tower && description->has_tower,
        .description = description,
    };
    bool loaded = load_check_quantization(&load, error) &&
                  load_parameters(&load, description->plain_format, error) &&
                  model_load_drafter(model, &load, shipped, error);
    load.options = options;
    loaded = loaded && model_load_tower(model, &load, error);
    if (loaded) {
        lay_out_state(model);
        measure_all_weights(model);
        model->identity = identify(description, &sources);
    }
    buffer_free(&sources);
    free(rules);
    return loaded;
}

ModelSizes model_sizes(const Model *model)
{
    return model->sizes;
}

int model_drafts(const Model *model)
{
    const Drafter *drafter = ranks_any(model)->drafter;
    return drafter ? drafter->drafts : 0;
}

bool model_drafter_is_apart(const Model *model)
{
    return ranks_any(model)->drafter_is_apart;
}

bool model_drafts_in_blocks(const Model *model)
{
    const Drafter *drafter = ranks_any(model)->drafter;
    return drafter && drafter->methods->tap;
}

static void visit_weight(const Weight *weight, Format plain, ModelVisitor *visit, void *context)
{
    for (int position = 0; position < weight_part_count(weight); position++) {
        PartIndex index = weight_part_at(weight, position);
        const WeightPart *part = &weight->spec.parts[index.part];
        ModuleName name = weight_module(weight, index);
        Format format = weight->on_host ? plain : weight->shape.format;
        visit(context,
              &(ModelTensor){name.text, format, (size_t)part->rows * weight->spec.columns});
        if (weight->spec.biased && part->kind != PART_CONTROL) {
            visit(context, &(ModelTensor){name.text, plain, (size_t)part->rows});
        }
    }
}

static void visit_parameters(const Parameters *parameters, Format plain, ModelVisitor *visit,
                             void *context)
{
    for (const Weight *weight = parameters->weights; weight; weight = weight->next) {
        if (!weight->tied_to) {
            visit_weight(weight, plain, visit, context);
        }
    }
    for (const Vector *vector = parameters->vectors; vector; vector = vector->next) {
        if (vector->role != VECTOR_COMPUTED) {
            visit(context, &(ModelTensor){vector->name, plain, (size_t)vector->count});
        }
    }
}

void model_visit_tensors(const Model *model, ModelVisitor *visit, void *context)
{
    const Model *own = ranks_any(model);
    Format plain = model->description.plain_format;
    visit_parameters(&own->description.blueprint.parameters, plain, visit, context);
    if (own->tower) {
        visit_parameters(&own->tower->blueprint.parameters, plain, visit, context);
    }
}

Digest model_identity(const Model *model)
{
    return model->identity;
}

/* ---- State, and the end ---- */

void model_bind_state(Model *model, void *pool, void *slots)
{
    assert(slots || model->sizes.slot == 0);
    if (model->group) {
        ranks_bind_state(model, pool, slots);
    }
    model->pass.pool.base = pool;
    model->pass.slots.base = slots;
}

bool model_read_logits(const Model *model, int samples, float *logits, Error *error)
{
    model = ranks_any(model);
    Device *device = model->pass.device;
    size_t bytes = (size_t)samples * (size_t)model->pass.logits.width * sizeof *logits;
    return device->methods->download(device, logits, model->pass.logits.data, bytes, error);
}

void model_close(Model *model)
{
    if (!model || (model->group && !ranks_close(model))) {
        return;
    }
    if (model->pass.device) {
        model_release_activations(model);
    }
    tower_free(model->tower, model->pass.device);
    drafter_free(model->drafter, model->pass.device);
    description_free(&model->description, model->pass.device);
    free(model->overrides);
    free(model->folder);
    free(model);
}
