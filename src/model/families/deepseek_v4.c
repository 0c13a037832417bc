/* DeepSeek-V4: attention over a window and a pooled past, and hyper-connections. Its first layers
 * look their experts up by the token. */
#include "model/blocks/blocks.h"

static const TrunkDefaults TRUNK = {
    .vocabulary = 129280,
    .hidden = 4096,
    .layers = 43,
    .max_positions = 1048576,
};

static const MoeSettings EXPERTS = {
    .experts = 256,
    .top_k = 6,
    .width = 2048,
    .shared_width = 2048,
    .renormalize = true,
    .score = SCORE_ROOT_SOFTPLUS,
    .weight_scale = 1.5F,
};

enum {
    LISTED_LAYERS = 3,
};

/* From the names in transformers to DeepSeek's own. */
static const Spelling SPELLINGS[] = {
    {".model.layers.", ".layers."},
    {".model.norm.", ".norm."},
    {".model.embed_tokens.", ".embed."},
    {".model.hc_head.hc_", ".hc_head_"},
    {".lm_head.", ".head."},
    {".self_attn.", ".attn."},
    {".mlp.", ".ffn."},
    {".input_layernorm.", ".attn_norm."},
    {".post_attention_layernorm.", ".ffn_norm."},
    {".attn_hc.", ".hc_attn_"},
    {".ffn_hc.", ".hc_ffn_"},
    {".sinks.", ".attn_sink."},
    {".q_a_proj.", ".wq_a."},
    {".q_a_norm.", ".q_norm."},
    {".attn.kv_norm.", ".attn.norm."}, /* only where transformers has saved it */
    {".q_b_proj.", ".wq_b."},
    {".kv_proj.", ".wkv."},
    {".o_a_proj.", ".wo_a."},
    {".o_b_proj.", ".wo_b."},
    {".compressor.indexer.scorer.", ".indexer."},
    {".compressor.indexer.wq_b.", ".indexer.wq_b."},
    {".compressor.indexer.", ".indexer.compressor."},
    {".compressor.gate_proj.", ".compressor.wgate."},
    {".compressor.kv_norm.", ".compressor.norm."},
    {".position_bias.", ".ape."},
    {".gate.e_score_correction_bias.", ".gate.bias."},
    {".gate_proj.", ".w1."},
    {".down_proj.", ".w2."},
    {".up_proj.", ".w3."},
    {0},
};

static bool lists_experts(const Config *config, int layer)
{
    static const char *const TYPES[] = {"moe", "hash_moe", NULL};
    return config_has(config, "mlp_layer_types")
               ? config_layer_kind(config, "mlp_layer_types", layer, TYPES) != 0
               : layer < config_int(config, "num_hash_layers", LISTED_LAYERS, 0, MODEL_MAX_LAYERS);
}

static void describe(const Config *config, Blueprint *blueprint)
{
    trunk_declare_bare(config, &TRUNK, blueprint);
    hyper_declare(config, HYPER_EXIT_LEARNED, blueprint);
    blueprint->spellings = SPELLINGS;

    CompressedSettings attention = compressed_read(config, blueprint);
    MoeSettings moe = scored_moe_read(config, &EXPERTS);
    moe.activation.limit = mlp_read_limit(config, 10);
    config_require_int(config, "n_shared_experts", 1);
    config_require_bool(config, "norm_topk_prob", true);
    config_require_bool(config, "mlp_bias", false);

    for (int index = 0; index < blueprint->layer_count; index++) {
        Layer *layer = &blueprint->layers[index];
        layer->mixer =
            compressed_declare(blueprint, layer, &attention, compressed_read_ratio(config, index));
        moe.listed_by_token = lists_experts(config, index);
        layer->ffn = moe_declare(blueprint, layer, &moe);
    }
}

const Family DEEPSEEK_V4_FAMILY = {
    .model_type = "deepseek_v4",
    .describe = describe,
    .end_token = 1,
    .lacks_gpu_kernels = true,
};
