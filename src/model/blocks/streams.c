/* A residual of several streams. Opening a branch mixes them into its input, and sets the gates by
 * which its output joins each. That output waits in the pass's residual rows, and the next op on
 * the streams folds it in. */
#include "model/blocks/blocks.h"

typedef struct {
    Residual residual;
    Fold fold;
    const Vector *norm;
    const Weight *down;
    const Weight *up;
} StreamResidual;

Streams streams_describe(const Pass *pass, Fold fold)
{
    return (Streams){
        .values = pass->streams,
        .count = pass->streams.width / pass->residual.width,
        .fold = fold,
        .update = pass->residual,
        .gates = pass->stream_gates.data,
    };
}

static Branch open_streams(const Residual *residual, const Pass *pass)
{
    const StreamResidual *reader = (const StreamResidual *)residual;
    MixOp mix = {
        .streams = streams_describe(pass, reader->fold),
        .norm = vector_norm(reader->norm),
        .down = reader->down->matrix,
        .up = reader->up->matrix,
        .output = pass->stream_mix,
    };
    pass->device->ops->mix(pass->device, &mix);
    return (Branch){.input = {.rows = pass->stream_mix}, .output = {.rows = pass->residual}};
}

static const ResidualMethods METHODS = {.open = open_streams};

typedef struct {
    const char *scope;
    int rank;
    Fold fold;
    bool is_last; /* nothing joins the streams after it, so it has no gates */
} Reader;

static Residual *declare_reader(Blueprint *blueprint, Reader reader)
{
    Parameters *parameters = &blueprint->parameters;
    int width = blueprint->streams * blueprint->hidden;
    WeightSpec down = {
        .role = WEIGHT_STREAMS,
        .scope = reader.scope,
        .parts = {{.name = "input_mix_weight_down", .rows = reader.rank}},
        .columns = width,
    };
    if (!reader.is_last) {
        down.parts[1] = (WeightPart){.name = "block_inject_weight", .rows = blueprint->streams};
    }
    WeightSpec up = {
        .role = WEIGHT_STREAMS,
        .scope = reader.scope,
        .parts = {{.name = "input_mix_weight_up", .rows = width}},
        .columns = reader.rank,
    };

    StreamResidual *block = arena_new(&parameters->arena, 1, sizeof *block);
    VectorRole role = reader.is_last ? VECTOR_FINAL_NORM : VECTOR_NORM;
    block->residual.methods = &METHODS;
    block->fold = reader.fold;
    block->norm = norm_declare(blueprint, role, reader.scope, "hc_norm", width);
    block->down = parameters_add_weight(parameters, &down);
    block->up = parameters_add_weight(parameters, &up);
    return &block->residual;
}

Fold streams_first_fold(const Blueprint *blueprint, const Layer *layer)
{
    Fold start = blueprint->starts_with_streams ? FOLD_NOTHING : FOLD_START;
    return layer == blueprint->layers ? start : FOLD_UPDATE;
}

int streams_read_count(const Config *config)
{
    return config_int(config, "hc_count", 4, 2, STREAMS_MAX_COUNT);
}

void streams_declare(const Config *config, const char *scope, Blueprint *blueprint)
{
    Parameters *parameters = &blueprint->parameters;
    int rank = config_width(config, "hc_lowrank", 320);
    for (int index = 0; index < blueprint->layer_count; index++) {
        Layer *layer = &blueprint->layers[index];
        Reader before_mixer = {
            .scope = parameters_name(parameters, layer->scope, "attn_hyper_connection"),
            .rank = rank,
            .fold = layer->injector ? FOLD_NOTHING : streams_first_fold(blueprint, layer),
        };
        Reader before_ffn = {
            .scope = parameters_name(parameters, layer->scope, "mlp_hyper_connection"),
            .rank = rank,
            .fold = FOLD_UPDATE,
        };
        layer->before_mixer = declare_reader(blueprint, before_mixer);
        layer->before_ffn = declare_reader(blueprint, before_ffn);
    }
    Reader before_head = {
        .scope = parameters_name(parameters, scope, "hyper_connection_mixer"),
        .rank = rank,
        .fold = FOLD_UPDATE,
        .is_last = true,
    };
    blueprint->before_head = declare_reader(blueprint, before_head);
}
