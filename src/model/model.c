#include "model/model.h"

#include <stdlib.h>

#include "base/memory.h"
#include "model/load.h"
#include "model/model_internal.h"

enum {
    SCRATCH_ROW_UNIT = 128, /* so that a block's rows are aligned to 256 bytes in any format */
};

/* ---- The forward pass ---- */

static Branch residual_open(const Residual *residual, const Pass *pass)
{
    return residual->methods->open(residual, pass);
}

/* One of several ranks writes only its term of an output, and add_terms() makes the whole. */
static Output output_for_rank(const Pass *pass, Output output)
{
    return pass->term.data ? (Output){.rows = pass->term} : output;
}

static void add_terms(const Pass *pass, Output output, bool has_no_term)
{
    if (pass->term.data) {
        ExchangeOp sum = {.own = pass->term, .has_no_term = has_no_term, .output = output};
        pass->device->ops->exchange(pass->device, &sum);
    }
}

static void run_layer(const Layer *layer, const Pass *pass)
{
    if (layer->injector) {
        layer->injector->methods->run(layer->injector, pass);
    }
    Branch mixing = residual_open(layer->before_mixer, pass);
    layer->mixer->methods->run(layer->mixer, pass,
                               (Branch){mixing.input, output_for_rank(pass, mixing.output)});
    add_terms(pass, mixing.output, layer->mixer->has_no_output);

    Branch feeding = residual_open(layer->before_ffn, pass);
    if (!layer->ffn->has_no_output) {
        layer->ffn->methods->run(layer->ffn, pass,
                                 (Branch){feeding.input, output_for_rank(pass, feeding.output)});
    }
    add_terms(pass, feeding.output, layer->ffn->has_no_output);
}

static void run_embedding(const Blueprint *blueprint, const Pass *pass)
{
    Device *device = pass->device;
    const Weight *embedding = blueprint->embedding;
    Output output = {.rows = pass->residual};
    EmbedOp embed = {
        .table = embedding->matrix,
        .first_token = embedding->spec.parts[0].cut.runs[0].first,
        .tokens = pass_log(pass, pass->token_log),
        .output = output_for_rank(pass, output).rows,
    };
    device->ops->embed(device, &embed);

    if (embedding->on_host) {
        LookupOp lookup = host_table_lookup(embedding->on_host, embed.tokens, output.rows);
        device->ops->lookup(device, &lookup);
    } else {
        add_terms(pass, output, !embed.table);
    }
}

static void run_head(const Model *model)
{
    const Blueprint *blueprint = &model->description.blueprint;
    Device *device = model->pass.device;
    int ranks = blueprint->split.ranks;
    Input last = residual_open(blueprint->before_head, &model->pass).input;
    if (!weight_is_empty(blueprint->head)) {
        Output own = {.rows = ranks > 1 ? model->own_logits : model->logits};
        LinearOp head = weight_linear(blueprint->head, last, own);
        head.samples_only = true;
        device->ops->linear(device, &head);
    }
    if (ranks > 1) {
        ExchangeOp join = {
            .kind = EXCHANGE_JOIN,
            .own = model->own_logits,
            .output = {.rows = model->logits},
            .samples_only = true,
        };
        for (int rank = 0; rank < ranks; rank++) {
            join.columns[rank] = split_vocabulary(blueprint->vocabulary, ranks, rank);
        }
        device->ops->exchange(device, &join);
    }
}

static void run_model(Device *device, const void *context)
{
    const Model *model = context;
    const Blueprint *blueprint = &model->description.blueprint;
    const Pass *pass = &model->pass;
    assert(device == pass->device && pass->residual.data);

    CopyOp copy = {
        .pages = pass->pool.base,
        .page_bytes = model->sizes.page,
        .slots = pass->slots.base,
        .slot_bytes = model->sizes.slot,
    };
    device->ops->copy(device, &copy);

    run_embedding(blueprint, pass);
    for (int index = 0; index < blueprint->layer_count; index++) {
        run_layer(&blueprint->layers[index], pass);
    }
    run_head(model);

    SampleOp sample = {.logits = model->logits, .tokens = pass_log(pass, pass->token_log)};
    device->ops->sample(device, &sample);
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

static void lay_out_state(Model *model)
{
    const Blueprint *blueprint = &model->description.blueprint;
    StateLayout layout = {.device = model->pass.device, .sizes = &model->sizes};
    model->pass.token_log = layout_take_page(layout, PAGE_TOKENS * sizeof(int32_t));
    for (int index = 0; index < blueprint->layer_count; index++) {
        const Layer *layer = &blueprint->layers[index];
        if (layer->injector) {
            layer->injector->methods->lay_out(layer->injector, layout);
        }
        layer->mixer->methods->lay_out(layer->mixer, layout);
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
        sizes->always_read += bytes;
    }
    sizes->expert = expert_bytes / (size_t)MAX(blueprint->routed_layers, 1);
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

static bool load_computed(const Load *load, Error *error)
{
    for (Vector *vector = load->blueprint->parameters.vectors; vector; vector = vector->next) {
        if (vector->role == VECTOR_COMPUTED &&
            !load_floats(load, vector->computed, vector->count, &vector->values, error)) {
            return false;
        }
    }
    return true;
}

/* Nothing is streamed to a hollow device, so a checkpoint's matrices are still to be made. */
static bool make_hollow_matrices(const Load *load, Error *error)
{
    for (Weight *weight = load->blueprint->parameters.weights; weight; weight = weight->next) {
        if (weight_needs_matrix(weight) && !weight->matrix &&
            !load_create_matrix(load, weight, error)) {
            return false;
        }
    }
    return true;
}

bool model_load(Model *model, Device *device, const LoadOptions *options, Error *error)
{
    assert(!model->pass.device && !model->group);
    if (model->description.family->lacks_gpu_kernels && device->kind == DEVICE_CUDA) {
        return error_field(error, "device",
                           "%s models have no GPU kernels so far: use --device cpu",
                           model->description.family->model_type);
    }
    if (device_ranks(device) > 1) {
        return ranks_load(model, device, options, error);
    }
    model->pass.device = device;
    Description *description = &model->description;
    Buffer sources = {0};
    Load load = {
        .folder = model->folder,
        .blueprint = &description->blueprint,
        .device = device,
        .recipe = &description->recipe,
        .options = options,
        .sources = &sources,
    };
    load_choose_cache(&load);
    bool loaded = load_check_quantization(&load, error) && load_computed(&load, error) &&
                  (options->dummy ? load_dummy(&load, description->plain_format, error)
                                  : load_checkpoint(&load, error)) &&
                  (!device->hollow || make_hollow_matrices(&load, error));
    if (loaded) {
        lay_out_state(model);
        measure_weights(&description->blueprint, &model->sizes);
        model->identity = identify(description, &sources);
    }
    buffer_free(&sources);
    return loaded;
}

ModelSizes model_sizes(const Model *model)
{
    return model->sizes;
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

void model_visit_tensors(const Model *model, ModelVisitor *visit, void *context)
{
    const Parameters *parameters = &ranks_any(model)->description.blueprint.parameters;
    Format plain = model->description.plain_format;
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

Digest model_identity(const Model *model)
{
    return model->identity;
}

/* ---- Activations ---- */

static void release_activations(Model *model)
{
    Pass *pass = &model->pass;
    Rows *all[] = {&pass->residual,   &pass->streams,       &pass->stream_gates,
                   &pass->stream_mix, &pass->stream_mixing, &pass->scratch,
                   &pass->term,       &model->logits,       &model->own_logits};
    for (size_t index = 0; index < COUNT_OF(all); index++) {
        pass->device->methods->release(pass->device, all[index]->data);
        all[index]->data = NULL;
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

static bool allocate_scratch(Pass *pass, const Blueprint *blueprint, int rows, Error *error)
{
    int width = 0;
    for (int index = 0; index < blueprint->layer_count; index++) {
        const Layer *layer = &blueprint->layers[index];
        width = MAX(width, MAX(layer->mixer->scratch_width, layer->ffn->scratch_width));
        width = MAX(width, layer->injector ? layer->injector->scratch_width : 0);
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
    model->own_logits = (Rows){.width = matrix_rows(&blueprint->head->shape), .format = FORMAT_F32};
    return allocate_rows(pass->device, rows, &pass->term, error) &&
           allocate_rows(pass->device, samples, &model->own_logits, error);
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
    release_activations(model);
    pass->residual = (Rows){.width = blueprint->hidden, .format = FORMAT_F32};
    model->logits = (Rows){.width = blueprint->vocabulary, .format = FORMAT_F32};
    return allocate_rows(pass->device, rows, &pass->residual, error) &&
           allocate_rows(pass->device, samples, &model->logits, error) &&
           allocate_scratch(pass, blueprint, rows, error) &&
           (blueprint->streams == 0 || allocate_streams(pass, blueprint, rows, error)) &&
           (blueprint->split.ranks == 1 || allocate_for_exchanges(model, rows, samples, error));
}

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
    size_t bytes = (size_t)samples * (size_t)model->logits.width * sizeof *logits;
    return device->methods->download(device, logits, model->logits.data, bytes, error);
}

void model_close(Model *model)
{
    if (!model || (model->group && !ranks_close(model))) {
        return;
    }
    if (model->pass.device) {
        release_activations(model);
    }
    description_free(&model->description, model->pass.device);
    free(model->overrides);
    free(model->folder);
    free(model);
}
