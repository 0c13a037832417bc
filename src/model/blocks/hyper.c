/* Hyper-connections: a residual of several streams that each branch also mixes with one another. As
 * in streams.c, a branch's output waits in the pass's residual rows until the next one opens. */
#include "model/blocks/blocks.h"

enum {
    MAX_ROUNDS = 1000,
};

typedef struct {
    Residual residual;
    Fold fold;
    float epsilon;
    int rounds;
    const Weight *projection; /* NULL for the streams' mean */
    const Vector *bias;
    const Vector *scales;
    const Vector *norm;
    bool skips_norm;
} Hyper;

static Branch open_hyper(const Residual *residual, const Pass *pass)
{
    const Hyper *hyper = (const Hyper *)residual;
    HyperOp read = {
        .streams = streams_describe(pass, hyper->fold),
        .mixing = pass->stream_mixing.data,
        .projection = hyper->projection ? hyper->projection->matrix : NULL,
        .bias = vector_values(hyper->bias),
        .scales = vector_values(hyper->scales),
        .epsilon = hyper->epsilon,
        .rounds = hyper->rounds,
        .norm = {hyper->skips_norm ? NULL : hyper->norm->values, hyper->norm->epsilon},
        .output = pass->stream_mix,
    };
    pass->device->ops->hyper(pass->device, &read);
    return (Branch){.input = {.rows = pass->stream_mix}, .output = {.rows = pass->residual}};
}

static const ResidualMethods METHODS = {.open = open_hyper};

/* What the tensors of a projection are called, and how much it gives. */
typedef struct {
    const char *matrix;
    const char *bias;
    const char *scales;
    bool writes; /* otherwise it only says how to read the streams */
} Projection;

static const Projection OF_BRANCH = {"fn", "base", "scale", .writes = true};
static const Projection OF_HEAD = {"hc_fn", "hc_base", "hc_scale", .writes = false};

static void declare_projection(Hyper *hyper, Blueprint *blueprint, const char *scope,
                               Projection kind)
{
    Parameters *parameters = &blueprint->parameters;
    int count = blueprint->streams;
    int rows = kind.writes ? (2 + count) * count : count;
    hyper->projection =
        inner_declare(blueprint, scope, kind.matrix, rows, count * blueprint->hidden);
    hyper->bias = parameters_add_vector(parameters, VECTOR_BIAS, scope, kind.bias, rows);
    hyper->scales =
        parameters_add_vector(parameters, VECTOR_SCALE, scope, kind.scales, kind.writes ? 3 : 1);
}

static Residual *keep(Blueprint *blueprint, const Hyper *hyper)
{
    Hyper *kept = arena_new(&blueprint->parameters.arena, 1, sizeof *kept);
    *kept = *hyper;
    return &kept->residual;
}

static Residual *declare_branch(Blueprint *blueprint, Hyper hyper, const Layer *layer,
                                const char *module, const char *norm)
{
    const char *scope = parameters_name(&blueprint->parameters, layer->scope, module);
    declare_projection(&hyper, blueprint, scope, OF_BRANCH);
    hyper.norm = norm_declare(blueprint, VECTOR_NORM, layer->scope, norm, blueprint->hidden);
    return keep(blueprint, &hyper);
}

void hyper_declare(const Config *config, HyperExit exit, const char *scope, Blueprint *blueprint)
{
    blueprint->streams = config_int(config, "hc_mult", 4, 2, STREAMS_MAX_COUNT);
    blueprint->mixes_streams = true;
    Hyper hyper = {
        .residual = {&METHODS},
        .epsilon = config_float(config, "hc_eps", 1e-6F, 0, 1),
        .rounds = config_int(config, "hc_sinkhorn_iters", 20, 1, MAX_ROUNDS),
    };
    for (int index = 0; index < blueprint->layer_count; index++) {
        Layer *layer = &blueprint->layers[index];
        hyper.fold = streams_first_fold(blueprint, layer);
        layer->before_mixer = declare_branch(blueprint, hyper, layer, "attn_hc", "input_layernorm");
        hyper.fold = FOLD_UPDATE;
        layer->before_ffn =
            declare_branch(blueprint, hyper, layer, "ffn_hc", "post_attention_layernorm");
    }
    if (exit == HYPER_EXIT_LEARNED) {
        declare_projection(&hyper, blueprint,
                           parameters_name(&blueprint->parameters, scope, "hc_head"), OF_HEAD);
    }
    hyper.norm = norm_declare(blueprint, VECTOR_FINAL_NORM, scope, "norm", blueprint->hidden);
    blueprint->before_head = keep(blueprint, &hyper);
}

const Residual *hyper_declare_unnormed_exit(Blueprint *blueprint)
{
    Hyper again = *(const Hyper *)blueprint->before_head;
    again.fold = FOLD_NOTHING;
    again.skips_norm = true;
    return keep(blueprint, &again);
}
