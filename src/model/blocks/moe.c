#include "model/blocks/blocks.h"

typedef struct {
    Ffn ffn;
    MoeSettings settings;
    const Weight *router;
    const Vector *choice_bias;      /* or NULL */
    const Vector *experts_by_token; /* or NULL */
    MlpWeights experts;
    MlpWeights shared; /* NULLs without a shared expert */
} Moe;

static void run(const Ffn *ffn, const Pass *pass, Branch branch)
{
    const Moe *moe = (const Moe *)ffn;
    MoeOp route = {
        .input = branch.input,
        .router = moe->router->matrix,
        .router_bias = moe->router->bias,
        .score = moe->settings.score,
        .choice_bias = vector_values(moe->choice_bias),
        .experts_by_token = vector_values(moe->experts_by_token),
        .tokens = pass_log(pass, pass->token_log),
        .top_k = moe->settings.top_k,
        .renormalize = moe->settings.renormalize,
        .weight_scale = moe->settings.weight_scale,
        .gate_up = moe->experts.gate_up->matrix,
        .down = moe->experts.down->matrix,
        .gate_up_bias = moe->experts.gate_up->bias,
        .down_bias = moe->experts.down->bias,
        .narrowing = moe->experts.gate_up->narrowing,
        .down_input_scales = moe->experts.down->input_scales,
        .output = branch.output,
    };
    if (moe->shared.down && !weight_is_empty(moe->shared.down)) {
        route.shared_gate_up = moe->shared.gate_up->matrix;
        route.shared_down = moe->shared.down->matrix;
    }
    pass->device->ops->moe(pass->device, &route);
}

static const FfnMethods METHODS = {.run = run};

static void declare_router(Moe *moe, Blueprint *blueprint, const char *scope)
{
    Parameters *parameters = &blueprint->parameters;
    const MoeSettings *settings = &moe->settings;
    WeightSpec router = {
        .role = WEIGHT_ROUTER,
        .scope = scope,
        .parts = {{.name = settings->router ? settings->router : "gate",
                   .rows = settings->experts}},
        .columns = blueprint->hidden,
        .biased = settings->biased,
    };
    if (settings->shared_width > 0 && settings->score == SCORE_SOFTMAX) {
        router.parts[1] = (WeightPart){.name = "shared_expert_gate", .rows = 1};
    }
    moe->router = parameters_add_weight(parameters, &router);
    if (settings->listed_by_token) {
        Vector *table = parameters_add_vector(parameters, VECTOR_EXPERTS, scope, "gate.tid2eid",
                                              blueprint->vocabulary * settings->top_k);
        table->lines = blueprint->vocabulary;
        moe->experts_by_token = table;
    } else if (settings->score != SCORE_SOFTMAX) {
        moe->choice_bias = parameters_add_vector(parameters, VECTOR_BIAS, scope,
                                                 "gate.e_score_correction_bias", settings->experts);
    }
}

Ffn *moe_declare(Blueprint *blueprint, const Layer *layer, const MoeSettings *settings)
{
    Parameters *parameters = &blueprint->parameters;
    const char *scope = parameters_name(parameters, layer->scope, "mlp");

    /* Every rank routes, and has a part of every expert. The shared one runs within the same op, so
     * it goes only to ranks that have some of the others. */
    Seat seat = split_next_seat(&blueprint->split, SPLIT_FFN);
    seat.count = MIN(seat.count, settings->width / MATRIX_COLUMN_UNIT);

    Moe *moe = arena_new(&parameters->arena, 1, sizeof *moe);
    moe->ffn.methods = &METHODS;
    moe->settings = *settings;
    declare_router(moe, blueprint, scope);
    MlpSettings mlp = {settings->width, settings->biased, settings->activation};
    moe->experts = mlp_declare_weights(blueprint, parameters_name(parameters, scope, "experts"),
                                       mlp, settings->experts, seat);
    moe->ffn.has_no_output = weight_is_empty(moe->experts.down);
    if (settings->shared_width > 0) {
        const char *name = settings->score == SCORE_SOFTMAX ? "shared_expert" : "shared_experts";
        mlp.width = settings->shared_width;
        moe->shared =
            mlp_declare_weights(blueprint, parameters_name(parameters, scope, name), mlp, 0, seat);
    }

    blueprint->routed_layers++;
    blueprint->experts = settings->experts;
    blueprint->top_k = settings->top_k;
    return &moe->ffn;
}

static MoeSettings read_sizes(const Config *config, const MoeSettings *defaults,
                              const char *count_key, int least_experts)
{
    count_key = config_has(config, "num_local_experts") ? "num_local_experts" : count_key;
    MoeSettings settings = *defaults;
    settings.experts =
        config_int(config, count_key, defaults->experts, least_experts, MOE_MAX_EXPERTS);
    settings.top_k = config_int(config, "num_experts_per_tok", defaults->top_k, 1, MOE_MAX_TOP_K);
    settings.width =
        config_width(config, defaults->width_key ? defaults->width_key : "moe_intermediate_size",
                     defaults->width);
    settings.renormalize = config_bool(config, "norm_topk_prob", defaults->renormalize);
    if (settings.experts > 0 && settings.top_k > settings.experts) {
        config_refuse(config, "num_experts_per_tok (%d) must not exceed %s (%d)", settings.top_k,
                      count_key, settings.experts);
    }
    mlp_check_activation(config);
    return settings;
}

MoeSettings moe_read(const Config *config, const MoeSettings *defaults)
{
    bool has_shared = defaults->shared_width > 0;
    MoeSettings settings =
        read_sizes(config, defaults, "num_experts", has_shared || defaults->biased ? 1 : 0);
    if (has_shared) {
        settings.shared_width =
            config_width(config, "shared_expert_intermediate_size", defaults->shared_width);
    }
    return settings;
}

MoeSettings scored_moe_read(const Config *config, const MoeSettings *defaults)
{
    MoeSettings settings = read_sizes(config, defaults, "n_routed_experts", 1);
    int shared = defaults->shared_width > 0;
    settings.shared_width =
        settings.width * config_int(config, "n_shared_experts", shared, 0, MOE_MAX_TOP_K);
    settings.weight_scale =
        config_float(config, "routed_scaling_factor", defaults->weight_scale, 1e-6, 1e6);
    config_require_string(config, "scoring_func",
                          defaults->score == SCORE_SIGMOID ? "sigmoid" : "sqrtsoftplus");
    config_require_string(config, "topk_method", "noaux_tc");
    config_require_int(config, "n_group", 1);
    return settings;
}

bool moe_is_in_layer(const Config *config, int layer, bool usually)
{
    static const char *const TYPES[] = {"dense", "sparse", NULL};
    return config_has(config, "mlp_layer_types")
               ? config_layer_kind(config, "mlp_layer_types", layer, TYPES) != 0
               : usually;
}
