/* A drafter's passes in host memory. Each takes the place of the step that the ops see. */
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/host_device.h"
#include "kernels/host_drafts.h"
#include "kernels/passes.h"

struct HostPasses {
    Passes passes; /* it has no model's step until the first pass */
    PassTurn turn;
    StepOutcome *model_outcomes;
    int32_t routed_experts;
};

static HostPasses *passes_new(StepCounts limits)
{
    HostPasses *own = memory_new(1, sizeof *own);
    own->passes = (Passes){
        .step = memory_new(1, step_layout(limits).bytes),
        .outcomes = memory_new(limits.samples, sizeof(StepOutcome)),
        .sources = memory_new(limits.sequences, sizeof(PassSource)),
        .cursors = memory_new(limits.sequences, sizeof(PassCursor)),
        .drafts = memory_new(limits.sequences, sizeof(StepDrafts)),
    };
    return own;
}

void host_passes_free(HostPasses *own)
{
    if (own) {
        free(own->passes.step);
        free(own->passes.outcomes);
        free(own->passes.sources);
        free(own->passes.cursors);
        free(own->passes.drafts);
        free(own);
    }
}

const StepDrafts *host_passes_drafts(const HostPasses *own)
{
    return own ? own->passes.drafts : NULL;
}

static void write_follow(const Passes *passes)
{
    const Step *model = passes->model;
    memcpy(passes->step, model, model->bytes);
    for (int row = 0; row < model->counts.rows; row++) {
        step_rows(passes->step)[row].token =
            *pass_following_token(model, passes->model_outcomes, row);
    }
    passes->step->counts.samples = 0;
}

static void open_drafts(const Passes *passes, StepCounts limits)
{
    const Step *model = passes->model;
    Step *step = passes->step;
    *step = step_layout(limits);
    memcpy(step_pages(step), step_pages(model), model->counts.pages * sizeof(int32_t));
    memcpy(step_biases(step), step_biases(model), model->counts.biases * sizeof(StepBias));
}

static void carry_row(const Carry *carry, int from, int to)
{
    if (carry->to.data) {
        float *values = host_row(carry->to, to);
        memcpy(values, host_row(carry->from.rows, from), carry->to.width * sizeof *values);
        host_norm(values, carry->to.width, carry->from.norm);
    }
}

static void advance(const Passes *passes, const PassTurn *turn, StepCounts limits)
{
    int sequences = passes->model->counts.sequences;
    StepCounts counts = pass_counts(passes->model, turn, sequences);
    assert(counts.rows <= MIN(limits.generated_rows, limits.samples));
    if (pass_opens_drafts(turn)) {
        open_drafts(passes, limits);
    }
    passes->step->counts = counts;
    for (int i = 0; i < sequences; i++) {
        pass_advance(passes, turn, i);
    }
    for (int row = 0; turn->op.kind == PASS_ONE && row < counts.rows; row++) {
        carry_row(&turn->op.state, passes->sources[row].row, row);
        carry_row(&turn->op.logits, passes->sources[row].sample, row);
    }
}

static void leave_model(HostDevice *host, HostPasses *own)
{
    own->passes.model = host->step;
    own->passes.model_outcomes = host->outcomes;
    own->turn = (PassTurn){0};
    own->model_outcomes = host->outcomes;
    own->routed_experts = host->routed_experts;
    host->step = own->passes.step;
    host->outcomes = own->passes.outcomes;
}

static void return_to_model(HostDevice *host, HostPasses *own)
{
    host->step = own->passes.model;
    host->outcomes = own->model_outcomes;
    host->routed_experts = own->routed_experts;
    own->passes.model = NULL;
}

void host_pass(Device *device, const PassOp *op)
{
    HostDevice *host = host_device(device);
    if (!host->step) {
        host->passes = host->passes ? host->passes : passes_new(host->limits);
        return;
    }
    HostPasses *own = host->passes;
    if (!own->passes.model) {
        leave_model(host, own);
    }
    own->turn = pass_next_turn(&own->turn, op);
    if (op->kind == PASS_FOLLOW) {
        write_follow(&own->passes);
    } else {
        advance(&own->passes, &own->turn, host->limits);
    }
    if (op->kind == PASS_END) {
        return_to_model(host, own);
    }
    host->counts = host->step->counts;
}
