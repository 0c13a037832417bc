/* DeepSeek-V4: attention over a window and a pooled past, and hyper-connections. Its first layers
 * look their experts up by the token. */
#include <limits.h>

#include "model/blocks/blocks.h"
#include "model/drafters/block.h"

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
    DSPARK_LAYERS = 3,
    DSPARK_DRAFTS = 5,
    DSPARK_MASK_TOKEN = 128799,
};

/* From the names in transformers to DeepSeek's own. */
static const Spelling SPELLINGS[] = {
    {".model.layers.", ".layers."},
    {".model.norm.", ".norm."},
    {".model.embed_tokens.", ".embed."},
    {".model.hc_head.hc_", ".hc_head_"},
    {".hc_head.hc_", ".hc_head_"}, /* in a drafter */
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

static MoeSettings read_experts(const Config *config)
{
    MoeSettings moe = scored_moe_read(config, &EXPERTS);
    moe.activation.limit = mlp_read_limit(config, 10);
    return moe;
}

/* A drafter's layers have only their window, and their exit is under the last one's scope. */
static void declare_drafter(const Config *config, bool is_for_blocks, Blueprint *blueprint)
{
    const char *last = blueprint->layers[blueprint->layer_count - 1].scope;
    hyper_declare(config, HYPER_EXIT_LEARNED, last, blueprint);
    CompressedSettings attention = compressed_read(config, blueprint);
    attention.is_for_blocks = is_for_blocks;
    MoeSettings moe = read_experts(config);
    for (int index = 0; index < blueprint->layer_count; index++) {
        Layer *layer = &blueprint->layers[index];
        layer->mixer = compressed_declare(blueprint, layer, &attention, 0);
        layer->ffn = moe_declare(blueprint, layer, &moe);
    }
}

static Drafter *describe_mtp(const Config *config, const Blueprint *model)
{
    MtpNames names = {NULL, "enorm", "hnorm", "h_proj", .embedding_projection = "e_proj"};
    Drafter *drafter = mtp_new(model, "mtp", 0, &names);
    declare_drafter(config, false, &drafter->blueprint);
    return drafter;
}

static Drafter *describe_dspark(const Config *config, const Blueprint *model)
{
    BlockSpec spec = {
        .taps_config = config,
        .taps_key = "dspark_target_layer_ids",
        .layer_scope = "mtp",
        .layers = config_int(config, "n_mtp_layers", DSPARK_LAYERS, 1, MODEL_MAX_LAYERS),
        .context_scope = "mtp.0",
        .projection = "main_proj",
        .norm = "main_norm",
        .norm_epsilon = model->norm_epsilon,
    };
    BlockDrafter *block = block_new(model, &spec);
    Blueprint *blueprint = &block->drafter.blueprint;
    declare_drafter(config, true, blueprint);
    const char *last = blueprint->layers[spec.layers - 1].scope;
    block_declare_markov(block, last, config_width(config, "dspark_markov_rank", 256));
    block_declare_confidence(block, last, true, false);
    block->rated_state = hyper_declare_unnormed_exit(blueprint);
    block->anchor_drafts = true;
    int last_token = model->vocabulary - 1;
    block->mask_token = config_int(config, "dspark_noise_token_id",
                                   MIN(DSPARK_MASK_TOKEN, last_token), 0, last_token);
    block->drafter.drafts = config_int(config, "dspark_block_size", DSPARK_DRAFTS, 1, INT_MAX);
    block->drafter.tensors = "mtp.*";
    return &block->drafter;
}

/* Both kinds are called mtp.*, and the config does not tell them apart. */
static const ShippedDrafter DRAFTERS[] = {
    {DRAFTER_DSPARK, describe_dspark, "mtp.0.main_norm.weight"},
    {DRAFTER_MTP, .describe = describe_mtp},
    {0},
};

static void describe(const Config *config, Blueprint *blueprint)
{
    trunk_declare_bare(config, &TRUNK, blueprint);
    hyper_declare(config, HYPER_EXIT_LEARNED, "model", blueprint);
    blueprint->spellings = SPELLINGS;
    blueprint->drafters = DRAFTERS;

    CompressedSettings attention = compressed_read(config, blueprint);
    MoeSettings moe = read_experts(config);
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
};
