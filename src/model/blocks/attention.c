/* Grouped-query attention. attention_config.c reads its settings. */
#include <math.h>

#include "kernels/draft_ops.h"
#include "model/blocks/blocks.h"

enum {
    QUERIES,
    KEYS,
    VALUES,
    INDEXER
}; /* the parts of the projection */

typedef struct {
    Mixer mixer;
    AttentionSettings settings; /* with the heads of this rank, or of its team */
    Spread spread;
    const Weight *in;
    const Weight *kv_copy; /* or NULL */
    const Weight *out;
    const Vector *query_norm; /* NULL without head norms */
    const Vector *key_norm;
    const Vector *sinks;  /* or NULL */
    IndexerBlock indexer; /* zeroed without one */
    const LayerCache *cache;
    size_t cache_offset; /* in a page, or with a window in a slot */
} Attention;

/* Nothing reads a context's queries, which are most of the projection. So they are left unset. */
static Projected project_context(const Attention *attention, const Pass *pass, Input input,
                                 int taken)
{
    Rows all = pass_scratch(pass, taken, matrix_rows(&attention->in->shape));
    Rows kv = projection_run(attention->kv_copy, pass, input, taken + all.width).first;
    PlaceOp place = {
        .input = {.rows = kv},
        .piece = {0, kv.width},
        .pieces = 1,
        .output = all,
        .first_column = all.width - kv.width,
    };
    pass->device->ops->drafting->place(pass->device, &place);
    return (Projected){.first = all};
}

static void run(const Mixer *mixer, const Pass *pass, Branch branch)
{
    const Attention *attention = (const Attention *)mixer;
    const AttentionSettings *settings = &attention->settings;
    Device *device = pass->device;
    if (settings->shape.heads == 0) {
        return;
    }
    Rows mixed = pass_scratch(pass, 0, attention->out->shape.columns);
    Projected projected = branch.is_context && attention->kv_copy
                              ? project_context(attention, pass, branch.input, mixed.width)
                              : projection_run(attention->in, pass, branch.input, mixed.width);

    AttentionOp attend = {
        .shape = settings->shape,
        .qkv = projected.first,
        .gated = settings->gated,
        .query_norm = vector_norm(attention->query_norm),
        .key_norm = vector_norm(attention->key_norm),
        .rope = rope_describe(&settings->rope),
        .softmax_scale = 1.0F / sqrtf((float)settings->shape.head_width),
        .value_scale = settings->value_scale,
        .sinks = vector_values(attention->sinks),
        .window = settings->window,
        .cache_scales = attention->cache->scales,
        .output = mixed,
        .spread = attention->spread,
        .stores_only = branch.is_context,
        .sees_whole_run = settings->sees_whole_run,
    };
    if (settings->window > 0) {
        attend.window_ring = pass_slot(pass, attention->cache_offset);
    } else {
        attend.cache = pass_log(pass, attention->cache_offset);
    }
    if (settings->indexer.heads > 0) {
        IndexerInputs inputs = {.queries = projected.parts[INDEXER]};
        inputs.keys = pass_columns_after(pass, inputs.queries,
                                         settings->indexer.heads * settings->indexer.width);
        attend.indexer = indexer_describe(&attention->indexer, pass, &inputs);
    }
    device->ops->attention(device, &attend);
    if (mixer->has_no_output || branch.is_context) {
        return;
    }

    LinearOp project_out = weight_linear(attention->out, (Input){.rows = mixed}, branch.output);
    device->ops->linear(device, &project_out);
}

size_t window_lay_out(AttentionShape shape, int window, Format format, StateLayout layout)
{
    layout.sizes->window_token += format_value_bytes(format, attention_cached_width(shape));
    layout.sizes->window_positions = window;
    return layout_take_slot(layout, window_bytes(shape, window, format));
}

static void lay_out(Mixer *mixer, StateLayout layout)
{
    Attention *attention = (Attention *)mixer;
    if (attention->settings.shape.heads == 0) {
        return;
    }
    Format format = attention_cache_format(layout.device, attention->cache->scales);
    if (attention->settings.window > 0) {
        attention->cache_offset =
            window_lay_out(attention->settings.shape, attention->settings.window, format, layout);
        return;
    }
    size_t bytes = spread_page_bytes(&attention->spread,
                                     attention_page_bytes(attention->settings.shape, format));
    attention->cache_offset = layout_take_page(layout, bytes);
    if (attention->settings.indexer.heads > 0) {
        indexer_lay_out(&attention->indexer, &attention->spread, layout);
        layout.sizes->sparse_token += bytes / PAGE_TOKENS;
    } else {
        layout.sizes->cache_token += bytes / PAGE_TOKENS;
    }
}

static const MixerMethods METHODS = {.lay_out = lay_out, .run = run};

static void declare_weights(Attention *attention, Blueprint *blueprint, const char *scope,
                            const AttentionShare *share)
{
    const AttentionSettings *settings = &attention->settings;
    AttentionShape shape = settings->shape;
    int query_rows = settings->gated ? 2 * shape.head_width : shape.head_width; /* of one head */
    Cut query_cut = cut_of(extent_times(share->own_heads, query_rows));
    Cut key_cut = cut_of(extent_times(share->of_team.shared_heads, shape.head_width));
    Cut value_cut = cut_of(extent_times(share->of_team.shared_heads, shape.value_width));
    WeightSpec in = {
        .role = WEIGHT_MIXER_IN,
        .scope = scope,
        .parts =
            {
                [QUERIES] = {"q_proj", shape.heads * query_rows, .cut = query_cut},
                [KEYS] = {"k_proj", shape.kv_heads * shape.head_width, .cut = key_cut},
                [VALUES] = {"v_proj", shape.kv_heads * shape.value_width, .cut = value_cut},
            },
        .columns = blueprint->hidden,
        .biased = settings->biased,
        .fused = settings->fused_chunks > 0 ? "qkv_proj" : NULL,
        .chunks = settings->fused_chunks,
    };
    WeightSpec out = {
        .role = WEIGHT_OUT,
        .scope = scope,
        .parts = {{.name = "o_proj", .rows = blueprint->hidden}},
        .columns = shape.heads * shape.value_width,
        .column_cut = cut_of(extent_times(share->own_heads, shape.value_width)),
        .biased = settings->output_biased,
    };
    if (settings->indexer.heads > 0) {
        /* Every rank that attends runs the whole indexer. */
        in.parts[INDEXER] = indexer_part(&settings->indexer);
        in.parts[INDEXER].cut = cut_all_or_none(share->of_team.heads.count > 0);
        attention->indexer = indexer_declare(blueprint, scope, &settings->indexer);
    }
    attention->in = parameters_add_weight(&blueprint->parameters, &in);
    attention->out = parameters_add_weight(&blueprint->parameters, &out);
    if (settings->copies_kv) {
        assert(!in.fused && !in.parts[INDEXER].name);
        WeightSpec copy = in;
        copy.parts[0] = in.parts[KEYS];
        copy.parts[1] = in.parts[VALUES];
        copy.parts[2] = (WeightPart){0};
        attention->kv_copy = parameters_add_weight(&blueprint->parameters, &copy);
    }
}

const Vector *sinks_declare(Blueprint *blueprint, const char *scope, int heads, Extent own_heads)
{
    Vector *sinks =
        parameters_add_vector(&blueprint->parameters, VECTOR_BIAS, scope, "sinks", heads);
    sinks->cut = cut_of(own_heads);
    return sinks;
}

Mixer *attention_declare(Blueprint *blueprint, const Layer *layer,
                         const AttentionSettings *settings)
{
    Parameters *parameters = &blueprint->parameters;
    const char *scope = parameters_name(parameters, layer->scope, "self_attn");
    int head_width = settings->shape.head_width;
    HeadCounts counts = {settings->shape.heads, settings->shape.kv_heads,
                         settings->shape.value_width};
    SplitKind kind = settings->window > 0 ? SPLIT_WINDOW : SPLIT_ATTENTION;
    AttentionShare share = split_attention(&blueprint->split, kind, counts);

    Attention *attention = arena_new(&parameters->arena, 1, sizeof *attention);
    attention->settings = *settings;
    declare_weights(attention, blueprint, scope, &share);
    attention->spread = share.spread;
    attention->settings.shape.heads = share.of_team.heads.count;
    attention->settings.shape.kv_heads = share.of_team.shared_heads.count;
    attention->cache = parameters_add_cache(parameters, scope);
    if (settings->head_norms) {
        attention->query_norm =
            norm_declare(blueprint, VECTOR_HEAD_NORM, scope, "q_norm", head_width);
        attention->key_norm =
            norm_declare(blueprint, VECTOR_HEAD_NORM, scope, "k_norm", head_width);
    }
    if (settings->has_sinks) {
        attention->sinks = sinks_declare(blueprint, scope, counts.heads, share.own_heads);
    }
    attention->mixer.methods = &METHODS;
    attention->mixer.scratch_width =
        attention->out->shape.columns + matrix_rows(&attention->in->shape) +
        (attention->kv_copy ? matrix_rows(&attention->kv_copy->shape) : 0);
    attention->mixer.has_no_output = weight_is_empty(attention->out);
    return &attention->mixer;
}
