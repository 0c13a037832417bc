/* Qwen3.5's mixers, with routed experts and a shared one in place of the MLP. */
#include "model/blocks/blocks.h"
#include "model/drafters/drafter.h"
#include "model/towers/tower.h"

#define ROTARY_SHARE 0.25F

static const TrunkDefaults TRUNK = {
    .vocabulary = 248320,
    .hidden = 2048,
    .layers = 40,
    .max_positions = 32768,
    .zero_centered_norms = true,
};

static const AttentionShape HEADS = {.heads = 16, .kv_heads = 2, .head_width = 256};

static const MoeSettings EXPERTS = {.experts = 256, .top_k = 8, .width = 512, .shared_width = 512};

static MoeSettings read_experts(const Config *config)
{
    MoeSettings moe = moe_read(config, &EXPERTS);
    moe.renormalize = true; /* whatever norm_topk_prob says, as in transformers */
    return moe;
}

static Drafter *describe_mtp(const Config *config, const Blueprint *model)
{
    Drafter *drafter = hybrid_new_drafter(model);
    Blueprint *blueprint = &drafter->blueprint;
    Layer *layer = blueprint->layers;
    AttentionSettings attention = gated_attention_read(config, HEADS, ROTARY_SHARE, blueprint);
    MoeSettings moe = read_experts(config);
    layer->mixer = attention_declare(blueprint, layer, &attention);
    layer->ffn = moe_declare(blueprint, layer, &moe);
    return drafter;
}

static const ShippedDrafter DRAFTERS[] = {{DRAFTER_MTP, .describe = describe_mtp}, {0}};

static void describe(const Config *config, Blueprint *blueprint)
{
    trunk_declare(config, &TRUNK, blueprint);
    blueprint->drafters = DRAFTERS;
    AttentionSettings attention = gated_attention_read(config, HEADS, ROTARY_SHARE, blueprint);
    hybrid_declare_mixers(config, &attention, blueprint);

    MoeSettings moe = read_experts(config);
    for (int index = 0; index < blueprint->layer_count; index++) {
        Layer *layer = &blueprint->layers[index];
        layer->ffn = moe_declare(blueprint, layer, &moe);
    }
}

const Family QWEN3_5_MOE_FAMILY = {
    .model_type = "qwen3_5_moe",
    .text_type = "qwen3_5_moe_text",
    .describe = describe,
    .describe_tower = qwen_tower_describe,
    .end_token = MODEL_NO_END_TOKEN,
};
