/* The gated delta rule: a mixer whose memory is one matrix for each head, however long the context.
 * kernels/ops.h has its formulas. */
#include "model/blocks/blocks.h"

enum {
    QKV,
    GATE,
    BETA,
    DECAY
}; /* the parts of the projection, with a decay for each head */

enum {
    CHANNEL_BETA = 3, /* with decays by channel, it comes after three parts of QKV */
};

typedef struct {
    Mixer mixer;
    DeltaSettings settings; /* with this rank's heads */
    const Weight *in;
    int in_width;
    /* With decays by channel, those and the gates come through a low rank each. */
    const Weight *down;
    const Weight *up;
    const Weight *out;
    const Vector *convolution;
    const Vector *decay_rate;
    const Vector *decay_bias;
    const Vector *norm;
    size_t state_offset;
    size_t ring_offset;
} Delta;

static void project_through_low_rank(const Delta *delta, const Pass *pass, Input input, int taken,
                                     DeltaOp *op)
{
    Rows low = projection_run(delta->down, pass, input, taken).first;
    Rows both = pass_scratch(pass, taken + low.width, matrix_rows(&delta->up->shape));
    groups_run(delta->up, pass, 2, low, both);
    op->decay = (Columns){both.data, both.width};
    op->gate = pass_columns_after(pass, op->decay, both.width / 2);
}

static void run(const Mixer *mixer, const Pass *pass, Branch branch)
{
    const Delta *delta = (const Delta *)mixer;
    Device *device = pass->device;
    if (mixer->has_no_output) {
        return;
    }
    Rows mixed = pass_scratch(pass, 0, delta->out->shape.columns);
    Projected projected = projection_run(delta->in, pass, branch.input, mixed.width);

    DeltaOp recur = {
        .shape = delta->settings.shape,
        .qkv = projected.parts[QKV],
        .gate = projected.parts[GATE],
        .beta = projected.parts[BETA],
        .decay = projected.parts[DECAY],
        .convolution = delta->convolution->values,
        .decay_rate = delta->decay_rate->values,
        .decay_bias = delta->decay_bias->values,
        .decay_floor = delta->settings.decay_floor,
        .norm = vector_norm(delta->norm),
        .gate_kind = delta->settings.gate_kind,
        .state = pass_slot(pass, delta->state_offset),
        .ring = pass_slot(pass, delta->ring_offset),
        .output = mixed,
    };
    if (delta->down) {
        recur.beta = projected.parts[CHANNEL_BETA];
        project_through_low_rank(delta, pass, branch.input, mixed.width + delta->in_width, &recur);
    }
    device->ops->delta(device, &recur);

    LinearOp project_out = weight_linear(delta->out, (Input){.rows = mixed}, branch.output);
    device->ops->linear(device, &project_out);
}

static void lay_out(Mixer *mixer, StateLayout layout)
{
    Delta *delta = (Delta *)mixer;
    DeltaShape shape = delta->settings.shape;
    Format format = layout.device->activation_format;
    delta->state_offset = layout_take_slot(layout, delta_state_bytes(shape));
    delta->ring_offset =
        layout_take_slot(layout, ring_bytes(shape.taps - 1, delta_channels(shape), format));
    layout.sizes->recurrent +=
        sizeof(float) * shape.value_heads * shape.key_width * shape.value_width;
}

static const MixerMethods METHODS = {.lay_out = lay_out, .run = run};

/* Of the channels: the queries, the keys and the values each have a run. */
static Cut cut_channels(DeltaShape shape, HeadShare share)
{
    Extent queries = extent_times(share.shared_heads, shape.key_width);
    Extent values = extent_times(share.heads, shape.value_width);
    int all_queries = shape.key_heads * shape.key_width;
    Extent keys = {all_queries + queries.first, queries.count};
    values.first += 2 * all_queries;
    return (Cut){.count = 3, .runs = {queries, keys, values}};
}

/* What the two kinds call the tensors that both have. */
typedef struct {
    const char *module;
    const char *decay_rate;
    const char *decay_bias;
    const char *norm;
    const char *out;
} Names;

static const Names BY_HEAD = {"linear_attn", "A_log", "dt_bias", "norm", "out_proj"};
static const Names BY_CHANNEL = {"self_attn", "forget_gate.A_log", "forget_gate.dt_bias", "o_norm",
                                 "o_proj"};

static const char **convolution_pieces(Parameters *parameters, const char *scope)
{
    const char *const names[] = {"q_conv1d.weight", "k_conv1d.weight", "v_conv1d.weight"};
    const char **pieces = arena_new(&parameters->arena, COUNT_OF(names) + 1, sizeof *pieces);
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        pieces[i] = parameters_name(parameters, scope, names[i]);
    }
    return pieces;
}

static void declare_vectors(Delta *delta, Blueprint *blueprint, const char *scope,
                            const Names *names, HeadShare share)
{
    Parameters *parameters = &blueprint->parameters;
    DeltaShape shape = delta->settings.shape;
    int decays = delta_decay_count(shape);
    Vector *convolution =
        parameters_add_convolution(parameters, scope, delta_channels(shape), shape.taps);
    Vector *decay_rate = parameters_add_vector(parameters, VECTOR_DECAY_RATE, scope,
                                               names->decay_rate, shape.value_heads);
    Vector *decay_bias = parameters_add_vector(parameters, VECTOR_DECAY_BIAS, scope,
                                               names->decay_bias, shape.value_heads * decays);
    convolution->cut = cut_channels(shape, share);
    convolution->pieces = shape.decays_by_channel ? convolution_pieces(parameters, scope) : NULL;
    decay_rate->cut = cut_of(share.heads);
    decay_bias->cut = cut_of(extent_times(share.heads, decays));
    delta->convolution = convolution;
    delta->decay_rate = decay_rate;
    delta->decay_bias = decay_bias;

    Vector *norm =
        norm_declare(blueprint, VECTOR_INNER_NORM, scope, names->norm, shape.value_width);
    norm->zero_centered = false; /* unlike every other norm of Qwen's */
    delta->norm = norm;
}

static void declare_by_head(Delta *delta, Blueprint *blueprint, const char *scope, HeadShare share)
{
    DeltaShape shape = delta->settings.shape;
    Cut heads = cut_of(share.heads);
    Cut values = cut_of(extent_times(share.heads, shape.value_width));
    WeightSpec in = {
        .role = WEIGHT_MIXER_IN,
        .scope = scope,
        .parts =
            {
                [QKV] = {"in_proj_qkv", delta_channels(shape), .cut = cut_channels(shape, share)},
                [GATE] = {"in_proj_z", shape.value_heads * shape.value_width, PART_SEPARABLE,
                          .cut = values},
                [BETA] = {"in_proj_b", shape.value_heads, PART_CONTROL, .cut = heads},
                [DECAY] = {"in_proj_a", shape.value_heads, PART_CONTROL, .cut = heads},
            },
        .columns = blueprint->hidden,
    };
    delta->in = parameters_add_weight(&blueprint->parameters, &in);
}

/* Keys and values have the same heads here, and the low rank is as wide as one. */
static void declare_by_channel(Delta *delta, Blueprint *blueprint, const char *scope,
                               HeadShare share)
{
    DeltaShape shape = delta->settings.shape;
    int rank = shape.key_width;
    int rows = shape.value_heads * rank;
    Cut own = cut_of(extent_times(share.heads, rank));
    Cut whole = cut_all_or_none(share.heads.count > 0);
    WeightSpec in = {
        .role = WEIGHT_MIXER_IN,
        .scope = scope,
        .parts = {{"q_proj", rows, .cut = own},
                  {"k_proj", rows, .cut = own},
                  {"v_proj", rows, .cut = own},
                  {"b_proj", shape.value_heads, PART_CONTROL, .cut = cut_of(share.heads)}},
        .columns = blueprint->hidden,
    };
    WeightSpec down = {
        .role = WEIGHT_INNER,
        .scope = scope,
        .parts = {{"forget_gate.f_a_proj", rank, .cut = whole}, {"g_a_proj", rank, .cut = whole}},
        .columns = blueprint->hidden,
    };
    WeightSpec up = {
        .role = WEIGHT_INNER,
        .scope = scope,
        .parts = {{"forget_gate.f_b_proj", rows, .cut = own}, {"g_b_proj", rows, .cut = own}},
        .columns = rank,
    };
    delta->in = parameters_add_weight(&blueprint->parameters, &in);
    delta->down = parameters_add_weight(&blueprint->parameters, &down);
    delta->up = parameters_add_weight(&blueprint->parameters, &up);
    delta->mixer.scratch_width = matrix_rows(&delta->down->shape) + matrix_rows(&delta->up->shape);
}

Mixer *delta_declare(Blueprint *blueprint, const Layer *layer, const DeltaSettings *settings)
{
    Parameters *parameters = &blueprint->parameters;
    DeltaShape shape = settings->shape;
    const Names *names = shape.decays_by_channel ? &BY_CHANNEL : &BY_HEAD;
    const char *scope = parameters_name(parameters, layer->scope, names->module);
    HeadCounts counts = {shape.value_heads, shape.key_heads, shape.value_width};
    HeadShare share = split_heads(counts, split_next_seat(&blueprint->split, SPLIT_DELTA));
    WeightSpec out = {
        .role = WEIGHT_OUT,
        .scope = scope,
        .parts = {{.name = names->out, .rows = blueprint->hidden}},
        .columns = shape.value_heads * shape.value_width,
        .column_cut = cut_of(extent_times(share.heads, shape.value_width)),
    };

    Delta *delta = arena_new(&parameters->arena, 1, sizeof *delta);
    delta->settings = *settings;
    (shape.decays_by_channel ? declare_by_channel : declare_by_head)(delta, blueprint, scope,
                                                                     share);
    delta->in_width = matrix_rows(&delta->in->shape);
    delta->out = parameters_add_weight(parameters, &out);
    declare_vectors(delta, blueprint, scope, names, share);
    delta->settings.shape.key_heads = share.shared_heads.count;
    delta->settings.shape.value_heads = share.heads.count;
    delta->mixer.methods = &METHODS;
    delta->mixer.scratch_width += delta->out->shape.columns + delta->in_width;
    delta->mixer.has_no_output = weight_is_empty(delta->out);
    return &delta->mixer;
}
