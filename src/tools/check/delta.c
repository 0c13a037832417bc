/* The cases of the delta op. A row of the input is [qkv | gate | beta | decay], as a fused matrix
 * makes it, with the last two padded. */
#include <math.h>

#include "tools/check/contexts.h"

enum {
    CONVOLUTION = 0,
    DECAY_RATE = 1,
    DECAY_BIAS = 2,
    NORM_WEIGHT = 3,
    SPIKE_ODDS = 20,
};

#define KEY_SPREAD 0.1F /* of correlated keys around what they have in common */
#define DECAY_FLOOR (-5.0F)
#define SPIKE 100.0F /* a decay whose exponential FP32 cannot hold */

typedef enum {
    SIGMOID = 1 << 0,
    WEAK = 1 << 1,       /* decays; with neither this nor the next, each head has another rate */
    STRONG = 1 << 2,     /* a few rows' decays, multiplied, are less than FP32 can hold */
    CORRELATED = 1 << 3, /* keys, with betas near 1: the worst case for a chunked solver */
    APART = 1 << 4,      /* betas and decays are in rows of their own */
    FLOORED = 1 << 5,
} Feature;

static const char *const feature_names[] = {"sigmoid",    "weak",  "strong",
                                            "correlated", "apart", "floor"};

typedef struct {
    CheckSize size;
    DeltaShape shape;
    unsigned features;
    const Contexts *contexts;
} DeltaCase;

static const DeltaCase cases[] = {
    {CHECK_SMALL, {1, 1, 128, 128, .taps = 4}, 0, &contexts_brief_turns},
    {CHECK_MEDIUM, {1, 3, 128, 128, .taps = 4}, SIGMOID | APART, &contexts_turns},
    {CHECK_MEDIUM, {2, 2, 128, 128, .taps = 4}, STRONG, &contexts_brief_turns},
    {CHECK_MEDIUM, {1, 1, 128, 128, .taps = 4}, WEAK | CORRELATED, &contexts_long_turns},
    {CHECK_LARGE, {2, 6, 128, 128, .taps = 4}, SIGMOID, &contexts_brief},
    {CHECK_HUGE, {2, 2, 128, 128, .taps = 4}, 0, &contexts_edges},
    {CHECK_HUGE, {2, 6, 128, 128, .taps = 4}, WEAK, &contexts_long_turns},
    {CHECK_HUGE, {1, 3, 128, 128, .taps = 4}, SIGMOID | STRONG, &contexts_long_turns},
    {CHECK_HUGE, {2, 4, 128, 128, .taps = 4}, CORRELATED, &contexts_crowd},
    {CHECK_HUGE, {16, 48, 128, 128, .taps = 4}, SIGMOID, &contexts_brief_turns},
    {CHECK_HUGE, {16, 16, 128, 128, .taps = 4}, APART, &contexts_turns},
    {CHECK_HUGE, {1, 2, 128, 128, .taps = 4}, WEAK, &contexts_thousands},
    {CHECK_SMALL, {1, 1, 128, 128, 4, true}, SIGMOID | FLOORED, &contexts_brief_turns},
    {CHECK_MEDIUM, {2, 2, 128, 128, 4, true}, APART | STRONG, &contexts_turns},
    {CHECK_LARGE, {3, 3, 128, 128, 4, true}, SIGMOID | APART | FLOORED, &contexts_long_turns},
    {CHECK_MEDIUM, {1, 2, 128, 128, .taps = 4}, FLOORED, &contexts_brief_turns},
    {CHECK_MEDIUM, {1, 1, 128, 128, 4, true}, WEAK | CORRELATED, &contexts_long_turns},
    {CHECK_LARGE, {1, 1, 128, 128, 4, true}, FLOORED | CORRELATED, &contexts_long_turns},
    {CHECK_LARGE, {1, 1, 128, 128, 4, true}, FLOORED | STRONG, &contexts_long_turns},
    {CHECK_HUGE, {5, 5, 128, 128, 4, true}, 0, &contexts_edges},
    {CHECK_HUGE, {2, 2, 128, 128, 4, true}, FLOORED, &contexts_crowd},
    {CHECK_HUGE, {1, 1, 128, 128, 4, true}, FLOORED, &contexts_thousands},
    {CHECK_HUGE, {64, 64, 128, 128, 4, true}, SIGMOID | APART | FLOORED, &contexts_brief_turns},
};

static bool describe(Trial *trial, int index)
{
    if (index >= (int)COUNT_OF(cases)) {
        return false;
    }
    const DeltaCase *recipe = &cases[index];
    trial->recipe = recipe;
    trial->size = recipe->size;
    buffer_printf(&trial->name, "delta %d/%d heads", recipe->shape.value_heads,
                  recipe->shape.key_heads);
    if (recipe->shape.decays_by_channel) {
        buffer_append_text(&trial->name, " by channel");
    }
    trial_name_features(trial, recipe->features, feature_names);
    buffer_printf(&trial->name, ", %s", recipe->contexts->name);
    return true;
}

/* Where the parts of a row are. */
typedef struct {
    int gate;
    int wide_columns; /* of qkv and the gate */
    int small_input;  /* which input has the next two */
    int beta;
    int decay;
    int decays;
    int small_columns; /* of both */
} Layout;

static Layout layout_of(const DeltaCase *recipe)
{
    DeltaShape shape = recipe->shape;
    Layout layout = {.gate = delta_channels(shape)};
    layout.wide_columns = layout.gate + shape.value_heads * shape.value_width;
    layout.small_input = recipe->features & APART ? 1 : 0;
    int beta_columns = ROUND_UP(shape.value_heads, MATRIX_ROW_UNIT);
    layout.decays = shape.value_heads * delta_decay_count(shape);
    layout.small_columns = beta_columns + ROUND_UP(layout.decays, MATRIX_ROW_UNIT);
    layout.beta = recipe->features & APART ? 0 : layout.wide_columns;
    layout.decay = layout.beta + beta_columns;
    return layout;
}

static void run(Device *device, const void *context)
{
    const Operands *operands = context;
    const DeltaCase *recipe = operands->trial->recipe;
    Layout layout = layout_of(recipe);
    DeltaOp op = {
        .shape = recipe->shape,
        .qkv = trial_columns(operands->inputs[0], 0),
        .gate = trial_columns(operands->inputs[0], layout.gate),
        .beta = trial_columns(operands->inputs[layout.small_input], layout.beta),
        .decay = trial_columns(operands->inputs[layout.small_input], layout.decay),
        .convolution = operands->vectors[CONVOLUTION],
        .decay_rate = operands->vectors[DECAY_RATE],
        .decay_bias = operands->vectors[DECAY_BIAS],
        .decay_floor = recipe->features & FLOORED ? DECAY_FLOOR : 0.0F,
        .norm = trial_norm_of(operands, NORM_WEIGHT),
        .gate_kind = recipe->features & SIGMOID ? GATE_SIGMOID : GATE_SILU,
        .state = operands->states[0],
        .ring = operands->states[1],
        .output = operands->outputs[0],
    };
    device->ops->delta(device, &op);
}

static StateSizes state_sizes(const Trial *trial, const Device *device)
{
    DeltaShape shape = ((const DeltaCase *)trial->recipe)->shape;
    size_t ring = ring_bytes(shape.taps - 1, delta_channels(shape), device->activation_format);
    return (StateSizes){.slot = {delta_state_bytes(shape), ring}};
}

static void fill_row(Trial *trial, int row, const float *common_keys)
{
    const DeltaCase *recipe = trial->recipe;
    Layout layout = layout_of(recipe);
    bool correlated = recipe->features & CORRELATED;
    float *wide = trial_row(&trial->inputs[0], row);
    trial_fill(trial, wide, layout.wide_columns, 1.0F);
    int key_columns = recipe->shape.key_heads * recipe->shape.key_width;
    for (int i = 0; correlated && i < 2 * key_columns; i++) {
        wide[i] = trial_round(common_keys[i % key_columns] + KEY_SPREAD * wide[i]);
    }

    float *small = trial_row(&trial->inputs[layout.small_input], row);
    for (int head = 0; head < recipe->shape.value_heads; head++) {
        bool spike = (recipe->features & STRONG) && random_below(&trial->random, SPIKE_ODDS) == 0;
        small[layout.beta + head] = trial_round(trial_normal(trial) + (correlated ? 3.0F : 0.0F));
        int count = delta_decay_count(recipe->shape);
        for (int i = head * count; i < (head + 1) * count; i++) {
            small[layout.decay + i] = spike ? SPIKE : trial_round(2.0F * trial_normal(trial));
        }
    }
}

static TrialVector make_decay_rates(Trial *trial, const DeltaCase *recipe)
{
    static const float mixed[] = {0.03F, 0.002F, 0.3F, 0.01F, 4.0F};
    TrialVector rates = trial_vector(trial, recipe->shape.value_heads, -1.0F, 0.3F);
    for (int head = 0; head < rates.count; head++) {
        if (recipe->features & WEAK) {
            rates.values[head] *= 1e-4F;
        } else if (!(recipe->features & FLOORED)) {
            rates.values[head] *= recipe->features & STRONG ? 16.0F : mixed[head % COUNT_OF(mixed)];
        }
    }
    return rates;
}

static void build(Trial *trial)
{
    const DeltaCase *recipe = trial->recipe;
    DeltaShape shape = recipe->shape;
    Layout layout = layout_of(recipe);
    trial_set_contexts(trial, recipe->contexts);
    trial->vectors[CONVOLUTION] =
        trial_vector(trial, shape.taps * delta_channels(shape), 0.0F, 1.0F);
    for (int tap = 0; (recipe->features & CORRELATED) && tap < shape.taps; tap++) {
        /* Queries point the keys' way too. Across it, the keys' rounding would be all they saw. */
        float *weights = trial->vectors[CONVOLUTION].values + tap * delta_channels(shape);
        int key_columns = shape.key_heads * shape.key_width;
        memcpy(weights, weights + key_columns, key_columns * sizeof *weights);
    }
    trial->vectors[DECAY_RATE] = make_decay_rates(trial, recipe);
    /* Under a floor, channels then remember from less than one position to hundreds; or if they are
     * strong, many stay near the floor. */
    float floored_bias = recipe->features & STRONG ? 2.0F : -5.0F;
    trial->vectors[DECAY_BIAS] = recipe->features & FLOORED
                                     ? trial_vector(trial, layout.decays, floored_bias, 5.0F)
                                     : trial_vector(trial, layout.decays, 0.0F, 1.5F);
    trial->vectors[NORM_WEIGHT] = trial_norm(trial, shape.value_width);

    trial->inputs[0].width = layout.wide_columns;
    trial->inputs[layout.small_input].width += layout.small_columns;
    for (int i = 0; i <= layout.small_input; i++) {
        trial_poison_rows(trial, &trial->inputs[i]);
    }
    TrialVector common_keys = trial_vector(trial, shape.key_heads * shape.key_width, 0.0F, 2.0F);
    for (int row = 0; row < trial->row_count; row++) {
        fill_row(trial, row, common_keys.values);
    }
    trial->outputs[0].width = shape.value_heads * shape.value_width;
    trial->state_sizes = state_sizes;
    trial->run = run;
    /* With no past, a row is its value times query . key, which may be next to nothing. */
    trial->tolerance = (Tolerance){.float32 = 2e-5, .rounded = 4e-2, .least_unit = 1.0F};
}

const Suite delta_suite = {describe, build};
