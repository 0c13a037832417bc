/* The settings of DeepSeek-V4's attention, as DeepSeek gives them and as transformers saves them.
 */
#include "model/blocks/blocks.h"

enum {
    MAX_RATIO = 1024,
};

enum {
    WINDOW_ONLY,
    CHOSEN,
    ALL_READ,
};

static const char *const LAYER_TYPES[] = {
    [WINDOW_ONLY] = "sliding_attention",
    [CHOSEN] = "compressed_sparse_attention",
    [ALL_READ] = "heavily_compressed_attention",
    NULL,
};

static int read_kind(const Config *config, int layer)
{
    if (config_has(config, "layer_types")) {
        return config_layer_kind(config, "layer_types", layer, LAYER_TYPES);
    }
    if (!config_has(config, "compress_ratios")) {
        return layer > 2 && layer % 2 == 1 ? CHOSEN : ALL_READ;
    }
    int ratio = config_layer_number(config, "compress_ratios", layer);
    if (ratio != 0 && ratio != INDEX_GROUP && ratio != 128) {
        config_refuse(config, "compress_ratios has %d, but only 0, 4 and 128 are supported", ratio);
    }
    return ratio == 0 ? WINDOW_ONLY : ratio == INDEX_GROUP ? CHOSEN : ALL_READ;
}

int compressed_read_ratio(const Config *config, int layer)
{
    Config rates = config_section(config, "compress_rates");
    config_require_int(&rates, LAYER_TYPES[CHOSEN], INDEX_GROUP);
    config_require_int(config, "compress_rate_csa", INDEX_GROUP);
    int large = config_int(&rates, LAYER_TYPES[ALL_READ], 128, 2 * INDEX_GROUP, MAX_RATIO);
    large = config_int(config, "compress_rate_hca", large, 2 * INDEX_GROUP, MAX_RATIO);
    if ((large & (large - 1)) != 0) {
        config_refuse(config, "the rate of %s is %d, but it must be a power of two",
                      LAYER_TYPES[ALL_READ], large);
    }
    const int ratios[] = {[WINDOW_ONLY] = 0, [CHOSEN] = INDEX_GROUP, [ALL_READ] = large};
    return ratios[read_kind(config, layer)];
}

static void read_ropes(const Config *config, CompressedSettings *settings, Blueprint *blueprint)
{
    int turned = config_int(config, "qk_rope_head_dim", 0, 2, settings->head_width);
    RopeDefaults window = {
        .head_width = settings->head_width,
        /* The half keeps rounding from losing a channel. */
        .rotary_share = turned ? ((float)turned + 0.5F) / (float)settings->head_width : 0.125F,
        .kind = "main",
        .theta_key = "rope_theta",
        .shared_scaling = ROPE_IGNORES_SCALING,
    };
    RopeDefaults pooled = window;
    pooled.theta = 160000;
    pooled.kind = "compress";
    pooled.theta_key = "compress_rope_theta";
    pooled.shared_scaling = ROPE_SCALES_FREQUENCIES;
    settings->window_rope = rope_read(config, window, blueprint);
    settings->pooled_rope = rope_read(config, pooled, blueprint);
    settings->window_rope.trailing = true;
    settings->pooled_rope.trailing = true;
    if (settings->pooled_rope.width > settings->indexer.width) {
        config_refuse(config, "index_head_dim (%d) must be at least qk_rope_head_dim (%d)",
                      settings->indexer.width, settings->pooled_rope.width);
    }
}

CompressedSettings compressed_read(const Config *config, Blueprint *blueprint)
{
    CompressedSettings settings = {0};
    settings.heads = config_int(config, "num_attention_heads", 64, 1, MAX_HEADS);
    settings.head_width =
        config_multiple(config, "head_dim", 512, MATRIX_COLUMN_UNIT, MAX_HEAD_WIDTH);
    settings.query_rank = config_width(config, "q_lora_rank", 1024);
    settings.groups = config_int(config, "o_groups", 8, 1, MAX_HEADS);
    settings.group_rank =
        config_multiple(config, "o_lora_rank", 1024, MATRIX_COLUMN_UNIT, CONFIG_MAX_WIDTH / 8);
    settings.window = config_int(config, "sliding_window", 128, 1, MAX_WINDOW);
    if (settings.heads % settings.groups != 0) {
        config_refuse(config, "num_attention_heads (%d) must be a multiple of o_groups (%d)",
                      settings.heads, settings.groups);
    }
    config_require_int(config, "num_key_value_heads", 1);
    config_require_bool(config, "attention_bias", false);
    settings.indexer = weighted_indexer_read(config, 64);
    settings.indexer.budget = config_int(config, "index_topk", 512, 1, INDEX_MAX_BUDGET);
    read_ropes(config, &settings, blueprint);

    Vector *ones = parameters_add_computed(&blueprint->parameters, settings.head_width);
    for (int i = 0; i < ones->count; i++) {
        ones->computed[i] = 1;
    }
    ones->epsilon = blueprint->norm_epsilon;
    settings.query_norm = ones;
    return settings;
}
