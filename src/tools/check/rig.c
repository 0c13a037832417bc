#include "tools/check/rig.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "tools/check/strays.h"

enum {
    PIECE_ROWS = 3 * MATRIX_ROW_UNIT,
    MOST_PIECES = 16, /* of a part; a large one has larger pieces */
    PAGE_UNIT = 256,
};

/* Weights */

static bool write_matrix(Device *device, Matrix *matrix, const TrialMatrix *source, Error *error)
{
    const MatrixShape *shape = &source->shape;
    for (int i = 0; i < shape->experts * shape->part_count; i++) {
        const StoredRows *part = &source->parts[i];
        int piece_rows = PIECE_ROWS * DIVIDE_UP(part->rows, PIECE_ROWS * MOST_PIECES);
        for (int row = 0; row < part->rows; row += piece_rows) {
            MatrixPiece piece = {i / shape->part_count, i % shape->part_count, row,
                                 stored_rows_slice(part, row, MIN(piece_rows, part->rows - row))};
            if (!device->methods->matrix_write(device, matrix, &piece, error)) {
                return false;
            }
        }
    }
    return true;
}

bool rig_open(Rig *rig, Device *device, const Trial *trial, Error *error)
{
    *rig = (Rig){.device = device, .operands.trial = trial};
    for (int i = 0; i < TRIAL_MAX_MATRICES; i++) {
        const TrialMatrix *source = &trial->matrices[i];
        if (source->parts) {
            Matrix *matrix = device->methods->matrix_create(device, &source->shape, error);
            rig->operands.matrices[i] = matrix;
            if (!matrix || !write_matrix(device, matrix, source, error)) {
                return false;
            }
        }
    }
    for (int i = 0; i < TRIAL_MAX_VECTORS; i++) {
        TrialVector source = trial->vectors[i];
        if (source.values) {
            size_t bytes = source.count * sizeof(float);
            float *vector = device->methods->allocate(device, bytes, error);
            rig->operands.vectors[i] = vector;
            if (!vector || !device->methods->upload(device, vector, source.values, bytes, error)) {
                return false;
            }
        }
    }
    return true;
}

void rig_close(Rig *rig)
{
    for (int i = 0; rig->device && i < TRIAL_MAX_MATRICES; i++) {
        rig->device->methods->matrix_destroy(rig->device, rig->operands.matrices[i]);
    }
    for (int i = 0; rig->device && i < TRIAL_MAX_VECTORS; i++) {
        rig->device->methods->release(rig->device, rig->operands.vectors[i]);
    }
    *rig = (Rig){0};
}

/* Setting up a run */

typedef struct {
    Device *device;
    const Trial *trial;
    Schedule schedule;
    Operands operands;
    Transfer transfers[2 * TRIAL_MAX_ROWS]; /* the outputs first */
    int transfer_count;
    Pool pages;
    Pool slots;
    bool skipping; /* the reference is in a step of skipped rows */
    Results *results;
    Error *error;
} Run;

static void lay_out_state(Run *run)
{
    StateSizes sizes = {0};
    if (run->trial->state_sizes) {
        sizes = run->trial->state_sizes(run->trial, run->device);
    }
    run->pages = pool_layout("page", sizes.page);
    run->slots = pool_layout("slot", sizes.slot);
    if (run->pages.stride == 0) {
        /* For snapshots alone: they take two pages and a half. */
        run->pages.stride = ROUND_UP(run->slots.stride * 2 / 5, PAGE_UNIT);
    }
}

static bool open_state(Run *run)
{
    Pool *pages = &run->pages;
    Pool *slots = &run->slots;
    if (!pool_allocate(pages, run->device, run->schedule.page_count, run->error) ||
        !pool_allocate(slots, run->device, run->schedule.limits.sequences, run->error)) {
        return false;
    }
    for (int i = 0; i < TRIAL_MAX_SHARES; i++) {
        if (pages->sizes[i] > 0) {
            run->operands.logs[i] = (PagedLog){pages->memory + pages->starts[i], pages->stride};
        }
        if (slots->sizes[i] > 0) {
            run->operands.states[i] = (SlotState){slots->memory + slots->starts[i], slots->stride};
        }
    }
    return true;
}

static bool open_transfers(Run *run, bool outputs)
{
    const TrialRows *sources = outputs ? run->trial->outputs : run->trial->inputs;
    Rows *rows = outputs ? run->operands.outputs : run->operands.inputs;
    for (int i = 0; i < TRIAL_MAX_ROWS && sources[i].width > 0; i++) {
        Transfer *transfer = &run->transfers[run->transfer_count++];
        *transfer = (Transfer){.device = run->device, .source = &sources[i], .is_output = outputs};
        if (!transfer_open(transfer, run->schedule.limits, run->error)) {
            return false;
        }
        rows[i] = transfer->rows;
    }
    return true;
}

static void close_run(Run *run)
{
    run->device->methods->release(run->device, run->pages.memory);
    run->device->methods->release(run->device, run->slots.memory);
    for (int i = 0; i < run->transfer_count; i++) {
        transfer_close(&run->transfers[i]);
    }
    schedule_free(&run->schedule);
}

/* Only the reference skips rows, and it records nothing, so its program may change. */
static void run_program(Device *device, const void *context)
{
    const Run *run = context;
    if (run->pages.memory) {
        CopyOp copy = {run->pages.memory, run->pages.stride, run->slots.memory, run->slots.stride};
        device->ops->copy(device, &copy);
    }
    (run->skipping ? run->trial->run_skipped : run->trial->run)(device, &run->operands);
}

/* Running steps */

/* It follows from the seed, and allows a half, a quarter, down to a 256th of the tokens. */
static void draw_mask(uint32_t *mask, int words, uint64_t seed)
{
    Random random = {.seed = seed};
    int halvings = 1 + (int)random_below(&random, 8);
    for (int word = 0; word < words; word++) {
        mask[word] = UINT32_MAX;
        for (int i = 0; i < halvings; i++) {
            mask[word] &= (uint32_t)random_next(&random);
        }
    }
    mask[0] |= 1U << random_below(&random, 16);
}

/* For the oldest step that has not been waited for. */
static void post_masks(Device *device, const Step *step)
{
    for (int i = 0; i < step->counts.samples; i++) {
        const StepSample *sample = &step_samples(step)[i];
        if (sample->mask > 0) {
            draw_mask(device_mask(device, sample->mask), device->mask_words, sample->seed);
        }
    }
    if (step->counts.masks > 0) {
        device->methods->post_masks(device);
    }
}

/* A device that runs ahead gets a step's masks as late as it can, and any other before the step. */
static bool submit_step(Run *run, const Step *step)
{
    if (run->device->steps_in_flight == 1) {
        post_masks(run->device, step);
    }
    return run->device->methods->submit(run->device, step, run->error);
}

static bool await_step(Run *run, const ScheduledStep *step)
{
    if (run->device->steps_in_flight > 1) {
        post_masks(run->device, step->step);
    }
    StepResult result;
    if (!run->device->methods->wait(run->device, &result, run->error)) {
        return false;
    }
    run->results->routed_experts += result.routed_experts;
    for (int i = 0; run->trial->has_outcomes && i < step->step->counts.samples; i++) {
        run->results->outcomes[step->samples[i].number] = result.outcomes[i];
        int sequence = step_rows(step->step)[step_samples(step->step)[i].row].sequence;
        if (step_sequences(step->step)[sequence].drafts > 0) {
            run->results->drafts[step->samples[i].number] = result.drafts[sequence];
        }
    }
    return true;
}

/* A prelude stays in flight while the step is submitted, if the device allows that. */
static bool compute_step(Run *run, const ScheduledStep *step)
{
    Device *device = run->device;
    const DeviceMethods *methods = device->methods;
    bool together = step->prelude && device->steps_in_flight > 1;
    StepResult unused;
    if (step->prelude && (!methods->submit(device, step->prelude, run->error) ||
                          (!together && !methods->wait(device, &unused, run->error)))) {
        return false;
    }
    return submit_step(run, step->step) &&
           (!together || methods->wait(device, &unused, run->error)) && await_step(run, step);
}

static bool run_step(Run *run, int step_index)
{
    const ScheduledStep *step = &run->schedule.steps[step_index];
    run->skipping = step->skipped;
    if (step->skipped && !run->trial->run_skipped) {
        return true;
    }
    for (int i = 0; i < run->transfer_count; i++) {
        if (!transfer_send(&run->transfers[i], step, run->error)) {
            return false;
        }
    }
    double start = clock_seconds();
    if (!compute_step(run, step)) {
        return false;
    }
    run->results->seconds += clock_seconds() - start;
    for (int i = 0; !step->skipped && i < run->transfer_count; i++) {
        Transfer *transfer = &run->transfers[i];
        bool writable = transfer->is_output || run->trial->overwrites_input;
        if (!transfer_receive(transfer, step, writable, run->error)) {
            return false;
        }
        if (transfer->is_output) {
            transfer_keep(transfer, step, step_index, run->results->outputs[i]);
        }
    }
    return true;
}

/* A step that is smaller than the one before it may run beside rows that are left over. */
static bool run_watched_step(Run *run, int step_index)
{
    const ScheduledStep *step = &run->schedule.steps[step_index];
    if (step_index == 0 || step->step->counts.rows >= step[-1].step->counts.rows) {
        return run_step(run, step_index);
    }
    StrayWatch watch = {0};
    bool ok = strays_watch(&watch, run->device, &run->pages, &run->slots, run->error) &&
              run_step(run, step_index) && strays_verify(&watch, run->device, step, run->error);
    strays_free(&watch);
    return ok;
}

static bool run_one_by_one(Run *run)
{
    for (int i = 0; i < TRIAL_MAX_ROWS && run->trial->outputs[i].width > 0; i++) {
        size_t count = trial_count(run->trial, &run->trial->outputs[i]);
        run->results->outputs[i] = (ResultRows){
            .values = memory_new(count * run->trial->outputs[i].width, sizeof(float)),
            .places = memory_new(count, sizeof(Place)),
        };
    }
    for (int i = 0; i < (int)run->schedule.step_count; i++) {
        if (!run_watched_step(run, i)) {
            StepCounts counts = run->schedule.steps[i].step->counts;
            return error_prefix(run->error, "step %d (%d generated + %d prompt rows)", i,
                                counts.generated_rows, counts.rows - counts.generated_rows);
        }
    }
    return true;
}

/* No rows can be sent or read while a step is in flight, so the outcomes are all that is seen. */
static bool run_pipelined(Run *run)
{
    const Schedule *schedule = &run->schedule;
    size_t submitted = 0;
    for (size_t done = 0; done < schedule->step_count; done++) {
        for (; submitted < MIN(schedule->step_count, done + run->device->steps_in_flight);
             submitted++) {
            if (!submit_step(run, schedule->steps[submitted].step)) {
                return false;
            }
        }
        if (!await_step(run, &schedule->steps[done])) {
            return false;
        }
    }
    return true;
}

bool rig_run(const Rig *rig, Grouping grouping, Results *results, Error *error)
{
    Device *device = rig->device;
    const Trial *trial = rig->operands.trial;
    *results = (Results){
        .outcomes = memory_new(trial->sample_count, sizeof(StepOutcome)),
        .drafts = memory_new(trial->sample_count, sizeof(StepDrafts)),
    };
    Run run = {
        .device = device,
        .trial = trial,
        .operands = rig->operands,
        .results = results,
        .error = error,
    };
    lay_out_state(&run);
    int snapshot_pages =
        run.slots.stride > 0 ? (int)DIVIDE_UP(run.slots.stride, run.pages.stride) : 0;
    run.schedule = schedule_make(trial, grouping, snapshot_pages);
    Program program = {run_program, &run};
    bool ok = open_state(&run) && open_transfers(&run, true) && open_transfers(&run, false) &&
              device->methods->plan(device, program, run.schedule.limits, error) &&
              device->methods->prepare(device, error) &&
              (grouping == GROUPING_PIPELINED ? run_pipelined(&run) : run_one_by_one(&run)) &&
              pool_verify(&run.pages, device, run.schedule.page_uses, error) &&
              pool_verify(&run.slots, device, run.schedule.slot_uses, error);
    close_run(&run);
    return ok;
}

void results_free(Results *results)
{
    for (int i = 0; i < TRIAL_MAX_ROWS; i++) {
        free(results->outputs[i].values);
        free(results->outputs[i].places);
    }
    free(results->outcomes);
    free(results->drafts);
}
