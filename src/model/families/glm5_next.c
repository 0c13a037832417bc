/* GLM-5.3-Flash: the delta rule with a decay for each channel, every few layers sparse attention
 * over a latent, and hyper-connections. */
#include "model/blocks/blocks.h"
#include "model/drafters/drafter.h"
#include "model/towers/tower.h"

static const TrunkDefaults TRUNK = {
    .vocabulary = 154880,
    .hidden = 4096,
    .layers = 45,
    .max_positions = 1048576,
    .norm_epsilon = 1e-5F,
};

static const MoeSettings EXPERTS = {
    .experts = 288,
    .top_k = 8,
    .width = 2048,
    .shared_width = 2048,
    .renormalize = true,
    .score = SCORE_SIGMOID,
    .weight_scale = 2.5F,
};

enum {
    MLP_WIDTH = 12288,
    DENSE_LAYERS = 3,
    LATENT_EVERY = 4,
};

static const Spelling SPELLINGS[] = {
    {".forget_gate.", "."},
    {".attn_hc.", ".hc_attn_"},
    {".ffn_hc.", ".hc_ffn_"},
    {0},
};

static bool attends(const Config *config, int layer)
{
    static const char *const TYPES[] = {"linear_attention", "deepseek_sparse_attention",
                                        "full_attention", NULL};
    return config_has(config, "layer_types")
               ? config_layer_kind(config, "layer_types", layer, TYPES) != 0
               : (layer + 1) % LATENT_EVERY == 0;
}

/* A config may also have a layer take the choice of the one before it. */
static void require_own_indexer(const Config *config, int layer)
{
    static const char *const TYPES[] = {"full", NULL};
    if (config_has(config, "indexer_types")) {
        config_layer_kind(config, "indexer_types", layer, TYPES);
    } else if (config_has(config, "index_topk_pattern")) {
        config_refuse(config, "index_topk_pattern is not supported: give indexer_types");
    } else {
        config_require_int(config, "index_topk_freq", 1);
    }
}

static MoeSettings read_experts(const Config *config)
{
    MoeSettings moe = scored_moe_read(config, &EXPERTS);
    moe.activation.limit = mlp_read_limit(config, 10);
    return moe;
}

/* It is numbered after the model's layers, and has a plain residual. */
static Drafter *describe_mtp(const Config *config, const Blueprint *model)
{
    MtpNames names = {.embedding_norm = "enorm", .state_norm = "hnorm", .projection = "eh_proj"};
    Drafter *drafter = mtp_new(model, "model.layers", model->layer_count, &names);
    Blueprint *blueprint = &drafter->blueprint;
    Layer *layer = blueprint->layers;
    trunk_declare_norms(blueprint, layer->scope, "shared_head.norm");
    LatentSettings latent = latent_read(config);
    MoeSettings moe = read_experts(config);
    layer->mixer = latent_declare(blueprint, layer, &latent);
    layer->ffn = moe_declare(blueprint, layer, &moe);
    return drafter;
}

static const ShippedDrafter DRAFTERS[] = {{DRAFTER_MTP, .describe = describe_mtp}, {0}};

static void describe(const Config *config, Blueprint *blueprint)
{
    trunk_declare_bare(config, &TRUNK, blueprint);
    hyper_declare(config, HYPER_EXIT_MEAN, "model", blueprint);
    blueprint->spellings = SPELLINGS;
    blueprint->drafters = DRAFTERS;
    blueprint->drafter_layers = config_int(config, "num_nextn_predict_layers", 1, 0, 8);

    LatentSettings latent = latent_read(config);
    DeltaSettings delta = channel_delta_read(config);
    MoeSettings moe = read_experts(config);
    MlpSettings mlp = mlp_read(config, MLP_WIDTH);
    mlp.activation = moe.activation;
    int dense = config_int(config, "first_k_dense_replace", DENSE_LAYERS, 0, MODEL_MAX_LAYERS);

    for (int index = 0; index < blueprint->layer_count; index++) {
        Layer *layer = &blueprint->layers[index];
        if (attends(config, index)) {
            require_own_indexer(config, index);
            layer->mixer = latent_declare(blueprint, layer, &latent);
        } else {
            layer->mixer = delta_declare(blueprint, layer, &delta);
        }
        layer->ffn = moe_is_in_layer(config, index, index >= dense)
                         ? moe_declare(blueprint, layer, &moe)
                         : mlp_declare(blueprint, layer, &mlp);
    }
}

const Family GLM5_NEXT_FAMILY = {
    .model_type = "glm5_next",
    .text_type = "glm5_next_text",
    .describe = describe,
    .describe_tower = glm_tower_describe,
    .end_token = MODEL_NO_END_TOKEN,
};
