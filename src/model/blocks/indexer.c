/* What makes attention sparse: a few small heads score groups of positions, and attention reads
 * only the best. Its projection is a part of the attention's own matrix. */
#include "model/blocks/blocks.h"

enum {
    MAX_WIDTH = 512,
};

static const char *const KEYS[] = {
    "indexer_n_heads", "indexer_kv_heads",       "indexer_head_dim",
    "indexer_budget",  "indexer_compress_ratio",
};

/* The keys come all together, or not at all. */
static bool is_configured(const Config *config)
{
    const char *present = NULL;
    const char *absent = NULL;
    for (size_t index = 0; index < COUNT_OF(KEYS); index++) {
        *(config_has(config, KEYS[index]) ? &present : &absent) = KEYS[index];
    }
    if (present && absent) {
        config_refuse(config, "%s is missing, though %s is given", absent, present);
    }
    return !absent;
}

static void require(const Config *config, const char *key, int supported)
{
    int value = config_int(config, key, supported, 1, CONFIG_MAX_WIDTH);
    if (value != supported) {
        config_refuse(config, "%s is %d, but only %d is supported", key, value, supported);
    }
}

IndexerSettings indexer_read(const Config *config, const RopeSettings *rope)
{
    IndexerSettings settings = {0};
    if (!is_configured(config)) {
        return settings;
    }
    require(config, "indexer_kv_heads", 1);
    require(config, "indexer_compress_ratio", INDEX_GROUP);
    settings.heads = config_int(config, "indexer_n_heads", 1, 1, INDEX_MAX_HEADS);
    settings.width = config_multiple(config, "indexer_head_dim", 128, MATRIX_ROW_UNIT, MAX_WIDTH);
    int positions = config_multiple(config, "indexer_budget", INDEX_GROUP, INDEX_GROUP,
                                    INDEX_MAX_BUDGET * INDEX_GROUP);
    settings.budget = positions / INDEX_GROUP;
    if (rope->width > settings.width) {
        config_refuse(
            config, "indexer_head_dim (%d) must be at least head_dim * partial_rotary_factor (%d)",
            settings.width, rope->width);
    }
    return settings;
}

WeightPart indexer_part(const IndexerSettings *settings)
{
    return (WeightPart){
        .name = "indexer.index_qk_proj",
        .rows = (settings->heads + 1) * settings->width,
        .kind = PART_CONTROL,
    };
}

IndexerBlock indexer_declare(Blueprint *blueprint, const char *scope,
                             const IndexerSettings *settings)
{
    IndexerBlock block = {.settings = *settings};
    block.query_norm =
        norm_declare(blueprint, VECTOR_INNER_NORM, scope, "indexer.q_layernorm", settings->width);
    block.key_norm =
        norm_declare(blueprint, VECTOR_INNER_NORM, scope, "indexer.k_layernorm", settings->width);
    return block;
}

void indexer_lay_out(IndexerBlock *block, const Spread *spread, StateLayout layout)
{
    int width = block->settings.width;
    size_t key_bytes =
        spread_page_bytes(spread, index_page_bytes(width, layout.device->cache_format));
    size_t ring = ring_bytes(INDEX_GROUP - 1, width, layout.device->activation_format);
    block->keys_offset = layout_take_page(layout, key_bytes);
    block->ring_offset = layout_take_slot(layout, ring);
    layout.sizes->cache_token += key_bytes / PAGE_TOKENS;
    layout.sizes->sparse_positions = block->settings.budget * INDEX_GROUP;
}

Indexer indexer_describe(const IndexerBlock *block, const Pass *pass, Columns projected)
{
    return (Indexer){
        .heads = block->settings.heads,
        .width = block->settings.width,
        .budget = block->settings.budget,
        .projected = projected,
        .query_norm = vector_norm(block->query_norm),
        .key_norm = vector_norm(block->key_norm),
        .keys = pass_log(pass, block->keys_offset),
        .ring = pass_slot(pass, block->ring_offset),
    };
}
