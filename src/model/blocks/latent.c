/* Sparse attention over one latent, as in GLM.
 *
 * As trained, `kv_b_proj` makes each head's key and value from a position's latent. We cache the
 * latent alone, and move that matrix to where there is less to multiply: its key rows, transposed,
 * take a query into the latent's space, and its value rows take the result out again. */
#include <math.h>

#include "model/blocks/blocks.h"

#define KEY_NORM_EPSILON 1e-6F /* whatever the config's is */

enum {
    LATENT,
    INDEX_KEY,
    INDEX_GATES,
    INDEX_WEIGHTS,
}; /* the parts of the projection */

typedef struct {
    Mixer mixer;
    AttentionShape shape; /* with the heads of this rank, or of its team */
    int own_heads;
    float softmax_scale;
    Spread spread;
    LowRank queries;
    const Weight *in;
    int in_width;
    const Vector *latent_norm;
    IndexerBlock indexer;
    const Weight *to_latent;
    const Weight *from_latent;
    const Weight *out;
    const LayerCache *cache;
    size_t cache_offset;
} Latent;

static void run(const Mixer *mixer, const Pass *pass, Branch branch)
{
    const Latent *latent = (const Latent *)mixer;
    Device *device = pass->device;
    if (latent->shape.heads == 0) {
        return;
    }
    int width = latent->own_heads * latent->shape.head_width;
    Rows queries = pass_scratch(pass, 0, width);
    Rows mixed = pass_scratch(pass, width, width);
    Projected in = projection_run(latent->in, pass, branch.input, 2 * width);
    Projected asked =
        low_rank_run(&latent->queries, pass, branch.input, 2 * width + latent->in_width);
    groups_run(latent->to_latent, pass, latent->own_heads, asked.first, queries);

    AttentionOp attend = {
        .shape = latent->shape,
        .qkv = queries,
        .latents = in.parts[LATENT],
        .indexer = indexer_describe(&latent->indexer, pass,
                                    &(IndexerInputs){
                                        .queries = asked.parts[LOW_RANK_INDEX_QUERIES],
                                        .weights = in.parts[INDEX_WEIGHTS],
                                        .keys = in.parts[INDEX_KEY],
                                        .gates = in.parts[INDEX_GATES],
                                    }),
        .key_norm = vector_norm(latent->latent_norm),
        .softmax_scale = latent->softmax_scale,
        .cache = pass_log(pass, latent->cache_offset),
        .cache_scales = latent->cache->scales,
        .output = mixed,
        .spread = latent->spread,
        .stores_only = branch.is_context,
    };
    device->ops->attention(device, &attend);
    if (mixer->has_no_output || branch.is_context) {
        return;
    }

    Rows values = pass_scratch(pass, 2 * width, latent->out->shape.columns);
    groups_run(latent->from_latent, pass, latent->own_heads, mixed, values);
    LinearOp project_out = weight_linear(latent->out, (Input){.rows = values}, branch.output);
    device->ops->linear(device, &project_out);
}

static void lay_out(Mixer *mixer, StateLayout layout)
{
    Latent *latent = (Latent *)mixer;
    if (latent->shape.heads == 0) {
        return;
    }
    Format format = attention_cache_format(layout.device, latent->cache->scales);
    size_t bytes = spread_page_bytes(&latent->spread, attention_page_bytes(latent->shape, format));
    latent->cache_offset = layout_take_page(layout, bytes);
    indexer_lay_out(&latent->indexer, &latent->spread, layout);
    layout.sizes->sparse_token += bytes / PAGE_TOKENS;
}

static const MixerMethods METHODS = {.lay_out = lay_out, .run = run};

/* Every rank that attends makes the whole latent, and runs the whole indexer. */
static void declare_inputs(Latent *latent, Blueprint *blueprint, const char *scope,
                           const LatentSettings *settings, const AttentionShare *share)
{
    const IndexerSettings *indexer = &settings->indexer;
    Cut whole = cut_all_or_none(share->of_team.heads.count > 0);
    LowRankSpec queries = {
        .rank = settings->query_rank,
        .norm = "q_a_layernorm",
        .whole = whole,
        .queries = {"q_b_proj", settings->heads * settings->key_width,
                    .cut = cut_of(extent_times(share->own_heads, settings->key_width))},
        .index_queries = {"indexer.wq_b", indexer->heads * indexer->width, PART_CONTROL,
                          .cut = whole},
    };
    WeightSpec in = {
        .role = WEIGHT_MIXER_IN,
        .scope = scope,
        .parts =
            {
                [LATENT] = {"kv_a_proj_with_mqa", settings->width, .cut = whole},
                [INDEX_KEY] = {"indexer.wk", indexer->width, PART_CONTROL, .cut = whole},
                [INDEX_GATES] = {"indexer.index_kpool_compress_gate", indexer->width, PART_CONTROL,
                                 .cut = whole},
                [INDEX_WEIGHTS] = {"indexer.weights_proj", indexer->heads, PART_CONTROL,
                                   .cut = whole},
            },
        .columns = blueprint->hidden,
    };
    latent->queries = low_rank_declare(blueprint, scope, &queries);
    latent->in = parameters_add_weight(&blueprint->parameters, &in);
    latent->in_width = matrix_rows(&latent->in->shape);
    latent->latent_norm =
        norm_declare(blueprint, VECTOR_INNER_NORM, scope, "kv_a_layernorm", settings->width);
}

static void declare_heads(Latent *latent, Blueprint *blueprint, const char *scope,
                          const LatentSettings *settings, Extent own)
{
    int heads = settings->heads;
    int stride = settings->key_width + settings->value_width;
    Cut values = cut_of(extent_times(own, settings->value_width));
    WeightSpec to_latent = {
        .role = WEIGHT_INNER,
        .scope = scope,
        .parts = {{"kv_b_proj", heads * settings->width,
                   .cut = cut_of(extent_times(own, settings->width)),
                   .bands = {heads, stride, .transposed = true}}},
        .columns = settings->key_width,
    };
    WeightSpec from_latent = {
        .role = WEIGHT_INNER,
        .scope = scope,
        .parts = {{"kv_b_proj", heads * settings->value_width, .cut = values,
                   .bands = {heads, stride, .first = settings->key_width}}},
        .columns = settings->width,
    };
    WeightSpec out = {
        .role = WEIGHT_OUT,
        .scope = scope,
        .parts = {{.name = "o_proj", .rows = blueprint->hidden}},
        .columns = heads * settings->value_width,
        .column_cut = values,
    };
    latent->to_latent = parameters_add_weight(&blueprint->parameters, &to_latent);
    latent->from_latent = parameters_add_weight(&blueprint->parameters, &from_latent);
    latent->out = parameters_add_weight(&blueprint->parameters, &out);
}

static IndexerBlock declare_indexer(Blueprint *blueprint, const char *scope,
                                    const IndexerSettings *settings)
{
    Parameters *parameters = &blueprint->parameters;
    Vector *norm =
        norm_declare(blueprint, VECTOR_INNER_NORM, scope, "indexer.k_norm", settings->width);
    norm->epsilon = KEY_NORM_EPSILON;
    PoolBlock keys = {.shape = {INDEX_GROUP, settings->width, .gated = true}, .value_norm = norm};
    keys.value_bias = parameters_add_vector(parameters, VECTOR_BIAS, scope, "indexer.k_norm.bias",
                                            settings->width);
    keys.gate_bias =
        pool_declare_gate_bias(blueprint, scope, "indexer.index_kpool_compress_ape", keys.shape);
    return (IndexerBlock){.settings = *settings, .keys = keys};
}

Mixer *latent_declare(Blueprint *blueprint, const Layer *layer, const LatentSettings *settings)
{
    Parameters *parameters = &blueprint->parameters;
    const char *scope = parameters_name(parameters, layer->scope, "self_attn");
    HeadCounts counts = {settings->heads, 1, settings->value_width};
    AttentionShare share = split_attention(&blueprint->split, SPLIT_ATTENTION, counts);

    Latent *latent = arena_new(&parameters->arena, 1, sizeof *latent);
    latent->shape = (AttentionShape){share.of_team.heads.count, 1, .head_width = settings->width};
    latent->own_heads = share.own_heads.count;
    latent->softmax_scale = 1.0F / sqrtf((float)settings->key_width);
    latent->spread = share.spread;
    declare_inputs(latent, blueprint, scope, settings, &share);
    declare_heads(latent, blueprint, scope, settings, share.own_heads);
    latent->indexer = declare_indexer(blueprint, scope, &settings->indexer);
    latent->cache = parameters_add_cache(parameters, scope);
    latent->mixer = (Mixer){
        .methods = &METHODS,
        .scratch_width =
            2 * latent->own_heads * settings->width +
            MAX(latent->in_width + latent->queries.scratch_width, latent->out->shape.columns),
        .has_no_output = weight_is_empty(latent->out),
    };
    return &latent->mixer;
}

LatentSettings latent_read(const Config *config)
{
    LatentSettings settings;
    settings.heads = config_int(config, "num_attention_heads", 64, 1, MAX_HEADS);
    settings.query_rank = config_width(config, "q_lora_rank", 1536);
    settings.width =
        config_multiple(config, "kv_lora_rank", 512, MATRIX_COLUMN_UNIT, MAX_HEAD_WIDTH);
    settings.key_width =
        config_multiple(config, "qk_nope_head_dim", 256, MATRIX_COLUMN_UNIT, MAX_HEAD_WIDTH);
    settings.value_width =
        config_multiple(config, "v_head_dim", 256, MATRIX_COLUMN_UNIT, MAX_HEAD_WIDTH);
    config_require_int(config, "num_key_value_heads", settings.heads);
    config_require_int(config, "qk_rope_head_dim", 0);
    config_require_bool(config, "attention_bias", false);

    settings.indexer = weighted_indexer_read(config, 32);
    settings.indexer.budget =
        config_multiple(config, "index_topk", 2048, INDEX_GROUP, INDEX_MAX_BUDGET * INDEX_GROUP) /
        INDEX_GROUP;
    if (config_int(config, "index_kpool", 16, 1, CONFIG_MAX_WIDTH) != INDEX_GROUP) {
        config_refuse(config, "index_kpool must be given as %d: no other is supported",
                      INDEX_GROUP);
    }
    config_require_bool(config, "index_kpool_always_select_tail", true);
    config_require_bool(config, "index_kpool_compress", true);
    return settings;
}
