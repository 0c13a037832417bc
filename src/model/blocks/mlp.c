#include "model/blocks/blocks.h"

typedef struct {
    Ffn ffn;
    MlpWeights weights;
} Mlp;

static void run(const Ffn *ffn, const Pass *pass, Branch branch)
{
    const MlpWeights *weights = &((const Mlp *)ffn)->weights;
    Device *device = pass->device;
    Rows hidden = pass_scratch(pass, 0, ffn->scratch_width);

    LinearOp gate_up = weight_linear(weights->gate_up, branch.input, (Output){.rows = hidden});
    device->ops->linear(device, &gate_up);

    LinearOp down = weight_linear(weights->down, (Input){.rows = hidden}, branch.output);
    device->ops->linear(device, &down);
}

static const FfnMethods METHODS = {.run = run};

MlpWeights mlp_declare_weights(Blueprint *blueprint, const char *scope, MlpSettings settings,
                               int experts, Seat seat)
{
    Cut cut = cut_of(split_columns(settings.width, seat));
    WeightSpec gate_up = {
        .role = WEIGHT_FFN_IN,
        .scope = scope,
        .parts = {{.name = "gate_proj", .rows = settings.width, .cut = cut},
                  {.name = "up_proj", .rows = settings.width, .cut = cut}},
        .columns = blueprint->hidden,
        .gated = true,
        .activation = settings.activation,
        .biased = settings.biased,
        .experts = experts,
        .stacked = "gate_up_proj",
        .woven = experts > 0 && settings.biased,
    };
    WeightSpec down = {
        .role = WEIGHT_OUT,
        .scope = scope,
        .parts = {{.name = "down_proj", .rows = blueprint->hidden}},
        .columns = settings.width,
        .column_cut = cut,
        .biased = settings.biased,
        .experts = experts,
        .stacked = "down_proj",
        .woven = gate_up.woven,
    };
    MlpWeights weights;
    weights.gate_up = parameters_add_weight(&blueprint->parameters, &gate_up);
    weights.down = parameters_add_weight(&blueprint->parameters, &down);
    return weights;
}

Ffn *mlp_declare(Blueprint *blueprint, const Layer *layer, const MlpSettings *settings)
{
    const char *scope = parameters_name(&blueprint->parameters, layer->scope, "mlp");
    Mlp *mlp = arena_new(&blueprint->parameters.arena, 1, sizeof *mlp);
    Seat seat = split_next_seat(&blueprint->split, SPLIT_FFN);
    mlp->weights = mlp_declare_weights(blueprint, scope, *settings, 0, seat);
    mlp->ffn = (Ffn){
        .methods = &METHODS,
        .scratch_width = mlp->weights.down->shape.columns,
        .has_no_output = weight_is_empty(mlp->weights.down),
    };
    return &mlp->ffn;
}

void mlp_check_activation(const Config *config)
{
    const char *activation = config_string(config, "hidden_act", "silu");
    if (strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0) {
        config_refuse(config, "hidden_act is \"%s\", but only silu is supported", activation);
    }
}

float mlp_read_limit(const Config *config, float fallback)
{
    return config_float(config, "swiglu_limit", fallback, 1e-6, 1e30);
}

MlpSettings mlp_read(const Config *config, int default_width)
{
    mlp_check_activation(config);
    return (MlpSettings){.width = config_width(config, "intermediate_size", default_width)};
}
