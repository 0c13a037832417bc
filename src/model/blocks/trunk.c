#include <stdio.h>

#include "model/blocks/blocks.h"

static Weight *declare_table(Blueprint *blueprint, WeightRole role, const char *module)
{
    const Split *split = &blueprint->split;
    Extent tokens = split_vocabulary(blueprint->vocabulary, split->ranks, split->rank);
    WeightSpec spec = {
        .role = role,
        .parts = {{.name = module, .rows = blueprint->vocabulary, .cut = cut_of(tokens)}},
        .columns = blueprint->hidden,
    };
    return parameters_add_weight(&blueprint->parameters, &spec);
}

Vector *norm_declare(Blueprint *blueprint, VectorRole role, const char *scope, const char *name,
                     int count)
{
    Parameters *parameters = &blueprint->parameters;
    const char *module = parameters_name(parameters, scope, name);
    Vector *norm = parameters_add_vector(parameters, role, module, "weight", count);
    norm->epsilon = blueprint->norm_epsilon;
    norm->zero_centered = blueprint->zero_centered_norms;
    return norm;
}

Weight *inner_declare(Blueprint *blueprint, const char *scope, const char *name, int rows,
                      int columns)
{
    WeightSpec spec = {
        .role = WEIGHT_INNER,
        .scope = scope,
        .parts = {{.name = name, .rows = rows}},
        .columns = columns,
    };
    return parameters_add_weight(&blueprint->parameters, &spec);
}

void trunk_read_positions(const Config *config, int fallback, Blueprint *blueprint)
{
    blueprint->max_positions =
        config_int(config, "max_position_embeddings", fallback, 1, MODEL_MAX_POSITIONS);
    blueprint->unstretched_positions = blueprint->max_positions;
}

void trunk_name_layers(Blueprint *blueprint, const char *scope, Extent numbers)
{
    blueprint->layer_count = numbers.count;
    blueprint->layers = arena_new(&blueprint->parameters.arena, numbers.count, sizeof(Layer));
    for (int index = 0; index < numbers.count; index++) {
        char number[16];
        snprintf(number, sizeof number, "%d", numbers.first + index);
        blueprint->layers[index].scope = parameters_name(&blueprint->parameters, scope, number);
    }
}

void trunk_declare_bare(const Config *config, const TrunkDefaults *defaults, Blueprint *blueprint)
{
    blueprint->vocabulary =
        config_int(config, "vocab_size", defaults->vocabulary, 1, MODEL_MAX_VOCABULARY);
    blueprint->hidden = config_width(config, "hidden_size", defaults->hidden);
    int layers = config_int(config, "num_hidden_layers", defaults->layers, 1, MODEL_MAX_LAYERS);
    trunk_read_positions(config, defaults->max_positions, blueprint);
    blueprint->norm_epsilon =
        config_float(config, "rms_norm_eps",
                     defaults->norm_epsilon > 0 ? defaults->norm_epsilon : 1e-6F, 1e-30, 1);
    blueprint->zero_centered_norms = defaults->zero_centered_norms;

    blueprint->embedding = declare_table(blueprint, WEIGHT_EMBEDDING, "model.embed_tokens");
    blueprint->head = declare_table(blueprint, WEIGHT_HEAD, "lm_head");
    trunk_name_layers(blueprint, "model.layers", (Extent){0, layers});
}

void trunk_declare_norms(Blueprint *blueprint, const char *last_scope, const char *last_name)
{
    for (int index = 0; index < blueprint->layer_count; index++) {
        Layer *layer = &blueprint->layers[index];
        layer->before_mixer =
            plain_residual_declare(blueprint, VECTOR_NORM, layer->scope, "input_layernorm");
        layer->before_ffn = plain_residual_declare(blueprint, VECTOR_NORM, layer->scope,
                                                   "post_attention_layernorm");
    }
    blueprint->before_head =
        plain_residual_declare(blueprint, VECTOR_FINAL_NORM, last_scope, last_name);
}

void trunk_declare(const Config *config, const TrunkDefaults *defaults, Blueprint *blueprint)
{
    trunk_declare_bare(config, defaults, blueprint);
    trunk_declare_norms(blueprint, "model", "norm");
}
