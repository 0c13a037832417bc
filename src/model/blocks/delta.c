/* The gated delta rule: a mixer whose memory is one matrix for each head, however long the context.
 * kernels/ops.h has its formulas. */
#include "model/blocks/blocks.h"

enum {
    MAX_HEADS = 512,
    MAX_HEAD_WIDTH = 512,
};

enum {
    QKV,
    GATE,
    BETA,
    DECAY
}; /* the parts of the projection */

typedef struct {
    Mixer mixer;
    DeltaSettings settings; /* with this rank's heads */
    const Weight *in;
    const Weight *out;
    const Vector *convolution;
    const Vector *decay_rate;
    const Vector *decay_bias;
    const Vector *norm;
    size_t state_offset;
    size_t ring_offset;
} Delta;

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
        .norm = vector_norm(delta->norm),
        .gate_kind = delta->settings.gate_kind,
        .state = pass_slot(pass, delta->state_offset),
        .ring = pass_slot(pass, delta->ring_offset),
        .output = mixed,
    };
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

static void declare_vectors(Delta *delta, Blueprint *blueprint, const char *scope, HeadShare share)
{
    Parameters *parameters = &blueprint->parameters;
    DeltaShape shape = delta->settings.shape;
    Vector *convolution =
        parameters_add_convolution(parameters, scope, delta_channels(shape), shape.taps);
    Vector *decay_rate =
        parameters_add_vector(parameters, VECTOR_DECAY_RATE, scope, "A_log", shape.value_heads);
    Vector *decay_bias =
        parameters_add_vector(parameters, VECTOR_DECAY_BIAS, scope, "dt_bias", shape.value_heads);
    convolution->cut = cut_channels(shape, share);
    decay_rate->cut = cut_of(share.heads);
    decay_bias->cut = cut_of(share.heads);
    delta->convolution = convolution;
    delta->decay_rate = decay_rate;
    delta->decay_bias = decay_bias;

    Vector *norm = norm_declare(blueprint, VECTOR_INNER_NORM, scope, "norm", shape.value_width);
    norm->zero_centered = false; /* unlike every other norm of these families */
    delta->norm = norm;
}

Mixer *delta_declare(Blueprint *blueprint, const Layer *layer, const DeltaSettings *settings)
{
    Parameters *parameters = &blueprint->parameters;
    const char *scope = parameters_name(parameters, layer->scope, "linear_attn");
    DeltaShape shape = settings->shape;
    int value_width = shape.value_heads * shape.value_width;
    HeadCounts counts = {shape.value_heads, shape.key_heads, shape.value_width};
    HeadShare share = split_heads(counts, split_next_seat(&blueprint->split, SPLIT_DELTA));
    Cut values = cut_of(extent_times(share.heads, shape.value_width));
    WeightSpec in = {
        .role = WEIGHT_MIXER_IN,
        .scope = scope,
        .parts =
            {
                [QKV] = {"in_proj_qkv", delta_channels(shape), PART_JOINED,
                         cut_channels(shape, share)},
                [GATE] = {"in_proj_z", value_width, PART_SEPARABLE, values},
                [BETA] = {"in_proj_b", shape.value_heads, PART_CONTROL, cut_of(share.heads)},
                [DECAY] = {"in_proj_a", shape.value_heads, PART_CONTROL, cut_of(share.heads)},
            },
        .columns = blueprint->hidden,
    };
    WeightSpec out = {
        .role = WEIGHT_OUT,
        .scope = scope,
        .parts = {{.name = "out_proj", .rows = blueprint->hidden}},
        .columns = value_width,
        .column_cut = values,
    };

    Delta *delta = arena_new(&parameters->arena, 1, sizeof *delta);
    delta->settings = *settings;
    delta->in = parameters_add_weight(parameters, &in);
    delta->out = parameters_add_weight(parameters, &out);
    declare_vectors(delta, blueprint, scope, share);
    delta->settings.shape.key_heads = share.shared_heads.count;
    delta->settings.shape.value_heads = share.heads.count;
    delta->mixer.methods = &METHODS;
    delta->mixer.scratch_width = delta->out->shape.columns + matrix_rows(&delta->in->shape);
    delta->mixer.has_no_output = weight_is_empty(delta->out);
    return &delta->mixer;
}

static GateKind read_gate_kind(const Config *config)
{
    const char *type = config_string(config, "output_gate_type", "silu");
    if (strcmp(type, "sigmoid") == 0) {
        return GATE_SIGMOID;
    }
    if (strcmp(type, "silu") != 0 && strcmp(type, "swish") != 0) {
        config_refuse(config, "output_gate_type is \"%s\", but only silu and sigmoid are supported",
                      type);
    }
    return GATE_SILU;
}

DeltaSettings delta_read(const Config *config)
{
    DeltaShape shape;
    shape.key_heads = config_int(config, "linear_num_key_heads", 16, 1, MAX_HEADS);
    shape.value_heads = config_int(config, "linear_num_value_heads", 32, 1, MAX_HEADS);
    shape.key_width =
        config_multiple(config, "linear_key_head_dim", 128, MATRIX_ROW_UNIT, MAX_HEAD_WIDTH);
    shape.value_width =
        config_multiple(config, "linear_value_head_dim", 128, MATRIX_ROW_UNIT, MAX_HEAD_WIDTH);
    shape.taps = config_int(config, "linear_conv_kernel_dim", 4, 1, CONVOLUTION_MAX_TAPS);

    if (shape.value_heads % shape.key_heads != 0) {
        config_refuse(config,
                      "linear_num_value_heads (%d) must be a multiple of linear_num_key_heads (%d)",
                      shape.value_heads, shape.key_heads);
    }
    if (shape.value_heads * shape.value_width % MATRIX_COLUMN_UNIT != 0) {
        config_refuse(config,
                      "linear_num_value_heads * linear_value_head_dim is %d, but the kernels need "
                      "a multiple of %d",
                      shape.value_heads * shape.value_width, MATRIX_COLUMN_UNIT);
    }
    mlp_check_activation(config);
    return (DeltaSettings){.shape = shape, .gate_kind = read_gate_kind(config)};
}
