#include "tools/check/compare.h"

#include <float.h>
#include <math.h>

enum {
    MAX_SHOWN_ROWS = 4,
    MAX_SHOWN_COLUMNS = 3,
    MAX_SHOWN_STEPS = 12,
};

/* Log-probabilities come from FP32 logits on every device, so they need no wide tolerance. */
#define LOGPROB_TOLERANCE 2e-5

static double difference(const Comparison *comparison, float got, float want, double unit)
{
    if (isnan(got) || isnan(want)) {
        return INFINITY;
    }
    if (float_to_bits(got) == float_to_bits(want)) {
        return 0.0;
    }
    double error = fabs((double)got - want) / unit;
    if (isnan(error)) {
        return INFINITY;
    }
    return comparison->tolerance > 0.0 ? error : fmax(error, DBL_MIN); /* -0 is not 0 */
}

/* Rows */

typedef struct {
    const float *got;
    const float *want;
    int width;
    double unit; /* the largest wanted element that is finite */
} RowPair;

static RowPair row_pair(const Comparison *comparison, int output, int row)
{
    const Trial *trial = comparison->trial;
    const TrialRows *rows = &trial->outputs[output];
    size_t start = (size_t)row * rows->width;
    RowPair pair = {
        .got = comparison->got->outputs[output].values + start,
        .want = comparison->want->outputs[output].values + start,
        .width = rows->width - rows->unused_columns,
        .unit = MAX(FLT_MIN, trial->tolerance.least_unit),
    };
    if (comparison->tolerance > 0.0 && !rows->by_sample && trial->rows[row].skipped) {
        pair.want = pair.got; /* which leaves the test for NaN */
    }
    return pair;
}

static bool has_nan(const float *values, int count)
{
    int found = 0;
    for (int i = 0; i < count; i++) {
        found |= isnan(values[i]);
    }
    return found;
}

/* Sets the pair's unit, unless the rows are equal. */
static double row_error(const Comparison *comparison, RowPair *pair)
{
    if (memcmp(pair->got, pair->want, pair->width * sizeof(float)) == 0) {
        return has_nan(pair->got, pair->width) ? INFINITY : 0.0;
    }
    for (int column = 0; column < pair->width; column++) {
        float size = fabsf(pair->want[column]);
        pair->unit = isinf(size) ? pair->unit : MAX(pair->unit, size);
    }
    double worst = 0.0;
    for (int column = 0; column < pair->width; column++) {
        double error = difference(comparison, pair->got[column], pair->want[column], pair->unit);
        worst = MAX(worst, error);
    }
    return worst;
}

static void show_place(Buffer *text, Place place)
{
    buffer_printf(text, "step %d (%dg+%dp)", place.step, place.counts.generated_rows,
                  place.counts.rows - place.counts.generated_rows);
}

static void show_row(const Comparison *comparison, Place place, RowPair pair)
{
    Buffer *text = comparison->details;
    buffer_append_text(text, "      ");
    show_place(text, place);
    buffer_printf(text, " row %d, position %d:", place.row, place.position);
    int wrong = 0;
    for (int column = 0; column < pair.width; column++) {
        double error = difference(comparison, pair.got[column], pair.want[column], pair.unit);
        if (error > comparison->tolerance && wrong++ < MAX_SHOWN_COLUMNS) {
            buffer_printf(text, " [%d] got %.7g, want %.7g;", column, pair.got[column],
                          pair.want[column]);
        }
    }
    buffer_printf(text, " %d of %d columns\n", wrong, pair.width);
}

/* Which steps go wrong tells which of a back end's kernels does. */
static double compare_rows(const Comparison *comparison, int output)
{
    int count = trial_count(comparison->trial, &comparison->trial->outputs[output]);
    double worst = 0.0;
    int wrong_rows = 0;
    int shown_steps[MAX_SHOWN_STEPS];
    int step_count = 0;
    Buffer steps = {0};
    for (int row = 0; row < count; row++) {
        RowPair pair = row_pair(comparison, output, row);
        double error = row_error(comparison, &pair);
        worst = MAX(worst, error);
        if (error <= comparison->tolerance) {
            continue;
        }
        Place place = comparison->got->outputs[output].places[row];
        if (wrong_rows++ < MAX_SHOWN_ROWS) {
            show_row(comparison, place, pair);
        }
        bool shown = false;
        for (int i = 0; i < step_count; i++) {
            shown |= shown_steps[i] == place.step;
        }
        if (!shown && step_count < MAX_SHOWN_STEPS) {
            shown_steps[step_count++] = place.step;
            buffer_append_text(&steps, ", ");
            show_place(&steps, place);
        }
    }
    if (wrong_rows > 0) {
        const char *name = comparison->trial->outputs[output].name;
        buffer_printf(comparison->details, "      %d of %d %s are wrong%s%s\n", wrong_rows, count,
                      name ? name : "rows", buffer_text(&steps),
                      step_count == MAX_SHOWN_STEPS ? ", ..." : "");
    }
    buffer_free(&steps);
    return worst;
}

/* Outcomes */

static double entry_error(const Comparison *comparison, TokenLogprob got, TokenLogprob want)
{
    if (got.token != want.token) {
        return INFINITY;
    }
    return difference(comparison, got.logprob, want.logprob, fmaxf(1.0F, fabsf(want.logprob)));
}

/* Describes the two outcomes in `text`. */
static double outcome_error(const Comparison *comparison, int sample, Buffer *text)
{
    const StepOutcome *got = &comparison->got->outcomes[sample];
    const StepOutcome *want = &comparison->want->outcomes[sample];
    buffer_printf(text, "token %d, want %d", got->chosen.token, want->chosen.token);
    if (comparison->trial->samples[sample].top_logprobs == STEP_NO_LOGPROBS) {
        return got->chosen.token == want->chosen.token ? 0.0 : INFINITY;
    }
    buffer_printf(text, "; logprob %.7g, want %.7g; rank %d, want %d; %d listed, want %d",
                  got->chosen.logprob, want->chosen.logprob, got->rank, want->rank, got->top_count,
                  want->top_count);
    if (got->rank != want->rank || got->top_count != want->top_count) {
        return INFINITY;
    }
    double worst = entry_error(comparison, got->chosen, want->chosen);
    for (int i = 0; i < want->top_count; i++) {
        double error = entry_error(comparison, got->top[i], want->top[i]);
        if (error > worst) {
            worst = error;
            buffer_printf(text, "; top[%d] %d at %.7g, want %d at %.7g", i, got->top[i].token,
                          got->top[i].logprob, want->top[i].token, want->top[i].logprob);
        }
    }
    return worst;
}

static double drafts_error(const Comparison *comparison, int sample, Buffer *text)
{
    const StepDrafts *got = &comparison->got->drafts[sample];
    const StepDrafts *want = &comparison->want->drafts[sample];
    if (got->position != want->position || got->count != want->count ||
        got->is_rated != want->is_rated) {
        buffer_printf(text, "; %d drafts at %d, want %d at %d", got->count, got->position,
                      want->count, want->position);
        return INFINITY;
    }
    double worst = 0.0;
    for (int i = 0; i < want->count; i++) {
        buffer_printf(text, "; draft %d at %.7g, want %d at %.7g", got->tokens[i],
                      got->confidences[i], want->tokens[i], want->confidences[i]);
        double error = difference(comparison, got->confidences[i], want->confidences[i], 1.0);
        worst = fmax(worst, got->tokens[i] == want->tokens[i] ? error : INFINITY);
    }
    return worst;
}

static double compare_outcomes(const Comparison *comparison)
{
    int count = comparison->trial->sample_count;
    double worst = 0.0;
    int wrong = 0;
    Buffer text = {0};
    for (int sample = 0; sample < count; sample++) {
        buffer_truncate(&text, 0);
        double error = outcome_error(comparison, sample, &text);
        error = fmax(error, drafts_error(comparison, sample, &text));
        if (error > fmin(comparison->tolerance, LOGPROB_TOLERANCE)) {
            error = INFINITY;
            if (wrong++ < MAX_SHOWN_ROWS) {
                buffer_printf(comparison->details, "      sample %d: %s\n", sample, text.data);
            }
        }
        worst = MAX(worst, error);
    }
    if (wrong > 0) {
        buffer_printf(comparison->details, "      %d of %d samples are wrong\n", wrong, count);
    }
    buffer_free(&text);
    return worst;
}

double compare_results(const Comparison *comparison)
{
    double worst = comparison->trial->has_outcomes ? compare_outcomes(comparison) : 0.0;
    for (int i = 0; i < TRIAL_MAX_ROWS && comparison->got->outputs[i].values; i++) {
        worst = fmax(worst, compare_rows(comparison, i));
    }
    return worst;
}
