#include "tools/check/schedule.h"

#include <stdlib.h>

#include "tools/check/steps.h"

enum {
    SPARE_PAGES = 3,
    STAGGER_STEPS = 3,
    DRAFT_BEFORE_PROMPT_ODDS = 4,
};

/* The longest run of each row type. */
static const struct {
    int prompt;
    int generated;
} longest_runs[] = {
    [GROUPING_BATCHED] = {20 * PAGE_TOKENS, STEP_MAX_GENERATED_RUN},
    [GROUPING_ALONE] = {PAGE_TOKENS, 1},
    [GROUPING_STAGGERED] = {3 * PAGE_TOKENS, 3},
    [GROUPING_DRAFTED] = {3 * PAGE_TOKENS, STEP_MAX_GENERATED_RUN},
    [GROUPING_MOVED] = {3 * PAGE_TOKENS, STEP_MAX_GENERATED_RUN},
    [GROUPING_PIPELINED] = {PAGE_TOKENS, 3},
    [GROUPING_UNSKIPPED] = {PAGE_TOKENS, STEP_MAX_GENERATED_RUN},
};

static bool has_rows_left(const Cursor *cursor)
{
    return cursor->position < cursor->sequence->length;
}

static bool in_prompt(const Scheduling *scheduling, const Cursor *cursor)
{
    return has_rows_left(cursor) && !cursor_rows(scheduling, cursor)->generated;
}

static bool draws(const Trial *trial, const TrialRow *row)
{
    return row->sample != TRIAL_NO_SAMPLE && trial->samples[row->sample].target == STEP_NO_TARGET;
}

/* A row that draws a token ends its run, and a row that reads the slot starts one. */
static bool may_follow(const Scheduling *scheduling, const TrialRow *row)
{
    const TrialRow *before = row - 1;
    return row->generated == before->generated && !draws(scheduling->trial, before) &&
           row->token != STEP_TOKEN_IN_SLOT &&
           (scheduling->grouping != GROUPING_UNSKIPPED || row->skipped == before->skipped);
}

static void choose_run(const Scheduling *scheduling, Cursor *cursor)
{
    cursor->generated = !in_prompt(scheduling, cursor);
    int fixed = scheduling->trial->fixed_run;
    int of_prompt = fixed > 0 ? PAGE_TOKENS : longest_runs[scheduling->grouping].prompt;
    int of_answer = fixed > 0 ? fixed : longest_runs[scheduling->grouping].generated;
    int longest = cursor->generated ? of_answer : of_prompt - cursor->position % PAGE_TOKENS;
    longest = MIN(longest, cursor->sequence->length - cursor->position);
    cursor->kept = MIN(longest, 1);
    while (cursor->kept < longest &&
           may_follow(scheduling, cursor_rows(scheduling, cursor) + cursor->kept)) {
        cursor->kept++;
    }
}

/* Turns the chosen run into one of any length, of which any number of rows are kept. Now and then,
 * a run of which none are comes before prompt rows. */
static void draft_run(Scheduling *scheduling, Cursor *cursor)
{
    Random *random = &scheduling->random;
    bool may_cut = cursor->generated && scheduling->trial->fixed_run == 0;
    if (!may_cut && random_below(random, DRAFT_BEFORE_PROMPT_ODDS) != 0) {
        return;
    }
    int run = 1 + (int)random_below(random, STEP_MAX_GENERATED_RUN);
    int most_kept = may_cut ? (int)random_below(random, run + 1) : 0;
    cursor->generated = true;
    cursor->kept = MIN(cursor->kept, most_kept);
    if (cursor->kept == 0 ||
        !draws(scheduling->trial, cursor_rows(scheduling, cursor) + cursor->kept - 1)) {
        cursor->rejected = run - cursor->kept;
    }
}

/* Answers wait for the wave's prompts, so that they fill steps of their own. */
static void add_wave_step(Scheduling *scheduling, int wave)
{
    int count = scheduling->trial->sequence_count;
    bool prompts_left = false;
    for (int i = 0; i < count; i++) {
        const Cursor *cursor = &scheduling->cursors[i];
        prompts_left |= cursor->sequence->wave == wave && in_prompt(scheduling, cursor);
    }
    for (int i = 0; i < count; i++) {
        Cursor *cursor = &scheduling->cursors[i];
        bool waits = prompts_left && cursor->position > 0 && !in_prompt(scheduling, cursor);
        if (cursor->sequence->wave == wave && !waits) {
            choose_run(scheduling, cursor);
        }
    }
    steps_add(scheduling);
}

static void group_batched(Scheduling *scheduling)
{
    for (int i = 0; i < scheduling->trial->sequence_count; i++) {
        while (has_rows_left(&scheduling->cursors[i])) {
            add_wave_step(scheduling, scheduling->cursors[i].sequence->wave);
        }
    }
}

/* Each sequence finds what the one before it left in the slot and in the pages. */
static void group_alone(Scheduling *scheduling)
{
    for (int i = 0; i < scheduling->trial->sequence_count; i++) {
        Cursor *cursor = &scheduling->cursors[i];
        cursor->slot = scheduling->cursors[0].slot;
        cursor->pages = scheduling->cursors[0].pages;
        while (has_rows_left(cursor)) {
            choose_run(scheduling, cursor);
            steps_add(scheduling);
        }
    }
}

static void group_staggered(Scheduling *scheduling)
{
    bool moves = scheduling->grouping == GROUPING_MOVED;
    bool drafts = moves || scheduling->grouping == GROUPING_DRAFTED;
    scheduling->backwards = true;
    bool added = true;
    for (int step = 0; added || step < STAGGER_STEPS; step++) {
        for (int i = 0; i < scheduling->trial->sequence_count; i++) {
            Cursor *cursor = &scheduling->cursors[i];
            if (step < i % STAGGER_STEPS || !has_rows_left(cursor)) {
                continue;
            }
            choose_run(scheduling, cursor);
            if (drafts) {
                draft_run(scheduling, cursor);
            }
            /* Drawn in any case, so that moves are all that sets these groupings apart. */
            bool heads = random_below(&scheduling->random, 2) == 0;
            cursor->moves = moves && heads && cursor->position > 0;
        }
        added = steps_add(scheduling);
    }
}

/* With room for rows that are not kept. */
static int table_pages(const TrialSequence *sequence)
{
    return DIVIDE_UP(sequence->length + STEP_MAX_GENERATED_RUN, PAGE_TOKENS);
}

static int32_t *shuffle_pages(Scheduling *scheduling)
{
    Schedule *schedule = &scheduling->schedule;
    int32_t *pages = arena_new(&schedule->arena, schedule->page_count, sizeof *pages);
    Random random = {0};
    for (int page = 0; page < schedule->page_count; page++) {
        uint32_t place = random_below(&random, page + 1);
        pages[page] = pages[place];
        pages[place] = page;
    }
    return pages;
}

/* Gives each sequence a slot and its pages. */
static void place_sequences(Scheduling *scheduling)
{
    const Trial *trial = scheduling->trial;
    Schedule *schedule = &scheduling->schedule;
    int count = trial->sequence_count;
    int moving_pages = scheduling->grouping == GROUPING_MOVED ? 1 + scheduling->snapshot_pages : 0;
    schedule->limits.sequences = count + 1;
    schedule->page_count = SPARE_PAGES;
    for (int i = 0; i < count; i++) {
        schedule->page_count += table_pages(&trial->sequences[i]) + moving_pages;
    }
    schedule->page_uses = arena_new(&schedule->arena, schedule->page_count, sizeof(Use));
    schedule->slot_uses = arena_new(&schedule->arena, schedule->limits.sequences, sizeof(Use));

    scheduling->cursors = arena_new(&schedule->arena, count, sizeof(Cursor));
    int32_t *pages = shuffle_pages(scheduling);
    for (int i = 0; i < count; i++) {
        int32_t *after_table = pages + table_pages(&trial->sequences[i]);
        scheduling->cursors[i] = (Cursor){
            .sequence = &trial->sequences[i],
            .pages = pages,
            .spare_page = after_table,
            .snapshot = after_table + 1,
            .slot = count - i,
        };
        pages = after_table + moving_pages;
    }
}

Schedule schedule_make(const Trial *trial, Grouping grouping, int snapshot_pages)
{
    Scheduling scheduling = {
        .trial = trial,
        .grouping = grouping,
        .snapshot_pages = snapshot_pages,
        .random.seed = trial->random.seed + 1,
    };
    place_sequences(&scheduling);
    if (grouping == GROUPING_BATCHED) {
        group_batched(&scheduling);
    } else if (grouping == GROUPING_ALONE || grouping == GROUPING_UNSKIPPED) {
        group_alone(&scheduling);
    } else {
        group_staggered(&scheduling);
    }
    return scheduling.schedule;
}

void schedule_free(Schedule *schedule)
{
    free(schedule->steps);
    arena_free(&schedule->arena);
}
