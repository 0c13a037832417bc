/* The cases of a drafter's small ops, which here work on the model's own step. */
#include "kernels/draft_ops.h"
#include "tools/check/contexts.h"

typedef enum {
    PLACE,
    MASK,
    CONVOLVE,
    SELECT,
} Kind;

enum {
    NORM = 1,
    PLUS = 2, /* for a convolution, it adds to its output */
    ROUNDED_INPUT = 4,
    ROUNDED_OUTPUT = 8,
};

static const char *const kind_names[] = {"place", "mask", "convolve", "select"};
static const char *const feature_names[] = {"norm", "plus", "rounded input", "rounded output"};

enum {
    SKIPPED_COLUMNS = 64, /* before a piece, an output's place, or the offsets */
    GROUP = 16,
    RANK = 128,
};

typedef struct {
    CheckSize size;
    Kind kind;
    int width;
    int count; /* of pieces, taps or candidates */
    unsigned features;
} DraftCase;

static const DraftCase cases[] = {
    {CHECK_SMALL, PLACE, 64, 1, ROUNDED_INPUT},
    {CHECK_SMALL, PLACE, 192, 4, NORM | PLUS},
    {CHECK_MEDIUM, PLACE, 2560, 1, NORM | ROUNDED_OUTPUT},
    {CHECK_MEDIUM, PLACE, 4096, 4, ROUNDED_OUTPUT},
    {CHECK_MEDIUM, PLACE, 10240, 1, NORM},
    {CHECK_SMALL, MASK, 320, 1, 0},
    {CHECK_SMALL, CONVOLVE, 320, 2, ROUNDED_OUTPUT},
    {CHECK_MEDIUM, CONVOLVE, 2560, 4, PLUS},
    {CHECK_SMALL, SELECT, 333, 16, 0},
    {CHECK_SMALL, SELECT, 40, SELECT_MAX_CANDIDATES, 0},
    {CHECK_MEDIUM, SELECT, 20011, SELECT_MAX_CANDIDATES, 0},
    {CHECK_HUGE, SELECT, 248320, 16, 0},
};

static bool describe(Trial *trial, int index)
{
    if (index >= (int)COUNT_OF(cases)) {
        return false;
    }
    const DraftCase *recipe = &cases[index];
    trial->recipe = recipe;
    trial->size = recipe->size;
    buffer_printf(&trial->name, "drafter's %s, %d of width %d", kind_names[recipe->kind],
                  recipe->count, recipe->width);
    trial_name_features(trial, recipe->features, feature_names);
    return true;
}

static TrialRows filled_rows(Trial *trial, int width, bool float32)
{
    TrialRows rows = {.width = width, .float32 = float32};
    trial_fill_rows(trial, &rows, 1.0F);
    return rows;
}

static void run_place(Device *device, const void *context)
{
    const Operands *operands = context;
    const DraftCase *recipe = operands->trial->recipe;
    PlaceOp place = {
        .input = {operands->inputs[0], trial_norm_of(operands, 0)},
        .piece = {SKIPPED_COLUMNS, recipe->width},
        .pieces = recipe->count,
        .plus = operands->inputs[1],
        .output = operands->outputs[0],
        .first_column = SKIPPED_COLUMNS,
    };
    device->ops->drafting->place(device, &place);
}

static void build_place(Trial *trial, const DraftCase *recipe)
{
    trial->inputs[0] = filled_rows(trial, SKIPPED_COLUMNS + recipe->count * recipe->width,
                                   !(recipe->features & ROUNDED_INPUT));
    if (recipe->features & PLUS) {
        trial->inputs[1] = filled_rows(trial, recipe->width, true);
    }
    if (recipe->features & NORM) {
        trial->vectors[0] = trial_norm(trial, recipe->width);
    }
    trial->outputs[0] = filled_rows(trial, recipe->width + 2 * SKIPPED_COLUMNS,
                                    !(recipe->features & ROUNDED_OUTPUT));
    trial->run = run_place;
}

static void run_mask(Device *device, const void *context)
{
    const Operands *operands = context;
    device->ops->drafting->mask(device, &(MaskOp){operands->vectors[0], operands->outputs[0]});
}

static void build_mask(Trial *trial, const DraftCase *recipe)
{
    trial->vectors[0] = trial_vector(trial, recipe->width, 0.0F, 1.0F);
    trial->outputs[0] = filled_rows(trial, recipe->width, true);
    trial->run = run_mask;
}

static void run_convolve(Device *device, const void *context)
{
    const Operands *operands = context;
    const DraftCase *recipe = operands->trial->recipe;
    ConvolveOp convolve = {
        .input = operands->inputs[0],
        .base = operands->vectors[0],
        .offsets = operands->inputs[1],
        .first_offset = SKIPPED_COLUMNS,
        .taps = recipe->count,
        .group = GROUP,
        .output = {operands->outputs[0], recipe->features & PLUS},
    };
    device->ops->drafting->convolve(device, &convolve);
}

static void build_convolve(Trial *trial, const DraftCase *recipe)
{
    int weights = recipe->count * recipe->width;
    trial->inputs[0] = filled_rows(trial, recipe->width, true);
    trial->inputs[1] = filled_rows(trial, SKIPPED_COLUMNS + weights / GROUP, true);
    trial->vectors[0] = trial_vector(trial, weights, 0.0F, 1.0F);
    trial->outputs[0] = filled_rows(trial, recipe->width, !(recipe->features & ROUNDED_OUTPUT));
    trial->run = run_convolve;
}

static void run_select(Device *device, const void *context)
{
    const Operands *operands = context;
    const DraftCase *recipe = operands->trial->recipe;
    SelectOp select = {operands->outputs[0], operands->inputs[0], operands->inputs[1],
                       operands->matrices[0], recipe->count};
    device->ops->drafting->select(device, &select);
}

/* The logits are rounded, so that the last candidate often has equals. */
static void build_select(Trial *trial, const DraftCase *recipe)
{
    MatrixShape shape = {FORMAT_BF16, 1, RANK, 1, {recipe->width}, .gated = false};
    trial->matrices[0] = trial_matrix(trial, shape, 1.0F, 0);
    trial->inputs[0] = filled_rows(trial, RANK, true);
    trial->inputs[1] = filled_rows(trial, RANK, true);
    trial->outputs[0] = filled_rows(trial, recipe->width, false);
    trial->outputs[0].float32 = true;
    trial->run = run_select;
}

static void build(Trial *trial)
{
    static const Contexts few_rows = {"few rows", 0, {{0, 1}, {0, 3}, {0, 9}}};
    static void (*const builders[])(Trial *, const DraftCase *) = {build_place, build_mask,
                                                                   build_convolve, build_select};
    const DraftCase *recipe = trial->recipe;
    if (recipe->kind == PLACE) {
        trial_set_mixed_steps(trial);
    } else {
        trial_set_contexts(trial, recipe->kind == SELECT ? &few_rows : &contexts_blocks);
        trial->fixed_run = CONTEXTS_BLOCK_ROWS;
    }
    builders[recipe->kind](trial, recipe);
    bool is_rounded = recipe->features & ROUNDED_OUTPUT;
    trial->tolerance = (Tolerance){.float32 = 2e-6, .rounded = is_rounded ? 4e-3 : 2e-6};
}

const Suite draft_suite = {describe, build};
