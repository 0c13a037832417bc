/* The cases of the lookup op, in a model so small that it needs no inputs: two tables are asked,
 * and the second's row names the next token. So the sampled tokens show whether each lookup was
 * right, even while steps are in flight and no rows can be read. */
#include "tools/check/contexts.h"

enum {
    WIDE_ROWS = 0, /* FP32 */
    HIDDEN = 1,    /* the activation format */
    LOGITS = 2,
    VOCABULARY = MATRIX_COLUMN_UNIT,
    MAX_WIDTH = 2560,
    GIVEN_TOKEN_ODDS = 4, /* of a generated row; the others take the slot's */
};

#define WINNER 4.0F

typedef struct {
    int width;
    uint64_t seed;
} Table;

typedef struct {
    CheckSize size;
    Table wide;
    const Contexts *contexts;
} LookupCase;

static const Table hidden_table = {VOCABULARY, 1};

static const LookupCase cases[] = {
    {CHECK_SMALL, {64, 2}, &contexts_brief_turns},
    {CHECK_MEDIUM, {192, 3}, &contexts_turns},
    {CHECK_MEDIUM, {64, 4}, &contexts_crowd},
    {CHECK_HUGE, {MAX_WIDTH, 5}, &contexts_hundreds},
};

static bool describe(Trial *trial, int index)
{
    if (index >= (int)COUNT_OF(cases)) {
        return false;
    }
    const LookupCase *recipe = &cases[index];
    trial->recipe = recipe;
    trial->size = recipe->size;
    buffer_printf(&trial->name, "lookup rows of %d and %d, %s", recipe->wide.width,
                  hidden_table.width, recipe->contexts->name);
    return true;
}

/* Noise that every token of the history changes, with one element far above it. */
static void fill(const void *context, const LookupRequest *request)
{
    const Table *table = context;
    size_t row_bytes = format_value_bytes(request->output.format, table->width);
    for (int row = 0; row < request->count; row++) {
        Random random = {.seed = table->seed};
        for (int back = 0; back < LOOKUP_MAX_HISTORY; back++) {
            random.seed = random_at(random.seed, request->tokens[row][back]);
        }
        float values[MAX_WIDTH];
        for (int i = 0; i < table->width; i++) {
            values[i] = trial_round(random_signed(&random));
        }
        values[random_below(&random, table->width)] = WINNER;
        trial_encode_row((char *)request->output.data + row * row_bytes, values, request->output);
    }
}

static void run(Device *device, const void *context)
{
    const Operands *operands = context;
    const LookupCase *recipe = operands->trial->recipe;
    const Rows *outputs = operands->outputs;
    PagedLog tokens = operands->logs[0];
    LinearOp head = {
        .input.rows = outputs[HIDDEN],
        .matrix = operands->matrices[0],
        .output.rows = outputs[LOGITS],
        .samples_only = true,
    };
    device->ops->embed(device, &(EmbedOp){.tokens = tokens});
    device->ops->lookup(device, &(LookupOp){fill, &recipe->wide, tokens, outputs[WIDE_ROWS]});
    device->ops->lookup(device, &(LookupOp){fill, &hidden_table, tokens, outputs[HIDDEN]});
    device->ops->linear(device, &head);
    device->ops->sample(device, &(SampleOp){outputs[LOGITS], tokens});
}

static void write_sequence(Trial *trial, const TrialSequence *sequence)
{
    TrialRow *rows = &trial->rows[sequence->first_row];
    for (int position = 0; position < sequence->length; position++) {
        rows[position].token = (int32_t)random_below(&trial->random, VOCABULARY);
        if (position > 0 && rows[position].generated &&
            random_below(&trial->random, GIVEN_TOKEN_ODDS) != 0) {
            rows[position].token = STEP_TOKEN_IN_SLOT;
            rows[position - 1].sample = trial->sample_count;
            trial->samples[trial->sample_count++] = (StepSample){
                .target = STEP_NO_TARGET,
                .top_logprobs = STEP_NO_LOGPROBS,
                .top_p = 1.0F,
                .repetition_penalty = 1.0F,
            };
        }
    }
}

static void build(Trial *trial)
{
    const LookupCase *recipe = trial->recipe;
    trial_set_contexts(trial, recipe->contexts);
    trial->samples = arena_new(&trial->arena, trial->row_count, sizeof *trial->samples);
    for (int i = 0; i < trial->sequence_count; i++) {
        write_sequence(trial, &trial->sequences[i]);
    }
    trial->matrices[0] = trial_identity_matrix(trial, VOCABULARY);
    trial->outputs[WIDE_ROWS] =
        (TrialRows){"rows of the first table", recipe->wide.width, .float32 = true};
    trial->outputs[HIDDEN] = (TrialRows){"rows of the second table", .width = VOCABULARY};
    trial->outputs[LOGITS] =
        (TrialRows){"rows of logits", VOCABULARY, .float32 = true, .by_sample = true};
    trial->state_sizes = trial_token_log_sizes;
    trial->run = run;
    trial->has_outcomes = true;
    trial->tolerance = (Tolerance){.float32 = 1e-6, .rounded = 1e-6};
}

const Suite lookup_suite = {describe, build};
