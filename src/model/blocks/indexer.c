/* What makes attention sparse: a few small heads score groups of positions, and attention reads
 * only the best. */
#include "model/blocks/blocks.h"

enum {
    MAX_WIDTH = 512,
    MAX_UNWEIGHTED_HEADS = 4, /* what a GPU takes */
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

IndexerSettings indexer_read(const Config *config, const RopeSettings *rope)
{
    IndexerSettings settings = {0};
    if (!is_configured(config)) {
        return settings;
    }
    config_require_int(config, "indexer_kv_heads", 1);
    config_require_int(config, "indexer_compress_ratio", INDEX_GROUP);
    settings.heads = config_int(config, "indexer_n_heads", 1, 1, MAX_UNWEIGHTED_HEADS);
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
    block.keys.shape = (PoolShape){.ratio = INDEX_GROUP, .width = settings->width};
    block.keys.norm =
        norm_declare(blueprint, VECTOR_INNER_NORM, scope, "indexer.k_layernorm", settings->width);
    return block;
}

IndexerSettings weighted_indexer_read(const Config *config, int default_heads)
{
    return (IndexerSettings){
        .heads = config_int(config, "index_n_heads", default_heads, 1, INDEX_MAX_HEADS),
        .width = config_multiple(config, "index_head_dim", 128, MATRIX_ROW_UNIT, MAX_WIDTH),
    };
}

void indexer_lay_out(IndexerBlock *block, const Spread *spread, StateLayout layout)
{
    layout.sizes->cache_token +=
        pool_lay_out(&block->keys, spread, layout.device->cache_format, layout);
    layout.sizes->sparse_positions = block->settings.budget * INDEX_GROUP;
}

Indexer indexer_describe(const IndexerBlock *block, const Pass *pass, const IndexerInputs *inputs)
{
    return (Indexer){
        .heads = block->settings.heads,
        .budget = block->settings.budget,
        .queries = inputs->queries,
        .weights = inputs->weights,
        .query_norm = vector_norm(block->query_norm),
        .keys = pool_describe(&block->keys, pass, inputs->keys, inputs->gates),
    };
}
