/* The tower of Qwen3.5 and later: learnt positions beside RoPE, LayerNorm, and GELU. */
#include <math.h>

#include "model/towers/tower.h"

#define EPSILON 1e-6F

static const TowerDefaults DEFAULTS = {
    .layers = 27, .width = 1152, .heads = 16, .patch_size = 16, .feature_width = 3584};

enum {
    MLP_WIDTH = 4304,
    POSITIONS = 48 * 48,
    MAX_POSITIONS = 256 * 256,
    START_TOKEN = 248053,
    END_TOKEN = 248054,
    IMAGE_TOKEN = 248056,
};

static const Weight *declare_linear(Tower *tower, WeightRole role, const char *scope,
                                    WeightPart part, int columns)
{
    WeightSpec spec = {role, scope, .parts = {part}, .columns = columns, .biased = true};
    return tower_declare_weight(tower, spec);
}

static void declare_layer(Tower *tower, int index, int mlp_width)
{
    TowerLayer *layer = &tower->layers[index];
    const char *scope = tower_layer_scope(tower, index);
    int width = tower->width;
    layer->before_attention = tower_declare_layer_norm(tower, scope, "norm1", width, EPSILON);
    tower_declare_attention(tower, scope, true, layer);
    layer->before_mlp = tower_declare_layer_norm(tower, scope, "norm2", width, EPSILON);
    layer->up = declare_linear(tower, WEIGHT_FFN_IN, scope,
                               (WeightPart){"mlp.linear_fc1", .rows = mlp_width}, width);
    layer->down = declare_linear(tower, WEIGHT_OUT, scope,
                                 (WeightPart){"mlp.linear_fc2", .rows = width}, mlp_width);
}

static void declare_merger(Tower *tower)
{
    const char *scope = TOWER_SCOPE ".merger";
    int joined = tower_token_patches(tower) * tower->width;
    tower->final_norm = tower_declare_layer_norm(tower, scope, "norm", tower->width, EPSILON);
    tower->merger_up = declare_linear(tower, WEIGHT_INNER, scope,
                                      (WeightPart){"linear_fc1", .rows = joined}, joined);
    tower->merger_down =
        declare_linear(tower, WEIGHT_INNER, scope,
                       (WeightPart){"linear_fc2", .rows = tower->feature_width}, joined);
}

void qwen_tower_describe(const Config *whole, Tower *tower)
{
    tower->info.start_token = config_int(whole, "vision_start_token_id", START_TOKEN, 0, INT32_MAX);
    tower->info.image_token = config_int(whole, "image_token_id", IMAGE_TOKEN, 0, INT32_MAX);
    tower->info.end_token = config_int(whole, "vision_end_token_id", END_TOKEN, 0, INT32_MAX);

    Config vision = config_section(whole, "vision_config");
    tower_declare_trunk(&vision, DEFAULTS, tower);
    tower->uses_tanh = strcmp(config_string(&vision, "hidden_act", ""), "gelu") != 0;
    if (tower->uses_tanh) {
        config_require_string(&vision, "hidden_act", "gelu_pytorch_tanh");
    }
    if (config_count(&vision, "deepstack_visual_indexes") > 0) {
        config_refuse(&vision, "deepstack_visual_indexes must be empty");
    }
    int positions = config_int(&vision, "num_position_embeddings", POSITIONS, 1, MAX_POSITIONS);
    Vector *table = parameters_add_vector(&tower->blueprint.parameters, VECTOR_BIAS, TOWER_SCOPE,
                                          "pos_embed.weight", positions * tower->width);
    table->lines = positions;
    tower->positions = table;
    tower->position_side = (int)sqrt(positions);

    int mlp_width = config_int(&vision, "intermediate_size", MLP_WIDTH, 1, CONFIG_MAX_WIDTH);
    for (int index = 0; index < tower->blueprint.layer_count; index++) {
        declare_layer(tower, index, mlp_width);
    }
    declare_merger(tower);
}
