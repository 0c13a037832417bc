/* Qwen3.8-Flash-Next: the layers of Qwen3.5's MoE, but with sparse attention, a residual of several
 * streams, and an n-gram table before one of the layers. */
#include "model/blocks/blocks.h"
#include "model/drafters/drafter.h"
#include "model/towers/tower.h"

#define ROTARY_SHARE 1.0F

static const TrunkDefaults TRUNK = {
    .vocabulary = 248320,
    .hidden = 2048,
    .layers = 40,
    .max_positions = 32768,
    .zero_centered_norms = true,
};

static const AttentionShape HEADS = {.heads = 16, .kv_heads = 2, .head_width = 256};

static const MoeSettings EXPERTS = {
    .experts = 512,
    .top_k = 10,
    .width = 512,
    .shared_width = 512,
    .renormalize = true,
};

static const MtpNames MTP = {
    .scope = "mtp",
    .embedding_norm = "pre_fc_norm_embedding",
    .state_norm = "pre_fc_norm_hidden",
    .projection = "fc_hidden",
    .embedding_projection = "fc_embedding",
    .norms_streams_as_one = true,
};

static AttentionSettings read_attention(const Config *config, Blueprint *blueprint)
{
    AttentionSettings attention = gated_attention_read(config, HEADS, ROTARY_SHARE, blueprint);
    attention.indexer = indexer_read(config, &attention.rope);
    return attention;
}

static Drafter *describe_mtp(const Config *config, const Blueprint *model)
{
    Drafter *drafter = mtp_new(model, "mtp.layers", 0, &MTP);
    Blueprint *blueprint = &drafter->blueprint;
    Layer *layer = blueprint->layers;
    streams_declare(config, MTP.scope, blueprint);
    AttentionSettings attention = read_attention(config, blueprint);
    MoeSettings moe = moe_read(config, &EXPERTS);
    layer->mixer = attention_declare(blueprint, layer, &attention);
    layer->ffn = moe_declare(blueprint, layer, &moe);
    return drafter;
}

static const ShippedDrafter DRAFTERS[] = {{DRAFTER_MTP, .describe = describe_mtp}, {0}};

static void describe(const Config *config, Blueprint *blueprint)
{
    trunk_declare_bare(config, &TRUNK, blueprint);
    blueprint->drafters = DRAFTERS;
    blueprint->streams = streams_read_count(config);
    ngram_declare_layers(config, blueprint);
    streams_declare(config, "model", blueprint);

    AttentionSettings attention = read_attention(config, blueprint);
    hybrid_declare_mixers(config, &attention, blueprint);

    MoeSettings moe = moe_read(config, &EXPERTS);
    for (int index = 0; index < blueprint->layer_count; index++) {
        Layer *layer = &blueprint->layers[index];
        layer->ffn = moe_declare(blueprint, layer, &moe);
    }
}

const Family QWEN4_EXP_FAMILY = {
    .model_type = "qwen4_exp",
    .text_type = "qwen4_exp_text",
    .describe = describe,
    .describe_tower = qwen_tower_describe,
    .end_token = MODEL_NO_END_TOKEN,
};
