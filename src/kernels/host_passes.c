/* A drafter's passes. Each is written afresh from the model's step, with its pages and biases, and
 * takes its place as the step that the ops see. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/host_device.h"
#include "kernels/host_drafts.h"

enum {
    NOT_DRAWING = -1,
};

/* How far one of the model's sequences has got with its drafts. */
typedef struct {
    const StepSample *anchor_sample; /* NULL if it asks for no drafts */
    int32_t token;                   /* the anchor, and then the latest draft */
    int source_row;                  /* what the next PASS_ONE carries */
    int source_sample;
    int drawing; /* its row in the pass in hand, if that draws a draft */
} Cursor;

struct HostPasses {
    const Step *model_step; /* NULL until the first pass */
    StepOutcome *model_outcomes;
    int32_t routed_experts;
    bool had_block;

    Step *step;
    StepOutcome *outcomes;
    Cursor *cursors; /* these two have one for each of the model's sequences */
    StepDrafts *drafts;
};

static HostPasses *passes_new(StepCounts limits)
{
    HostPasses *passes = memory_new(1, sizeof *passes);
    passes->step = memory_new(1, step_layout(limits).bytes);
    passes->outcomes = memory_new(limits.samples, sizeof *passes->outcomes);
    passes->cursors = memory_new(limits.sequences, sizeof *passes->cursors);
    passes->drafts = memory_new(limits.sequences, sizeof *passes->drafts);
    return passes;
}

void host_passes_free(HostPasses *passes)
{
    if (passes) {
        free(passes->step);
        free(passes->outcomes);
        free(passes->cursors);
        free(passes->drafts);
        free(passes);
    }
}

const StepDrafts *host_passes_drafts(const HostPasses *passes)
{
    return passes ? passes->drafts : NULL;
}

/* ---- What has been sampled ---- */

static void find_anchors(HostPasses *passes)
{
    const Step *step = passes->model_step;
    for (int i = 0; i < step->counts.sequences; i++) {
        passes->cursors[i] = (Cursor){.drawing = NOT_DRAWING};
    }
    for (int i = 0; i < step->counts.samples; i++) {
        const StepSample *sample = &step_samples(step)[i];
        const StepRow *row = &step_rows(step)[sample->row];
        Cursor *cursor = &passes->cursors[row->sequence];
        bool is_right = !cursor->anchor_sample ||
                        (cursor->source_row + 1 == sample->row && cursor->token == row->token);
        if (is_right && step_row_sequence(step, sample->row)->drafts > 0) {
            cursor->anchor_sample = sample;
            cursor->token = passes->model_outcomes[i].chosen.token;
            cursor->source_row = sample->row;
            passes->drafts[row->sequence] = (StepDrafts){.position = row->position + 2};
        }
    }
}

static void collect_drafts(HostPasses *passes, Rows confidences)
{
    for (int i = 0; i < passes->model_step->counts.sequences; i++) {
        Cursor *cursor = &passes->cursors[i];
        StepDrafts *drafts = &passes->drafts[i];
        if (cursor->drawing == NOT_DRAWING) {
            continue;
        }
        drafts->is_rated = confidences.data != NULL;
        if (drafts->is_rated) {
            float logit = *host_row(confidences, cursor->drawing);
            drafts->confidences[drafts->count] = 1 / (1 + expf(-logit));
        }
        cursor->token = passes->outcomes[cursor->drawing].chosen.token;
        drafts->tokens[drafts->count++] = cursor->token;
        cursor->drawing = NOT_DRAWING;
    }
}

/* ---- Writing a pass ---- */

static void write_follow(HostPasses *passes)
{
    const Step *model = passes->model_step;
    Step *step = passes->step;
    memcpy(step, model, model->bytes);
    for (int row = 0; row < model->counts.rows; row++) {
        step_rows(step)[row].token = step_row_is_last(model, row)
                                         ? step_row_sequence(model, row)->next_token
                                         : step_rows(model)[row + 1].token;
    }
    for (int i = 0; i < model->counts.samples; i++) {
        step_rows(step)[step_samples(model)[i].row].token = passes->model_outcomes[i].chosen.token;
    }
    step->counts.samples = 0;
}

/* It has room for the most that a pass can hold, and no rows yet. */
static void start_pass(HostPasses *passes, StepCounts limits)
{
    const Step *model = passes->model_step;
    Step *step = passes->step;
    *step = step_layout(limits);
    step->counts = (StepCounts){.pages = model->counts.pages, .biases = model->counts.biases};
    memcpy(step_pages(step), step_pages(model), model->counts.pages * sizeof(int32_t));
    memcpy(step_biases(step), step_biases(model), model->counts.biases * sizeof(StepBias));
}

/* For the model's sequence `index`. Returns its first row, whose token is the cursor's. */
static int add_run(HostPasses *passes, int index, int position, int row_count, int32_t other_token)
{
    Step *step = passes->step;
    StepCounts *counts = &step->counts;
    StepSequence run = step_sequences(passes->model_step)[index];
    run.first_row = counts->rows;
    run.row_count = row_count;
    for (int i = 0; i < row_count; i++) {
        int32_t token = i == 0 ? passes->cursors[index].token : other_token;
        step_rows(step)[counts->rows++] = (StepRow){token, position + i, counts->sequences};
    }
    counts->generated_rows = counts->rows;
    step_sequences(step)[counts->sequences++] = run;
    return run.first_row;
}

static void add_sample(Step *step, const Cursor *cursor, int row, int lead)
{
    StepSample sample = *cursor->anchor_sample;
    sample.row = row;
    sample.lead = lead;
    sample.prompt_length -= lead;
    sample.mask = 0;
    sample.top_logprobs = STEP_NO_LOGPROBS;
    step_samples(step)[step->counts.samples++] = sample;
}

static void add_block(HostPasses *passes, const PassOp *op, int index)
{
    Cursor *cursor = &passes->cursors[index];
    int drafts = step_sequences(passes->model_step)[index].drafts;
    int unused = !op->anchor_drafts;
    int anchor_position = passes->drafts[index].position - 1;
    cursor->source_row =
        add_run(passes, index, anchor_position, unused + drafts, op->mask_token) + unused;
    cursor->source_sample = passes->step->counts.samples;
    for (int i = 0; i < drafts; i++) {
        add_sample(passes->step, cursor, cursor->source_row + i, -unused);
    }
}

static void carry_row(const Carry *carry, int from, int to)
{
    if (carry->to.data) {
        float *values = host_row(carry->to, to);
        memcpy(values, host_row(carry->from.rows, from), carry->to.width * sizeof *values);
        host_norm(values, carry->to.width, carry->from.norm);
    }
}

static void add_one(HostPasses *passes, const PassOp *op, int index)
{
    Cursor *cursor = &passes->cursors[index];
    const StepDrafts *drafts = &passes->drafts[index];
    if (drafts->count == step_sequences(passes->model_step)[index].drafts) {
        return;
    }
    int lead = !passes->had_block;
    int row = add_run(passes, index, drafts->position + drafts->count - 1 - lead, 1, 0);
    add_sample(passes->step, cursor, row, lead);
    carry_row(&op->state, cursor->source_row, row);
    carry_row(&op->logits, cursor->source_sample++, row);
    cursor->source_row = passes->had_block ? cursor->source_row + 1 : row;
    cursor->drawing = row;
}

/* ---- The op ---- */

static void leave_model(HostDevice *host, HostPasses *passes)
{
    passes->model_step = host->step;
    passes->model_outcomes = host->outcomes;
    passes->routed_experts = host->routed_experts;
    passes->had_block = false;
    host->outcomes = passes->outcomes;
    find_anchors(passes);
}

static void return_to_model(HostDevice *host, HostPasses *passes)
{
    host->step = passes->model_step;
    host->outcomes = passes->model_outcomes;
    host->routed_experts = passes->routed_experts;
    passes->model_step = NULL;
}

static void write_pass(HostPasses *passes, const PassOp *op, StepCounts limits)
{
    if (op->kind == PASS_FOLLOW) {
        write_follow(passes);
        return;
    }
    start_pass(passes, limits);
    for (int i = 0; i < passes->model_step->counts.sequences; i++) {
        if (passes->cursors[i].anchor_sample) {
            (op->kind == PASS_BLOCK ? add_block : add_one)(passes, op, i);
        }
    }
    assert(passes->step->counts.rows <= MIN(limits.generated_rows, limits.samples));
    passes->had_block |= op->kind == PASS_BLOCK;
}

void host_pass(Device *device, const PassOp *op)
{
    HostDevice *host = host_device(device);
    if (!host->step) {
        host->passes = host->passes ? host->passes : passes_new(host->limits);
        return;
    }
    HostPasses *passes = host->passes;
    if (!passes->model_step) {
        leave_model(host, passes);
    }
    collect_drafts(passes, op->confidences);
    if (op->kind == PASS_END) {
        return_to_model(host, passes);
    } else {
        write_pass(passes, op, host->limits);
        host->step = passes->step;
    }
    host->counts = host->step->counts;
}
