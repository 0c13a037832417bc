/* The cases of the linear op. Each line of the table runs in several formats. */
#include "tools/check/trial.h"

enum {
    NORM_WEIGHT = 0,
    BIAS = 1,
    PROMPT_SAMPLE_STRIDE = 50,
    PADDING_ROWS = 13,
    FOREIGN_COLUMNS = 16, /* after the groups */
};

typedef enum {
    NORMED = 1 << 0,
    BIASED = 1 << 1,
    GATED = 1 << 2,
    TO_F32 = 1 << 3,
    ADDED = 1 << 4,
    SAMPLES = 1 << 5,
    PADDED = 1 << 6, /* the last rows of each part are never written */
} Feature;

static const char *const feature_names[] = {
    "norm", "bias", "gated", "f32 out", "add", "samples", "padded",
};

typedef struct {
    CheckSize size;
    int columns;
    int part_rows[MATRIX_MAX_PARTS];
    unsigned features;
    int band;   /* for trial_matrix() */
    int stride; /* for trial_skip_rows() */
    int groups;
    Activation activation;
} LinearCase;

static const LinearCase cases[] = {
    {CHECK_SMALL, 64, {32}, TO_F32, .band = 0},
    {CHECK_SMALL, 64, {37}, ADDED | BIASED, .band = 7},
    {CHECK_SMALL, 64, {64, 64}, NORMED | GATED, .band = 5},
    {CHECK_SMALL, 128, {43}, NORMED | SAMPLES | TO_F32, .band = 3},
    {CHECK_MEDIUM, 192, {16, 32, 16, 48}, NORMED | TO_F32, .band = 0},
    {CHECK_MEDIUM, 576, {48, 16, 16}, NORMED | BIASED, .band = 4},
    {CHECK_MEDIUM, 576, {42}, 0, .band = TRIAL_ALL_BANDS},
    {CHECK_MEDIUM, 128, {80, 80}, GATED | BIASED, .band = 7},
    {CHECK_MEDIUM, 2112, {24}, ADDED, .band = 1},
    {CHECK_MEDIUM, 64, {1003}, NORMED | SAMPLES | BIASED | TO_F32, .band = 6},
    {CHECK_MEDIUM, 128, {43}, SAMPLES | TO_F32, .band = 2},
    {CHECK_MEDIUM, 64, {32, 16, 16}, PADDED, .band = 3},
    {CHECK_LARGE, 576, {272, 272}, NORMED | GATED, .band = 2, .stride = 5},
    {CHECK_LARGE, 2048, {256, 64, 80}, NORMED, .band = 6, .stride = 7},
    {CHECK_HUGE, 2048, {4096, 512, 512}, NORMED, .band = 5, .stride = 19},
    {CHECK_HUGE, 4096, {2048}, ADDED, .band = 7, .stride = 19},
    {CHECK_HUGE, 320, {17001}, TO_F32, .band = 3, .stride = 19},
    {CHECK_HUGE, 12288, {200}, ADDED | NORMED, .band = 4, .stride = 11},
};

/* These run in one format. Those that narrow have no norm, so that every device rounds the very
 * same numbers. */
static const struct {
    int bits;
    Format format;
    LinearCase recipe;
} single_cases[] = {
    {8, FORMAT_MXFP4, {CHECK_SMALL, 64, {37}, ADDED | BIASED, .band = 0}},
    {8, FORMAT_NVFP4, {CHECK_MEDIUM, 192, {16, 32, 16}, TO_F32 | PADDED, .band = 0, .stride = 3}},
    {8,
     FORMAT_NVFP4,
     {CHECK_LARGE, 2112, {144, 144}, GATED, .band = TRIAL_ALL_BANDS, .stride = 19}},
    {4, FORMAT_NVFP4, {CHECK_SMALL, 64, {37}, ADDED | BIASED, .band = 0}},
    {4, FORMAT_NVFP4, {CHECK_LARGE, 576, {144, 144}, GATED, .band = TRIAL_ALL_BANDS, .stride = 7}},
    {0, FORMAT_BF16, {CHECK_SMALL, 64, {48}, 0, .groups = 3}},
    {0, FORMAT_NVFP4, {CHECK_MEDIUM, 128, {80, 80}, BIASED, .groups = 2}},
    {0, FORMAT_FP8, {CHECK_LARGE, 256, {1024}, 0, .stride = 5, .groups = 8}},
    {0, FORMAT_MXFP4, {CHECK_SMALL, 64, {64, 64}, GATED, .activation = {.limit = 1.0F}}},
    {0,
     FORMAT_BF16,
     {CHECK_MEDIUM, 128, {80, 80}, GATED | BIASED, .activation = {1.5F, 1.702F, 1}}},
    {0, FORMAT_FP8, {CHECK_HUGE, 4096, {8192}, 0, .stride = 67, .groups = 8}},
    {0, FORMAT_NVFP4, {CHECK_SMALL, 64, {96}, TO_F32, .groups = 3}},
    {0, FORMAT_NVFP4, {CHECK_HUGE, 320, {40001}, TO_F32, .stride = 67}},
};

/* The larger a case, the fewer of a list's formats it runs in. A case's data follow from its place,
 * so the lists come one after the other. */
static const struct {
    Format formats[FORMAT_COUNT];
    int counts[CHECK_HUGE + 1];
} format_lists[] = {
    {{FORMAT_NVFP4, FORMAT_BF16, FORMAT_MXFP4, FORMAT_F16, FORMAT_F32},
     {[CHECK_SMALL] = 5, [CHECK_MEDIUM] = 5, [CHECK_LARGE] = 3, [CHECK_HUGE] = 2}},
    {{FORMAT_FP8, FORMAT_MXFP8},
     {[CHECK_SMALL] = 2, [CHECK_MEDIUM] = 2, [CHECK_LARGE] = 1, [CHECK_HUGE] = 1}},
};

static MatrixShape shape_of(const Trial *trial)
{
    const LinearCase *recipe = trial->recipe;
    MatrixShape shape = {
        .format = (Format)trial->variant,
        .experts = 1,
        .columns = recipe->columns,
        .gated = recipe->features & GATED,
        .activation = recipe->activation,
    };
    for (int part = 0; part < MATRIX_MAX_PARTS && recipe->part_rows[part] > 0; part++) {
        shape.part_rows[shape.part_count++] = recipe->part_rows[part];
    }
    return shape;
}

static bool find_case(Trial *trial, int index)
{
    for (size_t list = 0; list < COUNT_OF(format_lists); list++) {
        for (const LinearCase *recipe = cases; recipe < cases + COUNT_OF(cases); recipe++) {
            int count = format_lists[list].counts[recipe->size];
            if (index < count) {
                trial->recipe = recipe;
                trial->variant = format_lists[list].formats[index];
                return true;
            }
            index -= count;
        }
    }
    if (index >= (int)COUNT_OF(single_cases)) {
        return false;
    }
    trial->recipe = &single_cases[index].recipe;
    trial->variant = single_cases[index].format;
    trial->narrowing_bits = single_cases[index].bits;
    return true;
}

static bool describe(Trial *trial, int index)
{
    if (!find_case(trial, index)) {
        return false;
    }
    const LinearCase *recipe = trial->recipe;
    trial->size = recipe->size;

    MatrixShape shape = shape_of(trial);
    buffer_printf(&trial->name, "linear %s %d to ", format_name(shape.format), shape.columns);
    for (int part = 0; part < shape.part_count; part++) {
        buffer_printf(&trial->name, "%s%d", part > 0 ? "+" : "", shape.part_rows[part]);
    }
    trial_name_features(trial, recipe->features, feature_names);
    if (recipe->groups > 0) {
        buffer_printf(&trial->name, ", %d groups", recipe->groups);
    }
    if (recipe->activation.limit > 0) {
        buffer_append_text(&trial->name, ", limit");
    }
    if (trial->narrowing_bits) {
        buffer_printf(&trial->name, ", prefill %d", trial->narrowing_bits);
    }
    return true;
}

static void run(Device *device, const void *context)
{
    const Operands *operands = context;
    const LinearCase *recipe = operands->trial->recipe;
    LinearOp op = {
        .input = {operands->inputs[0], trial_norm_of(operands, NORM_WEIGHT)},
        .matrix = operands->matrices[0],
        .bias = operands->vectors[BIAS],
        .output = {operands->outputs[0], recipe->features & ADDED},
        .samples_only = recipe->features & SAMPLES,
        .narrowing = {operands->trial->narrowing_bits, TRIAL_INPUT_SCALE},
        .groups = recipe->groups,
    };
    device->ops->linear(device, &op);
}

/* Most generated rows and a few prompt rows, which leaves some steps with no sample at all. */
static void choose_samples(Trial *trial)
{
    trial->samples = arena_new(&trial->arena, trial->row_count, sizeof *trial->samples);
    for (int i = 0; i < trial->sequence_count; i++) {
        const TrialSequence *sequence = &trial->sequences[i];
        for (int position = 0; position < sequence->length; position++) {
            bool sampled = position < sequence->prompt_rows ? position % PROMPT_SAMPLE_STRIDE == 1
                                                            : position != 1;
            if (sampled) {
                trial->samples[trial->sample_count].top_logprobs = STEP_NO_LOGPROBS;
                trial->rows[sequence->first_row + position].sample = trial->sample_count++;
            }
        }
    }
}

static void build(Trial *trial)
{
    const LinearCase *recipe = trial->recipe;
    MatrixShape shape = shape_of(trial);
    trial_set_mixed_steps(trial);
    trial_skip_rows(trial, recipe->stride);
    if (recipe->features & SAMPLES) {
        choose_samples(trial);
    }
    trial->matrices[0] = trial_matrix(trial, shape, 1.0F, recipe->band);
    for (int part = 0; (recipe->features & PADDED) && part < shape.part_count; part++) {
        trial->matrices[0].parts[part].rows -= PADDING_ROWS;
    }
    if (recipe->features & BIASED) {
        trial->vectors[BIAS] = trial_vector(trial, matrix_rows(&shape), 0.0F, 1.0F);
    }

    int width =
        recipe->groups > 0 ? recipe->groups * shape.columns + FOREIGN_COLUMNS : shape.columns;
    trial->inputs[0] = (TrialRows){.width = width, .float32 = recipe->features & NORMED};
    if (recipe->features & NORMED) {
        trial->vectors[NORM_WEIGHT] = trial_norm(trial, shape.columns);
        trial_fill_unnormed_rows(trial, &trial->inputs[0]);
    } else {
        trial_fill_rows(trial, &trial->inputs[0], 1.0F);
    }

    trial->outputs[0] = (TrialRows){
        .width = matrix_output_width(&shape),
        .float32 = recipe->features & (TO_F32 | ADDED),
        .by_sample = recipe->features & SAMPLES,
    };
    if (recipe->features & ADDED) {
        trial_fill_rows(trial, &trial->outputs[0], 1.0F);
    }
    trial->run = run;
    trial->tolerance = shape.gated ? (Tolerance){.float32 = 2e-5, .rounded = 6e-2}
                                   : (Tolerance){.float32 = 1e-5, .rounded = 2e-2};
}

const Suite linear_suite = {describe, build};
