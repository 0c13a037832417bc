/* The parts that towers have in common. */
#include <math.h>
#include <stdio.h>

#include "model/towers/tower.h"

#define USUAL_THETA 10000

enum {
    MAX_PATCH_SIZE = 64,
    MAX_MERGE_SIZE = 8,
    MAX_FRAMES = 8,
    MAX_WIDTH = 8192,
};

const Weight *tower_declare_weight(Tower *tower, WeightSpec spec)
{
    Weight *weight = parameters_add_weight(&tower->blueprint.parameters, &spec);
    MatrixShape *shape = &weight->shape;
    shape->columns = ROUND_UP(shape->columns, MATRIX_COLUMN_UNIT);
    for (int part = 0; part < shape->part_count; part++) {
        shape->part_rows[part] = ROUND_UP(shape->part_rows[part], MATRIX_COLUMN_UNIT);
    }
    return weight;
}

const Vector *tower_declare_rms(Tower *tower, const char *scope, const char *name, int width,
                                float epsilon)
{
    Parameters *parameters = &tower->blueprint.parameters;
    Vector *weight = parameters_add_vector(
        parameters, VECTOR_INNER_NORM, parameters_name(parameters, scope, name), "weight", width);
    weight->epsilon = epsilon;
    return weight;
}

TowerNorm tower_declare_layer_norm(Tower *tower, const char *scope, const char *name, int width,
                                   float epsilon)
{
    Parameters *parameters = &tower->blueprint.parameters;
    TowerNorm norm = {.weight = tower_declare_rms(tower, scope, name, width, epsilon)};
    norm.bias = parameters_add_vector(parameters, VECTOR_BIAS,
                                      parameters_name(parameters, scope, name), "bias", width);
    return norm;
}

const char *tower_layer_scope(Tower *tower, int layer)
{
    char number[16];
    snprintf(number, sizeof number, "%d", layer);
    return parameters_name(&tower->blueprint.parameters, TOWER_SCOPE ".blocks", number);
}

void tower_declare_attention(Tower *tower, const char *scope, bool biased, TowerLayer *layer)
{
    WeightSpec spec = {
        .role = WEIGHT_MIXER_IN,
        .scope = scope,
        .parts = {{.name = "attn.qkv", .rows = 3 * tower->width}},
        .columns = tower->width,
        .biased = biased,
    };
    layer->qkv = tower_declare_weight(tower, spec);
    spec.role = WEIGHT_OUT;
    spec.parts[0] = (WeightPart){.name = "attn.proj", .rows = tower->width};
    layer->attention_out = tower_declare_weight(tower, spec);
}

static void declare_rope(const Config *vision, Tower *tower)
{
    int head_width = tower->width / tower->heads;
    if (tower->width % (tower->heads * TOWER_HEAD_UNIT) != 0 || head_width > TOWER_MAX_HEAD_WIDTH) {
        config_refuse(vision, "hidden_size / num_heads must be a multiple of %d, up to %d",
                      TOWER_HEAD_UNIT, TOWER_MAX_HEAD_WIDTH);
    }
    Config rope = config_section(vision, "rope_parameters");
    if (strcmp(config_string(&rope, "rope_type", "axial"), "default") != 0) {
        config_require_string(&rope, "rope_type", "axial");
    }
    float theta = config_float(vision, "rope_theta", USUAL_THETA, 2, 1e30);
    theta = config_float(&rope, "rope_theta", theta, 2, 1e30);
    Vector *frequencies = parameters_add_computed(&tower->blueprint.parameters, head_width / 4);
    for (int pair = 0; pair < frequencies->count; pair++) {
        double exponent = (float)pair / (float)frequencies->count;
        frequencies->computed[pair] = 1 / (float)pow(theta, exponent);
    }
    tower->frequencies = frequencies;
}

void tower_declare_trunk(const Config *vision, TowerDefaults defaults, Tower *tower)
{
    Blueprint *blueprint = &tower->blueprint;
    blueprint->layer_count = config_int(vision, "depth", defaults.layers, 1, MODEL_MAX_LAYERS);
    tower->layers =
        arena_new(&blueprint->parameters.arena, blueprint->layer_count, sizeof(TowerLayer));
    tower->width =
        config_multiple(vision, "hidden_size", defaults.width, MATRIX_COLUMN_UNIT, MAX_WIDTH);
    tower->heads = config_int(vision, "num_heads", defaults.heads, 1, MAX_WIDTH);
    tower->patch_size = config_int(vision, "patch_size", defaults.patch_size, 1, MAX_PATCH_SIZE);
    tower->merge_size = config_int(vision, "spatial_merge_size", 2, 1, MAX_MERGE_SIZE);
    tower->frames = config_int(vision, "temporal_patch_size", 2, 1, MAX_FRAMES);
    config_require_int(vision, "in_channels", TOWER_CHANNELS);
    if (config_width(vision, "out_hidden_size", defaults.feature_width) != tower->feature_width) {
        config_refuse(vision, "out_hidden_size must be the language model's hidden_size, %d",
                      tower->feature_width);
    }
    declare_rope(vision, tower);
    WeightSpec embedding = {
        .role = WEIGHT_INNER,
        .scope = TOWER_SCOPE,
        .parts = {{.name = "patch_embed.proj", .rows = tower->width}},
        .columns = TOWER_CHANNELS * tower->frames * tower->patch_size * tower->patch_size,
        .biased = true,
    };
    tower->patch_embedding = tower_declare_weight(tower, embedding);
}
