#include <limits.h>
#include <math.h>

#include "model/blocks/blocks.h"

enum {
    MAX_HEADS = 512,
    MAX_HEAD_WIDTH = 1024,
};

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
    const Weight *out;
    const Vector *query_norm; /* NULL without head norms */
    const Vector *key_norm;
    IndexerBlock indexer; /* zeroed without one */
    const LayerCache *cache;
    size_t cache_offset;
} Attention;

static void run(const Mixer *mixer, const Pass *pass, Branch branch)
{
    const Attention *attention = (const Attention *)mixer;
    const AttentionSettings *settings = &attention->settings;
    Device *device = pass->device;
    if (settings->shape.heads == 0) {
        return;
    }
    Rows mixed = pass_scratch(pass, 0, attention->out->shape.columns);
    Projected projected = projection_run(attention->in, pass, branch.input, mixed.width);

    AttentionOp attend = {
        .shape = settings->shape,
        .qkv = projected.first,
        .gated = settings->gated,
        .query_norm = vector_norm(attention->query_norm),
        .key_norm = vector_norm(attention->key_norm),
        .rope = {settings->rope.frequencies->values, settings->rope.width, settings->rope.scale},
        .softmax_scale = 1.0F / sqrtf((float)settings->shape.head_width),
        .cache = pass_log(pass, attention->cache_offset),
        .cache_scales = attention->cache->scales,
        .output = mixed,
        .spread = attention->spread,
    };
    if (settings->indexer.heads > 0) {
        attend.indexer = indexer_describe(&attention->indexer, pass, projected.parts[INDEXER]);
    }
    device->ops->attention(device, &attend);
    if (mixer->has_no_output) {
        return;
    }

    LinearOp project_out = weight_linear(attention->out, (Input){.rows = mixed}, branch.output);
    device->ops->linear(device, &project_out);
}

static void lay_out(Mixer *mixer, StateLayout layout)
{
    Attention *attention = (Attention *)mixer;
    if (attention->settings.shape.heads == 0) {
        return;
    }
    Format format = attention_cache_format(layout.device, attention->cache->scales);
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
    int kv_rows = shape.kv_heads * shape.head_width;
    Cut query_cut = cut_of(extent_times(share->own_heads, query_rows));
    Cut kv_cut = cut_of(extent_times(share->of_team.shared_heads, shape.head_width));
    WeightSpec in = {
        .role = WEIGHT_MIXER_IN,
        .scope = scope,
        .parts =
            {
                [QUERIES] = {.name = "q_proj", .rows = shape.heads * query_rows, .cut = query_cut},
                [KEYS] = {.name = "k_proj", .rows = kv_rows, .cut = kv_cut},
                [VALUES] = {.name = "v_proj", .rows = kv_rows, .cut = kv_cut},
            },
        .columns = blueprint->hidden,
        .biased = settings->biased,
    };
    WeightSpec out = {
        .role = WEIGHT_OUT,
        .scope = scope,
        .parts = {{.name = "o_proj", .rows = blueprint->hidden}},
        .columns = shape.heads * shape.head_width,
        .column_cut = cut_of(extent_times(share->own_heads, shape.head_width)),
        .biased = settings->biased,
    };
    if (settings->indexer.heads > 0) {
        /* Every rank that attends runs the whole indexer. */
        in.parts[INDEXER] = indexer_part(&settings->indexer);
        in.parts[INDEXER].cut = share->of_team.heads.count > 0 ? (Cut){0} : kv_cut;
        attention->indexer = indexer_declare(blueprint, scope, &settings->indexer);
    }
    attention->in = parameters_add_weight(&blueprint->parameters, &in);
    attention->out = parameters_add_weight(&blueprint->parameters, &out);
}

Mixer *attention_declare(Blueprint *blueprint, const Layer *layer,
                         const AttentionSettings *settings)
{
    Parameters *parameters = &blueprint->parameters;
    const char *scope = parameters_name(parameters, layer->scope, "self_attn");
    int head_width = settings->shape.head_width;
    HeadCounts counts = {settings->shape.heads, settings->shape.kv_heads, head_width};
    AttentionShare share = split_attention(&blueprint->split, counts);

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
    attention->mixer.methods = &METHODS;
    attention->mixer.scratch_width =
        attention->out->shape.columns + matrix_rows(&attention->in->shape);
    attention->mixer.has_no_output = weight_is_empty(attention->out);
    return &attention->mixer;
}

static AttentionShape read_shape(const Config *config, AttentionShape defaults, int hidden)
{
    int heads = config_int(config, "num_attention_heads", defaults.heads, 1, MAX_HEADS);
    if (defaults.kv_heads == 0 || config_is_null(config, "num_key_value_heads")) {
        defaults.kv_heads = heads;
    }
    if (defaults.head_width == 0) {
        defaults.head_width = hidden / heads;
    }
    int kv_heads = config_int(config, "num_key_value_heads", defaults.kv_heads, 1, MAX_HEADS);
    int head_width = config_int(config, "head_dim", defaults.head_width, 1, MAX_HEAD_WIDTH);

    if (heads % kv_heads != 0) {
        config_refuse(config,
                      "num_attention_heads (%d) must be a multiple of num_key_value_heads (%d)",
                      heads, kv_heads);
    }
    if (head_width == 0 || head_width > MAX_HEAD_WIDTH || head_width % MATRIX_ROW_UNIT != 0) {
        config_refuse(config, "head_dim is %d, but the kernels need a multiple of %d, up to %d",
                      head_width, MATRIX_ROW_UNIT, MAX_HEAD_WIDTH);
        head_width = MATRIX_COLUMN_UNIT;
    }
    if (heads * head_width % MATRIX_COLUMN_UNIT != 0) {
        config_refuse(config,
                      "num_attention_heads * head_dim is %d, but the kernels need a multiple of %d",
                      heads * head_width, MATRIX_COLUMN_UNIT);
    }
    return (AttentionShape){.heads = heads, .kv_heads = kv_heads, .head_width = head_width};
}

static AttentionSettings read_settings(const Config *config, AttentionShape defaults,
                                       float rotary_share, Blueprint *blueprint)
{
    AttentionSettings settings = {.shape = read_shape(config, defaults, blueprint->hidden)};
    RopeDefaults rope = {.head_width = settings.shape.head_width, .rotary_share = rotary_share};
    settings.rope = rope_read(config, rope, blueprint);
    settings.biased = config_bool(config, "attention_bias", false);
    if (!config_bool(config, "is_causal", true)) {
        config_refuse(config, "is_causal is false, but only causal attention is supported");
    }
    return settings;
}

AttentionSettings attention_read(const Config *config, AttentionShape defaults,
                                 Blueprint *blueprint)
{
    for (size_t index = 0; index < config_count(config, "layer_types"); index++) {
        const char *type = config_string_at(config, "layer_types", index);
        if (strcmp(type, "full_attention") != 0) {
            config_refuse(config, "layer_types has \"%s\", but only full_attention is supported",
                          type);
        }
    }
    return read_settings(config, defaults, 0, blueprint);
}

AttentionSettings gated_attention_read(const Config *config, AttentionShape defaults,
                                       float rotary_share, Blueprint *blueprint)
{
    AttentionSettings settings = read_settings(config, defaults, rotary_share, blueprint);
    settings.head_norms = true;
    settings.gated = true;
    if (!config_bool(config, "attn_output_gate", true)) {
        config_refuse(config, "attn_output_gate is false, but this family always has the gate");
    }
    return settings;
}

void attention_refuse_window(const Config *config, int default_window, const Blueprint *blueprint)
{
    int window = config_int(config, "sliding_window", default_window, 1, INT_MAX);
    if (!config_is_null(config, "sliding_window") && window < blueprint->max_positions) {
        config_refuse(config, "sliding_window is %d, but only full attention is supported", window);
    }
}
