#include "tools/check/steps.h"

#include <stdlib.h>

#include "base/memory.h"

enum {
    SPARE_ROWS = 3,
};

/* Copies */

typedef struct {
    StepCopy *items; /* the saves first */
    int count;
    int saves;
} Copies;

static void copy_slot(Scheduling *scheduling, const Cursor *cursor, CopyKind kind, Copies *copies)
{
    for (int part = 0; part < scheduling->snapshot_pages; part++) {
        copies->items[copies->count++] = (StepCopy){
            .kind = kind, .page = cursor->snapshot[part], .slot = cursor->slot, .part = part};
        scheduling->schedule.page_uses[cursor->snapshot[part]] = USE_SNAPSHOT;
    }
}

static void copy_last_page(Cursor *cursor, Copies *copies)
{
    int32_t *last = &cursor->pages[cursor->position / PAGE_TOKENS];
    StepCopy copy = {.kind = COPY_PAGE, .page = *cursor->spare_page, .source = *last};
    copies->items[copies->count++] = copy;
    *last = copy.page;
    *cursor->spare_page = copy.source;
}

/* Each takes the slot that the one before it has just left, so every save must come first. With no
 * state in the slots they stay, since a snapshot does not hold a slot's token. */
static Copies move_sequences(Scheduling *scheduling)
{
    int count = scheduling->trial->sequence_count;
    size_t most = (size_t)count * (2 * scheduling->snapshot_pages + 1);
    Copies copies = {.items = memory_new(most, sizeof(StepCopy))};
    for (int i = 0; i < count; i++) {
        if (scheduling->cursors[i].moves) {
            copy_slot(scheduling, &scheduling->cursors[i], COPY_SAVE, &copies);
        }
    }
    copies.saves = copies.count;
    for (int i = 0; i < count; i++) {
        Cursor *cursor = &scheduling->cursors[i];
        if (cursor->moves && scheduling->snapshot_pages > 0) {
            int left = cursor->slot;
            cursor->slot = scheduling->free_slot;
            scheduling->free_slot = left;
            copy_slot(scheduling, cursor, COPY_RESTORE, &copies);
        }
        if (cursor->moves && cursor->position % PAGE_TOKENS != 0) {
            copy_last_page(cursor, &copies);
        }
    }
    return copies;
}

/* Rows */

static int drafts_after_run(const Scheduling *scheduling, const Cursor *cursor)
{
    return cursor->kept > 0 ? cursor_rows(scheduling, cursor)[cursor->kept - 1].drafts : 0;
}

/* The positions that the run's page table must hold. */
static int reach_of_run(const Scheduling *scheduling, const Cursor *cursor)
{
    int drafts = drafts_after_run(scheduling, cursor);
    return cursor->position + cursor->kept + cursor->rejected + (drafts > 0 ? drafts + 1 : 0);
}

static StepCounts count_runs(const Scheduling *scheduling)
{
    StepCounts counts = {0};
    for (int i = 0; i < scheduling->trial->sequence_count; i++) {
        const Cursor *cursor = &scheduling->cursors[i];
        int run = cursor->kept + cursor->rejected;
        if (run == 0) {
            continue;
        }
        counts.sequences++;
        counts.rows += run;
        counts.generated_rows += cursor->generated ? run : 0;
        counts.pages += DIVIDE_UP(reach_of_run(scheduling, cursor), PAGE_TOKENS);
        counts.positions = MAX(counts.positions, reach_of_run(scheduling, cursor));
        for (int row = 0; row < cursor->kept; row++) {
            int sample = cursor_rows(scheduling, cursor)[row].sample;
            if (sample != TRIAL_NO_SAMPLE) {
                counts.samples++;
                counts.masks += scheduling->trial->samples[sample].mask;
                counts.biases += scheduling->trial->samples[sample].bias_count;
            }
        }
    }
    return counts;
}

/* For the row that is being added. `filled` counts what the step holds so far. */
static void add_sample(const Trial *trial, int index, ScheduledStep *made, StepCounts *filled)
{
    StepSample sample = trial->samples[index];
    for (int i = 0; i < sample.bias_count; i++) {
        step_biases(made->step)[filled->biases + i] = trial->biases[sample.first_bias + i];
    }
    sample.row = filled->rows;
    sample.mask = sample.mask ? ++filled->masks : 0;
    sample.first_bias = filled->biases;
    filled->biases += sample.bias_count;
    made->samples[filled->samples] = (ScheduledRow){index, true};
    step_samples(made->step)[filled->samples++] = sample;
}

static Drift rejected_drift(const Scheduling *scheduling, const Cursor *cursor)
{
    return cursor->kept > 0 ? cursor_rows(scheduling, cursor)->drift : (Drift){0};
}

static void add_run(Scheduling *scheduling, const Cursor *cursor, ScheduledStep *made,
                    StepCounts *filled)
{
    const Trial *trial = scheduling->trial;
    int run = cursor->kept + cursor->rejected;
    bool goes_on = cursor->position + cursor->kept < cursor->sequence->length;
    step_sequences(made->step)[filled->sequences] = (StepSequence){
        .slot = cursor->slot,
        .first_row = filled->rows,
        .row_count = run,
        .first_page = filled->pages,
        .group_drift = cursor_rows(scheduling, cursor)[-(cursor->position % INDEX_GROUP)].drift,
        .next_token = goes_on ? MAX(cursor_rows(scheduling, cursor)[cursor->kept].token, 0) : 0,
        .drafts = drafts_after_run(scheduling, cursor),
    };
    scheduling->schedule.slot_uses[cursor->slot] = USE_STATE;
    for (int page = 0; page < DIVIDE_UP(reach_of_run(scheduling, cursor), PAGE_TOKENS); page++) {
        step_pages(made->step)[filled->pages++] = cursor->pages[page];
        scheduling->schedule.page_uses[cursor->pages[page]] = USE_STATE;
    }
    for (int i = 0; i < run; i++) {
        int position = cursor->position + i;
        bool kept = i < cursor->kept;
        int number = kept ? cursor->sequence->first_row + position
                          : (int)random_below(&scheduling->random, trial->row_count);
        TrialRow row = trial->rows[number];
        if (kept && row.sample != TRIAL_NO_SAMPLE) {
            add_sample(trial, row.sample, made, filled);
        }
        made->rows[filled->rows] = (ScheduledRow){number, kept};
        step_rows(made->step)[filled->rows++] = (StepRow){
            .token = kept ? row.token : MAX(row.token, 0),
            .position = position,
            .sequence = filled->sequences,
            .feature = cursor->generated ? 0 : row.feature,
            .drift = kept ? row.drift : rejected_drift(scheduling, cursor),
        };
    }
    made->skipped =
        scheduling->grouping == GROUPING_UNSKIPPED && cursor_rows(scheduling, cursor)->skipped;
    filled->sequences++;
}

static void add_runs(Scheduling *scheduling, ScheduledStep *made)
{
    int count = scheduling->trial->sequence_count;
    StepCounts filled = {0};
    for (int generated = 1; generated >= 0; generated--) {
        for (int i = 0; i < count; i++) {
            Cursor *cursor = &scheduling->cursors[scheduling->backwards ? count - 1 - i : i];
            if (cursor->kept + cursor->rejected > 0 && cursor->generated == generated) {
                add_run(scheduling, cursor, made, &filled);
                cursor->position += cursor->kept;
                cursor->kept = 0;
                cursor->rejected = 0;
                cursor->moves = false;
            }
        }
    }
}

/* Steps */

static void raise_limits(StepCounts *limits, StepCounts counts)
{
    limits->rows = MAX(limits->rows, counts.rows + SPARE_ROWS);
    limits->generated_rows = MAX(limits->generated_rows, counts.generated_rows + SPARE_ROWS);
    limits->samples = MAX(limits->samples, counts.samples + SPARE_ROWS);
    limits->pages = MAX(limits->pages, counts.pages + 1);
    limits->biases = MAX(limits->biases, counts.biases + 1);
    limits->masks = MAX(limits->masks, counts.masks);
    limits->copies = MAX(limits->copies, counts.copies);
    limits->positions = MAX(limits->positions, counts.positions);
}

/* A drafter's block is a step too. */
static void make_room_for_block(StepCounts *limits, const Step *step)
{
    int rows = 0;
    for (int i = 0; i < step->counts.sequences; i++) {
        int drafts = step_sequences(step)[i].drafts;
        rows += drafts > 0 ? drafts + 1 : 0;
    }
    raise_limits(limits, (StepCounts){.rows = rows, .generated_rows = rows, .samples = rows});
}

static Step *new_step(Schedule *schedule, StepCounts counts, const StepCopy *copies)
{
    raise_limits(&schedule->limits, counts);
    Step header = step_layout(counts);
    Step *step = arena_new(&schedule->arena, header.bytes, 1);
    *step = header;
    memcpy(step_copies(step), copies, counts.copies * sizeof *copies);
    return step;
}

bool steps_add(Scheduling *scheduling)
{
    Schedule *schedule = &scheduling->schedule;
    StepCounts counts = count_runs(scheduling);
    if (counts.rows == 0) {
        return false;
    }
    ScheduledStep made = {
        .rows = arena_new(&schedule->arena, counts.rows, sizeof(ScheduledRow)),
        .samples = arena_new(&schedule->arena, counts.samples, sizeof(ScheduledRow)),
    };
    Copies copies = move_sequences(scheduling);
    const int prelude_sizes[] = {0, copies.saves, copies.count};
    int early = prelude_sizes[schedule->step_count % COUNT_OF(prelude_sizes)];
    if (early > 0) {
        made.prelude = new_step(schedule, (StepCounts){.copies = early}, copies.items);
    }
    counts.copies = copies.count - early;
    made.step = new_step(schedule, counts, copies.items + early);
    free(copies.items);
    add_runs(scheduling, &made);
    make_room_for_block(&schedule->limits, made.step);

    schedule->steps = memory_grow(schedule->steps, &schedule->step_capacity,
                                  schedule->step_count + 1, sizeof made);
    schedule->steps[schedule->step_count++] = made;
    return true;
}
