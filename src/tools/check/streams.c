/* The cases of the ops on a residual of several streams: mix, hyper and inject. */
#include <math.h>

#include "tools/check/contexts.h"

/* What all have: outputs first, then an input. */
enum {
    STREAMS = 0,
    GATES = 1,
    UPDATE = 0,
};

typedef struct {
    int count;
    int width;
    Fold fold;
} StreamsShape;

static void name_streams(Trial *trial, const char *op, StreamsShape shape)
{
    static const char *const folds[] = {
        [FOLD_NOTHING] = "no fold", [FOLD_START] = "start", [FOLD_UPDATE] = "update"};
    buffer_printf(&trial->name, "%s %d streams of %d, %s", op, shape.count, shape.width,
                  folds[shape.fold]);
}

static Streams streams_of(const Operands *operands, StreamsShape shape)
{
    return (Streams){
        .values = operands->outputs[STREAMS],
        .count = shape.count,
        .fold = shape.fold,
        .update = operands->inputs[UPDATE],
        .gates = operands->outputs[GATES].data,
    };
}

/* What the fold does not read is NaN. With `wide`, rows differ widely in size. */
static void fill_streams(Trial *trial, StreamsShape shape, bool wide)
{
    TrialRows *streams = &trial->outputs[STREAMS];
    TrialRows *gates = &trial->outputs[GATES];
    TrialRows *update = &trial->inputs[UPDATE];
    *streams = (TrialRows){"rows of streams", shape.count * shape.width, .float32 = true};
    *gates = (TrialRows){"rows of gates", STREAMS_MAX_COUNT, STREAMS_MAX_COUNT - shape.count,
                         .float32 = true};
    *update = (TrialRows){.width = shape.width, .float32 = true};

    gates->values = trial_vector(trial, trial->row_count * STREAMS_MAX_COUNT, 1.0F, 0.9F).values;
    TrialRows *read[] = {shape.fold != FOLD_NOTHING ? update : NULL,
                         shape.fold != FOLD_START ? streams : NULL};
    for (size_t i = 0; i < COUNT_OF(read); i++) {
        if (read[i] && wide) {
            trial_fill_unnormed_rows(trial, read[i]);
        } else if (read[i]) {
            trial_fill_rows(trial, read[i], 1.0F);
        }
    }
    /* So that one norm over all the streams would show. */
    for (size_t i = 0; streams->values && i < (size_t)trial->row_count * streams->width; i++) {
        streams->values[i] *= i % streams->width / shape.width % 2 == 0 ? 1.0F : 0.4F;
    }
}

/* Mix */

enum {
    MIXED = 2,
    DOWN = 0,
    UP = 1,
    MIX_NORM = 0,
};

typedef struct {
    CheckSize size;
    StreamsShape streams;
    Format format;
    int rank;
    bool gates;
    int stride; /* for trial_skip_rows() */
} MixCase;

static const MixCase mix_cases[] = {
    {CHECK_SMALL, {4, 64, FOLD_UPDATE}, FORMAT_BF16, 64, .gates = true},
    {CHECK_MEDIUM, {4, 128, FOLD_START}, FORMAT_BF16, 64, .gates = true},
    {CHECK_MEDIUM, {4, 64, FOLD_NOTHING}, FORMAT_F32, 128, .gates = true},
    {CHECK_MEDIUM, {3, 192, FOLD_UPDATE}, FORMAT_BF16, 64, .gates = false},
    {CHECK_MEDIUM, {2, 64, FOLD_NOTHING}, FORMAT_F16, 64, .gates = false},
    {CHECK_MEDIUM, {1, 64, FOLD_START}, FORMAT_BF16, 64, .gates = false},
    {CHECK_MEDIUM, {2, 128, FOLD_UPDATE}, FORMAT_NVFP4, 64, .gates = true},
    {CHECK_LARGE, {3, 256, FOLD_NOTHING}, FORMAT_NVFP4, 64, false, 5},
    {CHECK_LARGE, {4, 576, FOLD_UPDATE}, FORMAT_BF16, 128, true, 5},
    {CHECK_HUGE, {4, 2560, FOLD_UPDATE}, FORMAT_BF16, 320, true, 11},
    {CHECK_HUGE, {2, 8192, FOLD_START}, FORMAT_BF16, 64, true, 11},
    {CHECK_MEDIUM, {2, 256, FOLD_UPDATE}, FORMAT_FP8, 64, .gates = true},
};

static bool describe_mix(Trial *trial, int index)
{
    if (index >= (int)COUNT_OF(mix_cases)) {
        return false;
    }
    const MixCase *recipe = &mix_cases[index];
    trial->recipe = recipe;
    trial->size = recipe->size;
    name_streams(trial, "mix", recipe->streams);
    buffer_printf(&trial->name, ", %s rank %d%s", format_name(recipe->format), recipe->rank,
                  recipe->gates ? ", gates" : "");
    return true;
}

static void run_mix(Device *device, const void *context)
{
    const Operands *operands = context;
    const MixCase *recipe = operands->trial->recipe;
    MixOp op = {
        .streams = streams_of(operands, recipe->streams),
        .norm = trial_norm_of(operands, MIX_NORM),
        .down = operands->matrices[DOWN],
        .up = operands->matrices[UP],
        .output = operands->outputs[MIXED],
    };
    device->ops->mix(device, &op);
}

static void build_mix(Trial *trial)
{
    const MixCase *recipe = trial->recipe;
    StreamsShape shape = recipe->streams;
    int channels = shape.count * shape.width;
    trial_set_mixed_steps(trial);
    trial_skip_rows(trial, recipe->stride);
    fill_streams(trial, shape, true);
    trial->outputs[MIXED].width = shape.width;

    MatrixShape down = {
        recipe->format, 1, channels, recipe->gates ? 2 : 1, {recipe->rank, MATRIX_ROW_UNIT},
        .gated = false};
    MatrixShape up = {recipe->format, 1, recipe->rank, 1, {channels}, .gated = false};
    trial->matrices[DOWN] = trial_matrix(trial, down, (float)shape.count, 3);
    trial->matrices[UP] = trial_matrix(trial, up, 2.0F, 5);
    if (recipe->gates) {
        trial->matrices[DOWN].parts[1].rows = shape.count;
    }
    trial->vectors[MIX_NORM] = trial_norm(trial, channels);
    trial->run = run_mix;
    trial->tolerance = (Tolerance){.float32 = 2e-5, .rounded = 4e-2};
}

const Suite mix_suite = {describe_mix, build_mix};

/* Hyper */

enum {
    MIXING = 3,
    HYPER_BIAS = 1,
    HYPER_SCALES = 2,
};

#define HYPER_EPSILON 1e-3F /* large enough to count */

typedef struct {
    CheckSize size;
    StreamsShape streams;
    Format format;
    int parts; /* of the projection: 3, 1 that only reads, or 0 */
    int rounds;
    int stride; /* for trial_skip_rows() */
    bool skips_norm;
} HyperCase;

static const HyperCase hyper_cases[] = {
    {CHECK_SMALL, {4, 64, FOLD_UPDATE}, FORMAT_F32, 3, .rounds = 20},
    {CHECK_MEDIUM, {4, 128, FOLD_START}, FORMAT_BF16, 3, .rounds = 2},
    {CHECK_MEDIUM, {3, 192, FOLD_UPDATE}, FORMAT_BF16, 3, .rounds = 1},
    {CHECK_MEDIUM, {2, 320, FOLD_NOTHING}, FORMAT_F16, 3, .rounds = 3},
    {CHECK_MEDIUM, {4, 64, FOLD_UPDATE}, FORMAT_F32, .parts = 1},
    {CHECK_MEDIUM, {3, 64, FOLD_NOTHING}, FORMAT_BF16, 1, .skips_norm = true},
    {CHECK_MEDIUM, {2, 64, FOLD_UPDATE}, FORMAT_F32, .parts = 0},
    {CHECK_MEDIUM, {4, 64, FOLD_NOTHING}, FORMAT_F32, 0, .skips_norm = true},
    {CHECK_LARGE, {4, 1024, FOLD_UPDATE}, FORMAT_BF16, 3, .rounds = 20},
    {CHECK_HUGE, {4, 4096, FOLD_UPDATE}, FORMAT_F32, 3, 20, .stride = 5},
    {CHECK_HUGE, {2, 7168, FOLD_UPDATE}, FORMAT_BF16, 3, 20, .stride = 11},
};

static bool describe_hyper(Trial *trial, int index)
{
    if (index >= (int)COUNT_OF(hyper_cases)) {
        return false;
    }
    const HyperCase *recipe = &hyper_cases[index];
    trial->recipe = recipe;
    trial->size = recipe->size;
    name_streams(trial, "hyper", recipe->streams);
    if (recipe->parts == 3) {
        buffer_printf(&trial->name, ", %s, %d rounds", format_name(recipe->format), recipe->rounds);
    } else {
        buffer_append_text(&trial->name, recipe->parts == 1 ? ", last" : ", mean");
    }
    buffer_append_text(&trial->name, recipe->skips_norm ? ", no norm" : "");
    return true;
}

static void run_hyper(Device *device, const void *context)
{
    const Operands *operands = context;
    const HyperCase *recipe = operands->trial->recipe;
    HyperOp op = {
        .streams = streams_of(operands, recipe->streams),
        .mixing = operands->outputs[MIXING].data,
        .projection = operands->matrices[0],
        .bias = operands->vectors[HYPER_BIAS],
        .scales = operands->vectors[HYPER_SCALES],
        .epsilon = HYPER_EPSILON,
        .rounds = recipe->rounds,
        .norm = trial_norm_of(operands, MIX_NORM),
        .output = operands->outputs[MIXED],
    };
    if (recipe->skips_norm) {
        op.norm.weight = NULL;
    }
    device->ops->hyper(device, &op);
}

static void build_hyper(Trial *trial)
{
    const HyperCase *recipe = trial->recipe;
    StreamsShape shape = recipe->streams;
    trial_set_mixed_steps(trial);
    trial_skip_rows(trial, recipe->stride);
    fill_streams(trial, shape, true);
    trial->outputs[MIXED].width = shape.width;
    trial->outputs[MIXING] = (TrialRows){"rows of mixing", HYPER_MIXING_WIDTH, .float32 = true};
    trial->outputs[MIXING].values =
        trial_vector(trial, trial->row_count * HYPER_MIXING_WIDTH, 0.3F, 0.3F).values;
    trial->vectors[MIX_NORM] = trial_norm(trial, shape.width);
    if (recipe->parts > 0) {
        int rows = recipe->parts == 3 ? (2 + shape.count) * shape.count : shape.count;
        MatrixShape projection = {recipe->format, 1, shape.count * shape.width, 1,
                                  .part_rows = {rows}};
        trial->matrices[0] = trial_matrix(trial, projection, 1.0F, 0);
        trial->vectors[HYPER_BIAS] = trial_vector(trial, rows, 0.0F, 1.0F);
        trial->vectors[HYPER_SCALES] = trial_vector(trial, recipe->parts, 1.0F, 0.7F);
    }
    trial->run = run_hyper;
    trial->tolerance = (Tolerance){.float32 = 2e-5, .rounded = 4e-2};
}

const Suite hyper_suite = {describe_hyper, build_hyper};

/* Inject */

enum {
    PROJECTED = 1, /* [keys | value] */
    KEY_NORM = 0,
    QUERY_NORM = 1,
    HISTORY_NORM = 2,
    CONVOLUTION = 3,
};

typedef struct {
    CheckSize size;
    StreamsShape streams;
    int taps;
    int dilation;
    const Contexts *contexts;
} InjectCase;

static const InjectCase inject_cases[] = {
    {CHECK_SMALL, {4, 64, FOLD_UPDATE}, 4, 3, &contexts_brief_turns},
    {CHECK_MEDIUM, {4, 128, FOLD_START}, 4, 3, &contexts_turns},
    {CHECK_MEDIUM, {3, 192, FOLD_NOTHING}, 2, 1, &contexts_turns},
    {CHECK_MEDIUM, {2, 64, FOLD_UPDATE}, 3, 4, &contexts_long_turns},
    {CHECK_HUGE, {4, 2560, FOLD_UPDATE}, 4, 3, &contexts_turns},
    {CHECK_HUGE, {1, 8192, FOLD_UPDATE}, 4, 2, &contexts_brief_turns},
    {CHECK_HUGE, {4, 64, FOLD_UPDATE}, 4, 3, &contexts_crowd},
};

static bool describe_inject(Trial *trial, int index)
{
    if (index >= (int)COUNT_OF(inject_cases)) {
        return false;
    }
    const InjectCase *recipe = &inject_cases[index];
    trial->recipe = recipe;
    trial->size = recipe->size;
    name_streams(trial, "inject", recipe->streams);
    buffer_printf(&trial->name, ", %d taps by %d, %s", recipe->taps, recipe->dilation,
                  recipe->contexts->name);
    return true;
}

static void run_inject(Device *device, const void *context)
{
    const Operands *operands = context;
    const InjectCase *recipe = operands->trial->recipe;
    InjectOp op = {
        .streams = streams_of(operands, recipe->streams),
        .keys = trial_columns(operands->inputs[PROJECTED], 0),
        .value = trial_columns(operands->inputs[PROJECTED], operands->outputs[STREAMS].width),
        .key_norm = trial_norm_of(operands, KEY_NORM),
        .query_norm = trial_norm_of(operands, QUERY_NORM),
        .history_norm = trial_norm_of(operands, HISTORY_NORM),
        .convolution = operands->vectors[CONVOLUTION],
        .taps = recipe->taps,
        .dilation = recipe->dilation,
        .ring = operands->states[0],
    };
    device->ops->inject(device, &op);
}

static StateSizes inject_state_sizes(const Trial *trial, const Device *device)
{
    const InjectCase *recipe = trial->recipe;
    int history = (recipe->taps - 1) * recipe->dilation;
    int channels = trial->outputs[STREAMS].width;
    return (StateSizes){.slot = {ring_bytes(history, channels, device->activation_format)}};
}

static void build_inject(Trial *trial)
{
    const InjectCase *recipe = trial->recipe;
    StreamsShape shape = recipe->streams;
    int channels = shape.count * shape.width;
    trial_set_contexts(trial, recipe->contexts);
    fill_streams(trial, shape, false);
    trial->inputs[PROJECTED].width = channels + shape.width;
    trial_fill_rows(trial, &trial->inputs[PROJECTED], 2.0F);

    trial->vectors[KEY_NORM] = trial_norm(trial, channels);
    trial->vectors[QUERY_NORM] = trial_norm(trial, channels);
    trial->vectors[HISTORY_NORM] = trial_norm(trial, channels);
    trial->vectors[CONVOLUTION] = trial_vector(trial, recipe->taps * channels, 0.0F, 1.0F);
    trial->state_sizes = inject_state_sizes;
    trial->run = run_inject;
    trial->tolerance = (Tolerance){.float32 = 1e-4, .rounded = 2e-2};
}

const Suite inject_suite = {describe_inject, build_inject};
