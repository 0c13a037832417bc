/* The tower of GLM-5.3-Flash: RMSNorm, normed heads and gated MLPs, and a convolution that merges a
 * token's patches. */
#include "model/blocks/blocks.h"
#include "model/towers/tower.h"

#define EPSILON 1e-5F
#define GATE_LIMIT 10.0F

static const TowerDefaults DEFAULTS = {
    .layers = 24, .width = 1024, .heads = 16, .patch_size = 14, .feature_width = 1536};

enum {
    MLP_WIDTH = 4096,
    MERGER_WIDTH = 10240,
    START_TOKEN = 154830,
    END_TOKEN = 154831,
    IMAGE_TOKEN = 154854,
};

static WeightSpec gate_up_spec(const char *scope, MlpSettings mlp, int columns)
{
    return (WeightSpec){
        .role = WEIGHT_FFN_IN,
        .scope = scope,
        .parts = {{.name = "gate_proj", .rows = mlp.width}, {.name = "up_proj", .rows = mlp.width}},
        .columns = columns,
        .gated = true,
        .activation = mlp.activation,
        .biased = mlp.biased,
    };
}

static WeightSpec down_spec(const char *scope, MlpSettings mlp, int rows)
{
    return (WeightSpec){
        .role = WEIGHT_OUT,
        .scope = scope,
        .parts = {{.name = "down_proj", .rows = rows}},
        .columns = mlp.width,
        .biased = mlp.biased,
    };
}

static void declare_layer(Tower *tower, int index, MlpSettings mlp, float epsilon)
{
    TowerLayer *layer = &tower->layers[index];
    const char *scope = tower_layer_scope(tower, index);
    int width = tower->width;
    layer->before_attention.weight = tower_declare_rms(tower, scope, "norm1", width, epsilon);
    tower_declare_attention(tower, scope, mlp.biased, layer);
    layer->query_norm =
        tower_declare_rms(tower, scope, "attn.q_norm", width / tower->heads, epsilon);
    layer->key_norm = tower_declare_rms(tower, scope, "attn.k_norm", width / tower->heads, epsilon);
    layer->before_mlp.weight = tower_declare_rms(tower, scope, "norm2", width, epsilon);
    const char *mlp_scope = parameters_name(&tower->blueprint.parameters, scope, "mlp");
    layer->up = tower_declare_weight(tower, gate_up_spec(mlp_scope, mlp, width));
    layer->down = tower_declare_weight(tower, down_spec(mlp_scope, mlp, width));
}

static void declare_merger(Tower *tower, MlpSettings mlp)
{
    const char *scope = TOWER_SCOPE ".merger";
    int width = tower->feature_width;
    WeightSpec downsample = {
        .role = WEIGHT_INNER,
        .scope = TOWER_SCOPE,
        .parts = {{.name = "downsample", .rows = width}},
        .columns = tower_token_patches(tower) * tower->width,
        .biased = true,
    };
    WeightSpec projection = {
        .role = WEIGHT_INNER,
        .scope = scope,
        .parts = {{.name = "proj", .rows = width}},
        .columns = width,
    };
    tower->downsample = tower_declare_weight(tower, downsample);
    tower->projection = tower_declare_weight(tower, projection);
    tower->projection_norm =
        tower_declare_layer_norm(tower, scope, "post_projection_norm", width, EPSILON);
    tower->merger_up = tower_declare_weight(tower, gate_up_spec(scope, mlp, width));
    tower->merger_down = tower_declare_weight(tower, down_spec(scope, mlp, width));
}

void glm_tower_describe(const Config *whole, Tower *tower)
{
    tower->info.start_token = config_int(whole, "image_start_token_id", START_TOKEN, 0, INT32_MAX);
    tower->info.image_token = config_int(whole, "image_token_id", IMAGE_TOKEN, 0, INT32_MAX);
    tower->info.end_token = config_int(whole, "image_end_token_id", END_TOKEN, 0, INT32_MAX);

    Config vision = config_section(whole, "vision_config");
    tower_declare_trunk(&vision, DEFAULTS, tower);
    mlp_check_activation(&vision);
    float epsilon = config_float(&vision, "rms_norm_eps", EPSILON, 0, 1);
    MlpSettings mlp = {
        .width = config_int(&vision, "intermediate_size", MLP_WIDTH, 1, CONFIG_MAX_WIDTH),
        .activation.limit = mlp_read_limit(&vision, GATE_LIMIT),
        .biased = config_bool(&vision, "attention_bias", true),
    };
    for (int index = 0; index < tower->blueprint.layer_count; index++) {
        declare_layer(tower, index, mlp, epsilon);
    }
    tower->final_norm.weight =
        tower_declare_rms(tower, TOWER_SCOPE, "post_layernorm", tower->width, epsilon);

    mlp.width =
        config_int(&vision, "projection_intermediate_size", MERGER_WIDTH, 1, CONFIG_MAX_WIDTH);
    mlp.biased = false;
    declare_merger(tower, mlp);
}
