/* DeepSeek-V4's attention. All heads share one latent for each position, which they read only
 * within a window. The past before that is pooled: by fours, of which an indexer chooses some, or
 * by larger groups, which are all read. The output passes a low rank, a few heads at a time. */
#include <math.h>

#include "model/blocks/blocks.h"

/* The parts of the two projections. */
enum {
    LATENT,
    POOLED_VALUES,
    POOLED_GATES,
};
enum {
    INDEX_KEYS,
    INDEX_GATES,
    INDEX_WEIGHTS,
};

typedef struct {
    Mixer mixer;
    AttentionShape shape; /* with the heads of this rank, or of its team */
    int own_heads;
    int own_groups;
    int window;
    bool is_for_blocks;
    RopeSettings rope;
    Spread spread;
    LowRank queries;
    const Weight *in;
    const Weight *index_in; /* NULL without an indexer */
    int in_width;
    int index_width;
    const Vector *query_norm;
    const Vector *latent_norm;
    const Vector *sinks;
    PoolBlock pooled;     /* zeroed in a layer that has only its window */
    IndexerBlock indexer; /* likewise without one */
    const Weight *groups_out;
    const Weight *out;
    const LayerCache *cache;
    size_t window_offset;
} Compressed;

static void run(const Mixer *mixer, const Pass *pass, Branch branch)
{
    const Compressed *block = (const Compressed *)mixer;
    Device *device = pass->device;
    if (block->shape.heads == 0) {
        return;
    }
    Rows mixed = pass_scratch(pass, 0, block->own_heads * block->shape.head_width);
    Projected in = projection_run(block->in, pass, branch.input, mixed.width);
    int taken = mixed.width + block->in_width;
    Projected asked = low_rank_run(&block->queries, pass, branch.input, taken + block->index_width);

    AttentionOp attend = {
        .shape = block->shape,
        .qkv = asked.first,
        .latents = in.parts[LATENT],
        .query_norm = vector_norm(block->query_norm),
        .key_norm = vector_norm(block->latent_norm),
        .rope = rope_describe(&block->rope),
        .softmax_scale = 1.0F / sqrtf((float)block->shape.head_width),
        .sinks = block->sinks->values,
        .window = block->window,
        .window_ring = pass_slot(pass, block->window_offset),
        .pooled =
            pool_describe(&block->pooled, pass, in.parts[POOLED_VALUES], in.parts[POOLED_GATES]),
        .cache_scales = block->cache->scales,
        .output = mixed,
        .spread = block->spread,
        .stores_only = branch.is_context,
        .sees_whole_run = block->is_for_blocks,
        .shares_window = block->is_for_blocks,
    };
    if (block->index_in) {
        Projected index = projection_run(block->index_in, pass, branch.input, taken);
        IndexerInputs inputs = {
            .queries = asked.parts[LOW_RANK_INDEX_QUERIES],
            .weights = index.parts[INDEX_WEIGHTS],
            .keys = index.parts[INDEX_KEYS],
            .gates = index.parts[INDEX_GATES],
        };
        attend.indexer = indexer_describe(&block->indexer, pass, &inputs);
    }
    device->ops->attention(device, &attend);
    if (mixer->has_no_output || branch.is_context) {
        return;
    }

    Rows low = pass_scratch(pass, mixed.width, block->out->shape.columns);
    groups_run(block->groups_out, pass, block->own_groups, mixed, low);
    LinearOp project_out = weight_linear(block->out, (Input){.rows = low}, branch.output);
    device->ops->linear(device, &project_out);
}

static void lay_out(Mixer *mixer, StateLayout layout)
{
    Compressed *block = (Compressed *)mixer;
    if (block->shape.heads == 0) {
        return;
    }
    Format format = attention_cache_format(layout.device, block->cache->scales);
    block->window_offset = window_lay_out(block->shape, block->window, format, layout);
    if (block->index_in) {
        indexer_lay_out(&block->indexer, &block->spread, layout);
        layout.sizes->sparse_token += pool_lay_out(&block->pooled, &block->spread, format, layout);
    } else if (block->pooled.shape.ratio > 0) {
        layout.sizes->cache_token += pool_lay_out(&block->pooled, &block->spread, format, layout);
    }
}

static const MixerMethods METHODS = {.lay_out = lay_out, .run = run};

/* What one layer is declared from. */
typedef struct {
    Blueprint *blueprint;
    const CompressedSettings *settings;
    const char *scope;
    int ratio;
    Cut whole; /* every rank that attends has all of what the heads share */
} Site;

/* `parts` gets the projections of the values and of the gates. */
static PoolBlock declare_pool(const Site *site, const char *module, int width, WeightPart *parts)
{
    Parameters *parameters = &site->blueprint->parameters;
    const char *scope = parameters_name(parameters, site->scope, module);
    PoolBlock pool = {.shape = {site->ratio, width, true, .overlaps = site->ratio == INDEX_GROUP}};
    pool.gate_bias = pool_declare_gate_bias(site->blueprint, scope, "position_bias", pool.shape);
    pool.norm = norm_declare(site->blueprint, VECTOR_INNER_NORM, scope, "kv_norm", width);
    const char *names[] = {"kv_proj", "gate_proj"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        parts[i] = (WeightPart){parameters_name(parameters, module, names[i]),
                                pool_source_width(pool.shape), PART_CONTROL, .cut = site->whole};
    }
    return pool;
}

/* Returns the part that makes its queries. */
static WeightPart declare_indexer(Compressed *block, const Site *site)
{
    const IndexerSettings *settings = &site->settings->indexer;
    WeightSpec in = {
        .role = WEIGHT_INNER, .scope = site->scope, .columns = site->blueprint->hidden};
    block->indexer.settings = *settings;
    block->indexer.keys =
        declare_pool(site, "compressor.indexer", settings->width, &in.parts[INDEX_KEYS]);
    in.parts[INDEX_WEIGHTS] = (WeightPart){"compressor.indexer.scorer.weights_proj",
                                           settings->heads, PART_CONTROL, .cut = site->whole};
    block->index_in = parameters_add_weight(&site->blueprint->parameters, &in);
    block->index_width = matrix_rows(&block->index_in->shape);
    return (WeightPart){"compressor.indexer.q_b_proj", settings->heads * settings->width,
                        PART_CONTROL, .cut = site->whole};
}

static void declare_inputs(Compressed *block, const Site *site, Extent own_heads)
{
    const CompressedSettings *settings = site->settings;
    Blueprint *blueprint = site->blueprint;
    int width = settings->head_width;
    LowRankSpec queries = {
        .rank = settings->query_rank,
        .norm = "q_a_norm",
        .whole = site->whole,
        .queries = {"q_b_proj", settings->heads * width,
                    .cut = cut_of(extent_times(own_heads, width))},
    };
    WeightSpec in = {
        .role = WEIGHT_MIXER_IN,
        .scope = site->scope,
        .parts = {[LATENT] = {"kv_proj", width, .cut = site->whole}},
        .columns = blueprint->hidden,
    };
    if (site->ratio > 0) {
        block->pooled = declare_pool(site, "compressor", width, &in.parts[POOLED_VALUES]);
    }
    if (site->ratio == INDEX_GROUP) {
        queries.index_queries = declare_indexer(block, site);
    }
    block->queries = low_rank_declare(blueprint, site->scope, &queries);
    block->in = parameters_add_weight(&blueprint->parameters, &in);
    block->in_width = matrix_rows(&block->in->shape);
    block->query_norm = settings->query_norm;
    block->latent_norm = norm_declare(blueprint, VECTOR_HEAD_NORM, site->scope, "kv_norm", width);
    block->sinks = sinks_declare(blueprint, site->scope, settings->heads, own_heads);
}

static void declare_outputs(Compressed *block, const Site *site, Extent own_groups)
{
    const CompressedSettings *settings = site->settings;
    int low = settings->groups * settings->group_rank;
    Cut own = cut_of(extent_times(own_groups, settings->group_rank));
    WeightSpec groups_out = {
        .role = WEIGHT_MIXER_IN,
        .scope = site->scope,
        .parts = {{"o_a_proj", low, .cut = own}},
        .columns = settings->heads / settings->groups * settings->head_width,
    };
    WeightSpec out = {
        .role = WEIGHT_OUT,
        .scope = site->scope,
        .parts = {{.name = "o_b_proj", .rows = site->blueprint->hidden}},
        .columns = low,
        .column_cut = own,
    };
    block->groups_out = parameters_add_weight(&site->blueprint->parameters, &groups_out);
    block->out = parameters_add_weight(&site->blueprint->parameters, &out);
}

Mixer *compressed_declare(Blueprint *blueprint, const Layer *layer,
                          const CompressedSettings *settings, int ratio)
{
    Parameters *parameters = &blueprint->parameters;
    /* Ranks take whole groups of heads. Only rows that are pooled by fours are worth spreading. */
    int group = settings->heads / settings->groups;
    AttentionShare groups =
        split_attention(&blueprint->split, ratio == INDEX_GROUP ? SPLIT_ATTENTION : SPLIT_WINDOW,
                        (HeadCounts){settings->groups, 1, settings->group_rank});
    Site site = {
        .blueprint = blueprint,
        .settings = settings,
        .scope = parameters_name(parameters, layer->scope, "self_attn"),
        .ratio = ratio,
        .whole = cut_all_or_none(groups.of_team.heads.count > 0),
    };

    Compressed *block = arena_new(&parameters->arena, 1, sizeof *block);
    block->shape =
        (AttentionShape){groups.of_team.heads.count * group, 1, .head_width = settings->head_width};
    block->own_groups = groups.own_heads.count;
    block->own_heads = block->own_groups * group;
    block->window = settings->window + settings->is_for_blocks;
    block->is_for_blocks = settings->is_for_blocks;
    block->rope = ratio > 0 ? settings->pooled_rope : settings->window_rope;
    block->spread = groups.spread;
    for (int member = 0; member < groups.spread.team.count; member++) {
        block->spread.heads[member] = extent_times(groups.spread.heads[member], group);
    }
    declare_inputs(block, &site, extent_times(groups.own_heads, group));
    declare_outputs(block, &site, groups.own_heads);
    block->cache = parameters_add_cache(parameters, site.scope);
    int inputs = block->in_width + block->index_width + block->queries.scratch_width;
    block->mixer = (Mixer){
        .methods = &METHODS,
        .scratch_width =
            block->own_heads * settings->head_width + MAX(inputs, block->out->shape.columns),
        .has_no_output = weight_is_empty(block->out),
    };
    return &block->mixer;
}
