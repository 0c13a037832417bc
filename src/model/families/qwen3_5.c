/* Dense Qwen3.5 and later: the delta rule, gated attention every few layers, and an MLP. */
#include "model/blocks/blocks.h"
#include "model/drafters/drafter.h"
#include "model/towers/tower.h"

#define ROTARY_SHARE 0.25F

static const TrunkDefaults TRUNK = {
    .vocabulary = 248320,
    .hidden = 4096,
    .layers = 32,
    .max_positions = 32768,
    .zero_centered_norms = true,
};

static const AttentionShape HEADS = {.heads = 16, .kv_heads = 4, .head_width = 256};

enum {
    MLP_WIDTH = 12288,
};

static Drafter *describe_mtp(const Config *config, const Blueprint *model)
{
    Drafter *drafter = hybrid_new_drafter(model);
    Blueprint *blueprint = &drafter->blueprint;
    Layer *layer = blueprint->layers;
    AttentionSettings attention = gated_attention_read(config, HEADS, ROTARY_SHARE, blueprint);
    MlpSettings mlp = mlp_read(config, MLP_WIDTH);
    layer->mixer = attention_declare(blueprint, layer, &attention);
    layer->ffn = mlp_declare(blueprint, layer, &mlp);
    return drafter;
}

static const ShippedDrafter DRAFTERS[] = {{DRAFTER_MTP, .describe = describe_mtp}, {0}};

static void describe(const Config *config, Blueprint *blueprint)
{
    trunk_declare(config, &TRUNK, blueprint);
    blueprint->drafters = DRAFTERS;
    AttentionSettings attention = gated_attention_read(config, HEADS, ROTARY_SHARE, blueprint);
    hybrid_declare_mixers(config, &attention, blueprint);

    MlpSettings mlp = mlp_read(config, MLP_WIDTH);
    for (int index = 0; index < blueprint->layer_count; index++) {
        Layer *layer = &blueprint->layers[index];
        layer->ffn = mlp_declare(blueprint, layer, &mlp);
    }
}

const Family QWEN3_5_FAMILY = {
    .model_type = "qwen3_5",
    .text_type = "qwen3_5_text",
    .describe = describe,
    .describe_tower = qwen_tower_describe,
    .end_token = MODEL_NO_END_TOKEN,
};
