#include "engine/plan.h"

#include <string.h>

Run run_describe(Sequence *sequence, int row_count)
{
    int end = sequence->planned + row_count;
    Run run = {
        .sequence = sequence,
        .position = sequence->planned,
        .row_count = row_count,
        .generated = chain_is_generated(&sequence->chain, sequence->planned),
        /* A replay samples and scores nothing until it is back where it was. */
        .samples_token = end == sequence->length + sequence->pending && end < sequence->max_length,
    };
    if (sequence->prompt_logprobs != STEP_NO_LOGPROBS) {
        run.first_score = sequence->next_score;
        run.score_count = MAX(0, MIN(end, sequence->prompt_length - 1) - sequence->next_score);
    }
    return run;
}

static int run_end(const Run *run)
{
    return run->position + run->row_count;
}

static int run_page_count(const Run *run)
{
    return DIVIDE_UP(run_reach(run), PAGE_TOKENS);
}

int run_accepted_drafts(const Run *run, const StepOutcome *outcomes)
{
    const int32_t *drafts = run->sequence->drafts.next.tokens;
    int count = 0;
    while (count < run->masked_drafts && outcomes[count].chosen.token == drafts[count]) {
        count++;
    }
    return count;
}

void plan_clear(Plan *plan)
{
    *plan = (Plan){.runs = plan->runs};
}

void plan_add(Plan *plan, Run run)
{
    Sequence *sequence = run.sequence;
    StepCounts *counts = &plan->counts;
    assert(run.row_count > 0 && run_page_count(&run) <= sequence->table.count);
    if (run.generated) {
        assert(counts->generated_rows == counts->rows);
        counts->generated_rows += run.row_count + run.checked_drafts;
        plan->context_tokens += run_end(&run);
        plan->checked_drafts += run.checked_drafts;
        plan->wanted_drafts += run.wanted_drafts;
    } else {
        plan->prompt_positions += (run.position + run.row_count / 2.0) * run.row_count;
    }
    if (run.samples_token && sequence->guide) {
        run.mask = counts->masks + 1;
        counts->masks += 1 + run.checked_drafts;
    }
    run.masked_drafts = run.checked_drafts;
    plan->runs[counts->sequences++] = run;
    counts->rows += run.row_count + run.checked_drafts;
    counts->samples += run_sample_count(&run);
    counts->pages += run_page_count(&run);
    if (run.samples_token) {
        counts->biases += sequence_biases(sequence, run_end(&run))->count;
    }

    sequence->planned += run.row_count;
    sequence->pending += run.samples_token;
    sequence->next_score += run.score_count;
    sequence->steps_in_flight++;
    sequence_set_state(sequence, run.generated ? STATE_DECODING : STATE_PREFILLING);
}

bool plan_holds(const Plan *plan, const Sequence *sequence)
{
    for (int i = 0; i < plan->counts.sequences; i++) {
        if (plan->runs[i].sequence == sequence) {
            return true;
        }
    }
    return false;
}

/* In these, `written` counts what the step holds so far. */
static void write_scores(const Run *run, Step *step, StepCounts *written)
{
    const Sequence *sequence = run->sequence;
    for (int i = 0; i < run->score_count; i++) {
        int position = run->first_score + i;
        step_samples(step)[written->samples++] = (StepSample){
            .row = written->rows + position - run->position,
            .target = sequence->tokens[position + 1],
            .top_logprobs = sequence->prompt_logprobs,
            .prompt_length = sequence->prompt_length,
            .top_p = 1.0F,
            .repetition_penalty = 1.0F,
        };
    }
}

static void write_token_samples(const Run *run, Step *step, StepCounts *written)
{
    const BiasList *biases = sequence_biases(run->sequence, run_end(run));
    assert(biases == sequence_biases(run->sequence, run_end(run) + run->checked_drafts));
    for (int i = 0; i <= run->checked_drafts; i++) {
        StepSample sample = run->sequence->sample;
        sample.row = written->rows + run->row_count - 1 + i;
        sample.mask = run->mask > 0 ? run->mask + i : 0;
        sample.first_bias = written->biases;
        sample.bias_count = biases->count;
        step_samples(step)[written->samples++] = sample;
    }
    memcpy(step_biases(step) + written->biases, biases->items, biases->count * sizeof(StepBias));
    written->biases += biases->count;
}

static int32_t token_of_row(const Run *run, int position)
{
    const Sequence *sequence = run->sequence;
    if (position >= run_end(run)) {
        return sequence->drafts.next.tokens[position - run_end(run)];
    }
    return position < sequence->length ? sequence->tokens[position] : STEP_TOKEN_IN_SLOT;
}

static void write_rows(const Run *run, Step *step, StepCounts *written)
{
    const Sequence *sequence = run->sequence;
    step_sequences(step)[written->sequences] = (StepSequence){
        .slot = sequence->slot,
        .first_row = written->rows,
        .row_count = run->row_count + run->checked_drafts,
        .first_page = written->pages,
        .next_token = sequence->tokens[MIN(run_end(run), sequence->length - 1)],
        .drafts = run->wanted_drafts,
    };
    for (int position = run->position; position < run_end(run) + run->checked_drafts; position++) {
        step_rows(step)[written->rows++] = (StepRow){
            .token = token_of_row(run, position),
            .position = position,
            .sequence = written->sequences,
        };
    }
    int page_count = run_page_count(run);
    memcpy(step_pages(step) + written->pages, sequence->table.pages, page_count * sizeof(int32_t));
    written->pages += page_count;
    written->sequences++;
}

static void place_among_images(const Run *run, int features, StepSequence *written, StepRow *rows)
{
    const SequenceImages *images = &run->sequence->images;
    for (int i = 0; i < written->row_count; i++) {
        sequence_images_place(images, features, &rows[written->first_row + i]);
    }
    StepRow group_start = {.position = run->position / INDEX_GROUP * INDEX_GROUP};
    sequence_images_place(images, features, &group_start);
    written->group_drift = group_start.drift;
}

void plan_write(const Plan *plan, const StepCopy *copies, int features, Step *step)
{
    *step = step_layout(plan->counts);
    step->piece = plan->tower.piece;
    if (plan->tower.pixels) {
        memcpy(step_pixels(step), plan->tower.pixels, plan->tower.pixel_bytes);
    }
    memcpy(step_copies(step), copies, plan->counts.copies * sizeof *copies);
    StepCounts written = {0};
    for (int i = 0; i < plan->counts.sequences; i++) {
        const Run *run = &plan->runs[i];
        write_scores(run, step, &written);
        if (run->samples_token) {
            write_token_samples(run, step, &written);
        }
        write_rows(run, step, &written);
        if (run->sequence->images.count > 0) {
            place_among_images(run, features, &step_sequences(step)[i], step_rows(step));
        }
    }
}

/* The step still draws for a sequence that has ended, and for drafts that no guide has passed. */
static void write_masks(Run *run, const Device *device)
{
    int written = 0;
    if (run->sequence) {
        Guide *guide = run->sequence->guide;
        guide->write_mask(guide, device_mask(device, run->mask));
        if (run->checked_drafts > 0) {
            run->masked_drafts =
                guide->foresee(guide, run->sequence->drafts.next.tokens, run->checked_drafts,
                               device_mask(device, run->mask + 1));
        }
        written = 1 + run->masked_drafts;
    }
    for (int i = written; i <= run->checked_drafts; i++) {
        memset(device_mask(device, run->mask + i), 0xFF, device->mask_words * sizeof(uint32_t));
    }
}

bool plan_write_masks(Plan *plan, const Device *device)
{
    for (int i = 0; plan->counts.masks > 0 && i < plan->counts.sequences; i++) {
        if (plan->runs[i].mask > 0) {
            write_masks(&plan->runs[i], device);
        }
    }
    return plan->counts.masks > 0;
}
