/* gpt-oss: attention with sinks, in every other layer over a window; experts with biases. */
#include "model/blocks/blocks.h"

#define GATE_SLOPE 1.702F

static const TrunkDefaults TRUNK = {
    .vocabulary = 201088,
    .hidden = 2880,
    .layers = 36,
    .max_positions = 131072,
    .norm_epsilon = 1e-5F,
};

static const AttentionShape HEADS = {.heads = 64, .kv_heads = 8, .head_width = 64};

static const RopeDefaults ROPE = {
    .theta = 150000,
    .scaling = "{\"rope_type\": \"yarn\", \"factor\": 32, \"truncate\": false, "
               "\"original_max_position_embeddings\": 4096}",
};

static const MoeSettings EXPERTS = {
    .experts = 128,
    .top_k = 4,
    .width = 2880,
    .width_key = "intermediate_size",
    .router = "router",
    .biased = true,
};

static void describe(const Config *config, Blueprint *blueprint)
{
    trunk_declare(config, &TRUNK, blueprint);
    AttentionSettings attention = {.shape = attention_read_shape(config, "", HEADS, blueprint)};
    RopeDefaults rope = ROPE;
    rope.head_width = attention.shape.head_width;
    attention.rope = rope_read(config, rope, blueprint);
    attention.biased = config_bool(config, "attention_bias", true);
    attention.output_biased = attention.biased;
    attention.has_sinks = true;

    MoeSettings moe = moe_read(config, &EXPERTS);
    moe.renormalize = true; /* whatever norm_topk_prob says, as in transformers */
    moe.activation = (Activation){mlp_read_limit(config, 7), GATE_SLOPE, .up_offset = 1};

    for (int index = 0; index < blueprint->layer_count; index++) {
        Layer *layer = &blueprint->layers[index];
        bool slides = attention_slides(config, index, index % 2 == 0);
        attention.window = slides ? attention_read_window(config, "sliding_window", 128) : 0;
        layer->mixer = attention_declare(blueprint, layer, &attention);
        layer->ffn = moe_declare(blueprint, layer, &moe);
    }
}

const Family GPT_OSS_FAMILY = {
    .model_type = "gpt_oss",
    .describe = describe,
    .end_token = MODEL_NO_END_TOKEN,
};
