#include "model/blocks/blocks.h"

typedef struct {
    Ffn ffn;
    MoeSettings settings;
    const Weight *router;
    MlpWeights experts;
    MlpWeights shared; /* NULLs without a shared expert */
} Moe;

static void run(const Ffn *ffn, const Pass *pass, Branch branch)
{
    const Moe *moe = (const Moe *)ffn;
    MoeOp route = {
        .input = branch.input,
        .router = moe->router->matrix,
        .top_k = moe->settings.top_k,
        .renormalize = moe->settings.renormalize,
        .gate_up = moe->experts.gate_up->matrix,
        .down = moe->experts.down->matrix,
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

Ffn *moe_declare(Blueprint *blueprint, const Layer *layer, const MoeSettings *settings)
{
    Parameters *parameters = &blueprint->parameters;
    const char *scope = parameters_name(parameters, layer->scope, "mlp");
    WeightSpec router = {
        .role = WEIGHT_ROUTER,
        .scope = scope,
        .parts = {{.name = "gate", .rows = settings->experts}},
        .columns = blueprint->hidden,
    };
    if (settings->shared_width > 0) {
        router.parts[1] = (WeightPart){.name = "shared_expert_gate", .rows = 1};
    }

    /* Every rank routes, and has a part of every expert. The shared one runs within the same op, so
     * it goes only to ranks that have some of the others. */
    Seat seat = split_next_seat(&blueprint->split, SPLIT_FFN);
    seat.count = MIN(seat.count, settings->width / MATRIX_COLUMN_UNIT);

    Moe *moe = arena_new(&parameters->arena, 1, sizeof *moe);
    moe->ffn.methods = &METHODS;
    moe->settings = *settings;
    moe->router = parameters_add_weight(parameters, &router);
    moe->experts =
        mlp_declare_weights(blueprint, parameters_name(parameters, scope, "experts"),
                            (MlpSettings){.width = settings->width}, settings->experts, seat);
    moe->ffn.has_no_output = weight_is_empty(moe->experts.down);
    if (settings->shared_width > 0) {
        moe->shared =
            mlp_declare_weights(blueprint, parameters_name(parameters, scope, "shared_expert"),
                                (MlpSettings){.width = settings->shared_width}, 0, seat);
    }

    blueprint->routed_layers++;
    blueprint->experts = settings->experts;
    blueprint->top_k = settings->top_k;
    return &moe->ffn;
}

MoeSettings moe_read(const Config *config, const MoeSettings *defaults)
{
    const char *count_key =
        config_has(config, "num_local_experts") ? "num_local_experts" : "num_experts";
    bool has_shared = defaults->shared_width > 0;
    MoeSettings settings = {0};
    settings.experts =
        config_int(config, count_key, defaults->experts, has_shared ? 1 : 0, MOE_MAX_EXPERTS);
    if (has_shared) {
        settings.shared_width =
            config_width(config, "shared_expert_intermediate_size", defaults->shared_width);
    }
    settings.top_k = config_int(config, "num_experts_per_tok", defaults->top_k, 1, MOE_MAX_TOP_K);
    settings.width = config_width(config, "moe_intermediate_size", defaults->width);
    settings.renormalize = config_bool(config, "norm_topk_prob", defaults->renormalize);
    if (settings.experts > 0 && settings.top_k > settings.experts) {
        config_refuse(config, "num_experts_per_tok (%d) must not exceed %s (%d)", settings.top_k,
                      count_key, settings.experts);
    }
    mlp_check_activation(config);
    return settings;
}
