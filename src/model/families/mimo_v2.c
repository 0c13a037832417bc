/* MiMo-V2, Flash and Pro: most layers attend to a window, with sinks, and a few to everything. Keys
 * are wider than values. Xiaomi's configs and those that transformers saves differ in their keys.
 */
#include "model/blocks/blocks.h"
#include "model/drafters/drafter.h"

#define ROTARY_SHARE 0.334F

static const TrunkDefaults TRUNK = {
    .vocabulary = 152576,
    .hidden = 4096,
    .layers = 48,
    .max_positions = 131072,
};

static const AttentionShape HEADS = {64, 4, .head_width = 192, .value_width = 128};

static const MoeSettings EXPERTS = {
    .experts = 256,
    .top_k = 8,
    .width = 2048,
    .renormalize = true,
    .score = SCORE_SIGMOID,
};

enum {
    MLP_WIDTH = 16384,
    WINDOW = 128,
    FULL_EVERY = 6,
};

static const Spelling SPELLINGS[] = {
    {".sinks.", ".attention_sink_bias."},
    {".post_attention_layernorm.", ".pre_mlp_layernorm."}, /* in the drafter */
    {0},
};

static AttentionSettings read_full(const Config *config, Blueprint *blueprint)
{
    AttentionSettings full = {.shape = attention_read_shape(config, "", HEADS, blueprint)};
    RopeDefaults rope = {full.shape.head_width, ROTARY_SHARE, 5e6F, .kind = "full_attention"};
    full.rope = rope_read(config, rope, blueprint);
    full.biased = config_bool(config, "attention_bias", false);
    full.has_sinks = config_bool(config, "add_full_attention_sink_bias", false);
    full.value_scale = config_is_null(config, "attention_value_scale")
                           ? 1
                           : config_float(config, "attention_value_scale", 0.707F, 1e-6, 1e6);
    full.fused_chunks = full.shape.kv_heads;
    return full;
}

static AttentionSettings read_sliding(const Config *config, const AttentionSettings *full,
                                      Blueprint *blueprint)
{
    AttentionSettings sliding = *full;
    sliding.shape.kv_heads *= 2;
    sliding.shape = attention_read_shape(config, "swa_", sliding.shape, blueprint);
    RopeDefaults rope = {sliding.shape.head_width, ROTARY_SHARE, .kind = "sliding_attention",
                         .theta_key = "swa_rope_theta"};
    sliding.rope = rope_read(config, rope, blueprint);
    sliding.has_sinks = config_bool(config, "add_swa_attention_sink_bias", true);
    const char *key =
        config_has(config, "sliding_window") ? "sliding_window" : "sliding_window_size";
    sliding.window = attention_read_window(config, key, WINDOW);
    if (sliding.shape.kv_heads % full->shape.kv_heads != 0) {
        config_refuse(config,
                      "swa_num_key_value_heads (%d) must be a multiple of num_key_value_heads (%d)",
                      sliding.shape.kv_heads, full->shape.kv_heads);
    }
    return sliding;
}

static bool slides(const Config *config, int layer)
{
    bool usually = config_has(config, "hybrid_layer_pattern")
                       ? config_layer_number(config, "hybrid_layer_pattern", layer) != 0
                       : layer > 0 && (layer + 1) % FULL_EVERY != 0;
    return attention_slides(config, layer, usually);
}

static bool has_experts(const Config *config, int layer)
{
    bool usually = config_count(config, "moe_layer_freq") > 1
                       ? config_layer_number(config, "moe_layer_freq", layer) != 0
                       : layer > 0;
    return moe_is_in_layer(config, layer, usually);
}

/* Of the three layers that a checkpoint has for this, the first makes every draft. */
static Drafter *describe_mtp(const Config *config, const Blueprint *model)
{
    MtpNames names = {.embedding_norm = "enorm", .state_norm = "hnorm", .projection = "eh_proj"};
    Drafter *drafter = mtp_new(model, "model.mtp.layers", 0, &names);
    Blueprint *blueprint = &drafter->blueprint;
    Layer *layer = blueprint->layers;
    trunk_declare_norms(blueprint, layer->scope, "final_layernorm");
    AttentionSettings full = read_full(config, blueprint);
    AttentionSettings sliding = read_sliding(config, &full, blueprint);
    MlpSettings mlp = mlp_read(config, MLP_WIDTH);
    layer->mixer = attention_declare(blueprint, layer, &sliding);
    layer->ffn = mlp_declare(blueprint, layer, &mlp);
    return drafter;
}

static const ShippedDrafter DRAFTERS[] = {{DRAFTER_MTP, .describe = describe_mtp}, {0}};

static void describe(const Config *config, Blueprint *blueprint)
{
    TrunkDefaults trunk = TRUNK;
    trunk.norm_epsilon = config_float(config, "layernorm_epsilon", 1e-5F, 1e-30, 1);
    trunk_declare(config, &trunk, blueprint);
    blueprint->spellings = SPELLINGS;
    blueprint->drafters = DRAFTERS;
    AttentionSettings full = read_full(config, blueprint);
    AttentionSettings sliding = read_sliding(config, &full, blueprint);
    MoeSettings moe = scored_moe_read(config, &EXPERTS);
    MlpSettings mlp = mlp_read(config, MLP_WIDTH);

    for (int index = 0; index < blueprint->layer_count; index++) {
        Layer *layer = &blueprint->layers[index];
        layer->mixer =
            attention_declare(blueprint, layer, slides(config, index) ? &sliding : &full);
        layer->ffn = has_experts(config, index) ? moe_declare(blueprint, layer, &moe)
                                                : mlp_declare(blueprint, layer, &mlp);
    }
}

const Family MIMO_V2_FAMILY = {
    .model_type = "mimo_v2",
    .describe = describe,
    .end_token = MODEL_NO_END_TOKEN,
};

const Family MIMO_V2_FLASH_FAMILY = {
    .model_type = "mimo_v2_flash",
    .describe = describe,
    .end_token = MODEL_NO_END_TOKEN,
};
