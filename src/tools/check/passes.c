/* The cases of a drafter's passes, in a model whose logits are sums of embeddings. Those hold small
 * whole numbers, so every device must draw the same drafts. A penalty makes each draft depend on
 * the tokens that the passes have logged, and so on their positions and page tables. */
#include "kernels/draft_ops.h"
#include "tools/check/contexts.h"

enum {
    VOCABULARY = MATRIX_COLUMN_UNIT,
    EMBEDDING_LEVELS = 32, /* a block's sum of them is exact in BF16 */
    MASK_TOKEN = 5,
    SAMPLE_ODDS = 3,
    BIAS = 9,
};

enum {
    ONES,
    ZEROS,
    EMBEDDED,
    CARRIED,
    SUMS,
    HIDDEN,
    LOGITS,
    BLOCK_LOGITS,
    VECTOR_COUNT,
}; /* the vectors, all but the first of which hold rows */

enum {
    TABLE,
    IDENTITY,
}; /* the matrices */

typedef struct {
    const char *name;
    CheckSize size;
    bool has_block;
    bool anchor_drafts;
    const Contexts *contexts;
} PassCase;

static const PassCase cases[] = {
    {"one by one", CHECK_SMALL, false, false, &contexts_brief_turns},
    {"after a block", CHECK_SMALL, true, false, &contexts_brief_turns},
    {"one by one", CHECK_MEDIUM, false, false, &contexts_crowd},
    {"after a block whose anchor drafts", CHECK_MEDIUM, true, true, &contexts_crowd},
};

static bool describe(Trial *trial, int index)
{
    if (index >= (int)COUNT_OF(cases)) {
        return false;
    }
    const PassCase *recipe = &cases[index];
    trial->recipe = recipe;
    trial->size = recipe->size;
    buffer_printf(&trial->name, "drafter's passes %s, %s", recipe->name, recipe->contexts->name);
    return true;
}

/* ---- The program ---- */

static Rows rows_in(const Operands *operands, int vector)
{
    return (Rows){operands->vectors[vector], VOCABULARY, FORMAT_F32};
}

static void place(Device *device, Rows from, Rows plus, Rows to)
{
    PlaceOp op = {{.rows = from}, {0, VOCABULARY}, 1, plus, .output = to};
    device->ops->drafting->place(device, &op);
}

static void embed(Device *device, const Operands *operands, PagedLog tokens, Rows output)
{
    device->ops->embed(device, &(EmbedOp){operands->matrices[TABLE], tokens, .output = output});
}

/* A sample's logits are its row. */
static void score(Device *device, const Operands *operands, Rows rows, int logits)
{
    LinearOp head = {
        .input.rows = {operands->vectors[HIDDEN], VOCABULARY, device->activation_format},
        .matrix = operands->matrices[IDENTITY],
        .output.rows = rows_in(operands, logits),
        .samples_only = true,
    };
    place(device, rows, (Rows){0}, head.input.rows);
    device->ops->linear(device, &head);
}

static void draft_one_by_one(Device *device, const Operands *operands)
{
    const DraftOps *ops = device->ops->drafting;
    PagedLog tokens = operands->logs[1];
    ops->pass(device, &(PassOp){.kind = PASS_FOLLOW});
    embed(device, operands, tokens, operands->outputs[1]);

    Rows sums = rows_in(operands, SUMS);
    PassOp next = {PASS_ONE, .state = {{.rows = operands->outputs[0]}, rows_in(operands, CARRIED)}};
    for (int draft = 0; draft < STEP_MAX_DRAFTS; draft++) {
        ops->pass(device, &next);
        embed(device, operands, tokens, rows_in(operands, EMBEDDED));
        place(device, rows_in(operands, EMBEDDED), next.state.to, sums);
        score(device, operands, sums, LOGITS);
        device->ops->sample(device, &(SampleOp){rows_in(operands, LOGITS), tokens});
        next.state.from.rows = sums;
    }
    ops->pass(device, &(PassOp){.kind = PASS_END});
}

/* Each row of the block is the sum of those up to it. */
static void draft_after_block(Device *device, const Operands *operands, bool anchor_drafts)
{
    const DraftOps *ops = device->ops->drafting;
    PagedLog tokens = operands->logs[0];
    ConvolveOp sum = {
        .input = rows_in(operands, EMBEDDED),
        .base = operands->vectors[ONES],
        .offsets = rows_in(operands, ZEROS),
        .taps = STEP_MAX_GENERATED_RUN,
        .group = VOCABULARY,
        .output.rows = rows_in(operands, SUMS),
    };
    ops->pass(device, &(PassOp){PASS_BLOCK, MASK_TOKEN, .anchor_drafts = anchor_drafts});
    embed(device, operands, tokens, sum.input);
    ops->convolve(device, &sum);
    score(device, operands, sum.output.rows, BLOCK_LOGITS);

    PassOp next = {
        .kind = PASS_ONE,
        .state = {{sum.output.rows, {operands->vectors[ONES], TRIAL_EPSILON}},
                  rows_in(operands, CARRIED)},
        .logits = {{.rows = rows_in(operands, BLOCK_LOGITS)}, rows_in(operands, LOGITS)},
        .confidences = rows_in(operands, CARRIED),
    };
    for (int draft = 0; draft < STEP_MAX_DRAFTS; draft++) {
        ops->pass(device, &next);
        device->ops->embed(device, &(EmbedOp){.tokens = tokens});
        device->ops->sample(device, &(SampleOp){next.logits.to, tokens});
    }
    next.kind = PASS_END;
    ops->pass(device, &next);
}

static void run(Device *device, const void *context)
{
    const Operands *operands = context;
    const PassCase *recipe = operands->trial->recipe;
    embed(device, operands, operands->logs[0], operands->outputs[0]);
    score(device, operands, operands->outputs[0], LOGITS);
    device->ops->sample(device, &(SampleOp){rows_in(operands, LOGITS), operands->logs[0]});
    if (recipe->has_block) {
        draft_after_block(device, operands, recipe->anchor_drafts);
    } else {
        draft_one_by_one(device, operands);
    }
}

/* ---- The data ---- */

static StateSizes state_sizes(const Trial *trial, const Device *device)
{
    StateSizes sizes = trial_token_log_sizes(trial, device);
    sizes.page[1] = sizes.page[0];
    return sizes;
}

static void write_rows(Trial *trial)
{
    trial->samples = arena_new(&trial->arena, trial->row_count, sizeof *trial->samples);
    trial->biases = arena_new(&trial->arena, trial->row_count, sizeof *trial->biases);
    for (int i = 0; i < trial->row_count; i++) {
        TrialRow *row = &trial->rows[i];
        row->token = (int32_t)random_below(&trial->random, VOCABULARY);
        if (row->generated && random_below(&trial->random, SAMPLE_ODDS) == 0) {
            row->sample = trial->sample_count++;
            row->drafts = (int)random_below(&trial->random, STEP_MAX_DRAFTS + 1);
            trial->biases[row->sample] = (StepBias){row->sample % VOCABULARY, BIAS};
            trial->samples[row->sample] = (StepSample){
                .target = STEP_NO_TARGET,
                .top_logprobs = STEP_NO_LOGPROBS,
                .first_bias = row->sample,
                .bias_count = 1,
                .top_p = 1.0F,
                .repetition_penalty = 1.0F,
                .frequency_penalty = EMBEDDING_LEVELS,
            };
        }
    }
}

static TrialMatrix embedding_table(Trial *trial)
{
    TrialMatrix table = trial_identity_matrix(trial, VOCABULARY);
    uint16_t *values = arena_new(&trial->arena, (size_t)VOCABULARY * VOCABULARY, sizeof *values);
    for (int i = 0; i < VOCABULARY * VOCABULARY; i++) {
        values[i] = bf16_from_float((float)random_below(&trial->random, EMBEDDING_LEVELS));
    }
    table.parts->values = values;
    return table;
}

static void build(Trial *trial)
{
    const PassCase *recipe = trial->recipe;
    trial_set_contexts(trial, recipe->contexts);
    write_rows(trial);
    trial->matrices[TABLE] = embedding_table(trial);
    trial->matrices[IDENTITY] = trial_identity_matrix(trial, VOCABULARY);
    int rows = trial->row_count + STEP_MAX_GENERATED_RUN * trial->sequence_count;
    for (int i = 0; i < VECTOR_COUNT; i++) {
        trial->vectors[i] = trial_vector(trial, rows * VOCABULARY, i == ONES, 0.0F);
    }
    trial->outputs[0] = (TrialRows){"embeddings", VOCABULARY, .float32 = true};
    if (!recipe->has_block) {
        trial->outputs[1] = (TrialRows){"following embeddings", VOCABULARY, .float32 = true};
    }
    trial->state_sizes = state_sizes;
    trial->run = run;
    trial->fixed_run = CONTEXTS_BLOCK_ROWS;
    trial->has_outcomes = true;
    trial->tolerance = (Tolerance){.float32 = 1e-6, .rounded = 1e-6};
}

const Suite pass_suite = {describe, build};
