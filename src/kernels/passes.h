/* How a drafter's passes follow from the model's step, for every back end. The work is by sequence,
 * and none reads what another writes, so a GPU gives each a thread. The size of a pass depends on
 * the model's step alone, so the host knows it beforehand. */
#pragma once

#include <math.h>

#include "kernels/draft_ops.h"

enum {
    PASS_NOT_DRAWING = -1,
};

/* A pass op, and its place among its program's. */
typedef struct {
    PassOp op;
    int draft; /* which one a PASS_ONE draws, from 0; otherwise 0 */
    bool follows_block;
} PassTurn;

/* What a PASS_ONE carries, from the pass that holds it. */
typedef struct {
    int row;
    int sample;
} PassSource;

/* How far one of the model's sequences has got with its drafts. */
typedef struct {
    int anchor_sample; /* among the model's */
    int32_t token;     /* the anchor, and then the latest draft */
    PassSource source;
    int drawing; /* its row in the pass in hand, if that draws a draft */
} PassCursor;

typedef struct {
    const Step *model;
    const StepOutcome *model_outcomes;
    Step *step; /* the pass in hand, laid out for the limits */
    StepOutcome *outcomes;
    PassSource *sources; /* one for each row of a PASS_ONE */
    PassCursor *cursors; /* these two have one for each of the model's sequences */
    StepDrafts *drafts;
} Passes;

/* ---- What has been sampled ---- */

/* The first sample of this row or a later one. Samples are in the order of their rows. */
SHARED_INLINE int pass_find_sample(const Step *step, int row)
{
    int low = 0;
    int high = step->counts.samples;
    while (low < high) {
        int middle = (low + high) / 2;
        if (step_samples(step)[middle].row < row) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

/* Where a row's token in PASS_FOLLOW is. */
SHARED_INLINE const int32_t *pass_following_token(const Step *model, const StepOutcome *outcomes,
                                                  int row)
{
    int sample = pass_find_sample(model, row);
    if (sample < model->counts.samples && step_samples(model)[sample].row == row) {
        return &outcomes[sample].chosen.token;
    }
    return step_row_is_last(model, row) ? &step_row_sequence(model, row)->next_token
                                        : &step_rows(model)[row + 1].token;
}

SHARED_INLINE void pass_find_anchor(const Passes *passes, int index)
{
    const Step *model = passes->model;
    const StepRow *rows = step_rows(model);
    int sample = pass_find_sample(model, step_sequences(model)[index].first_row);
    int row = step_samples(model)[sample].row;
    while (!step_row_is_last(model, row) &&
           rows[row + 1].token == passes->model_outcomes[sample].chosen.token) {
        row++;
        sample++;
    }
    PassCursor cursor = {
        sample, passes->model_outcomes[sample].chosen.token, {row, sample}, PASS_NOT_DRAWING};
    StepDrafts drafts = {.position = rows[row].position + 2};
    passes->cursors[index] = cursor;
    passes->drafts[index] = drafts;
}

SHARED_INLINE void pass_collect_draft(const Passes *passes, Rows confidences, int index)
{
    PassCursor *cursor = &passes->cursors[index];
    StepDrafts *drafts = &passes->drafts[index];
    if (cursor->drawing == PASS_NOT_DRAWING) {
        return;
    }
    drafts->is_rated = confidences.data != NULL;
    if (drafts->is_rated) {
        float logit = ((const float *)confidences.data)[cursor->drawing * confidences.width];
        drafts->confidences[drafts->count] = 1 / (1 + expf(-logit));
    }
    cursor->token = passes->outcomes[cursor->drawing].chosen.token;
    drafts->tokens[drafts->count++] = cursor->token;
    cursor->drawing = PASS_NOT_DRAWING;
}

/* ---- The size of a pass ---- */

/* The first pass that has samples. It finds the anchors, and takes the model's pages and biases. */
SHARED_INLINE bool pass_opens_drafts(const PassTurn *turn)
{
    return turn->op.kind == PASS_BLOCK ||
           (turn->op.kind == PASS_ONE && turn->draft == 0 && !turn->follows_block);
}

/* Of what the model's sequences before `end` put into the pass. PASS_END counts as the first
 * draft's does. */
SHARED_INLINE StepCounts pass_counts(const Step *model, const PassTurn *turn, int end)
{
    StepCounts counts = {.pages = model->counts.pages, .biases = model->counts.biases};
    bool is_block = turn->op.kind == PASS_BLOCK;
    for (int i = 0; i < end; i++) {
        int drafts = step_sequences(model)[i].drafts;
        if (drafts > turn->draft) {
            counts.sequences++;
            counts.samples += is_block ? drafts : 1;
            counts.rows += is_block ? drafts + !turn->op.anchor_drafts : 1;
        }
    }
    counts.generated_rows = counts.rows;
    return counts;
}

/* ---- Writing a pass. `at` counts what the earlier sequences put there ---- */

SHARED_INLINE void pass_write_run(const Passes *passes, int index, StepCounts at, Extent positions,
                                  int32_t other_token)
{
    StepSequence run = step_sequences(passes->model)[index];
    StepRow first = step_rows(passes->model)[run.first_row];
    if (positions.first / INDEX_GROUP * INDEX_GROUP >= first.position) {
        run.group_drift = first.drift;
    }
    run.first_row = at.rows;
    run.row_count = positions.count;
    step_sequences(passes->step)[at.sequences] = run;
    for (int i = 0; i < positions.count; i++) {
        int32_t token = i == 0 ? passes->cursors[index].token : other_token;
        StepRow row = {token, positions.first + i, at.sequences, 0, first.drift};
        step_rows(passes->step)[at.rows + i] = row;
    }
}

SHARED_INLINE StepSample pass_sample(const Passes *passes, int index, int row, int lead)
{
    StepSample sample = step_samples(passes->model)[passes->cursors[index].anchor_sample];
    sample.row = row;
    sample.lead = lead;
    sample.prompt_length -= lead;
    sample.mask = 0;
    sample.top_logprobs = STEP_NO_LOGPROBS;
    return sample;
}

SHARED_INLINE void pass_write_block(const Passes *passes, const PassOp *op, int index,
                                    StepCounts at)
{
    int drafts = step_sequences(passes->model)[index].drafts;
    int unused = !op->anchor_drafts;
    Extent positions = {passes->drafts[index].position - 1, unused + drafts};
    pass_write_run(passes, index, at, positions, op->mask_token);
    PassSource first = {at.rows + unused, at.samples};
    for (int i = 0; i < drafts; i++) {
        step_samples(passes->step)[first.sample + i] =
            pass_sample(passes, index, first.row + i, -unused);
    }
    passes->cursors[index].source = first;
}

SHARED_INLINE void pass_write_one(const Passes *passes, const PassTurn *turn, int index,
                                  StepCounts at)
{
    int lead = !turn->follows_block;
    Extent positions = {passes->drafts[index].position + turn->draft - 1 - lead, 1};
    pass_write_run(passes, index, at, positions, 0);
    step_samples(passes->step)[at.samples] = pass_sample(passes, index, at.rows, lead);

    PassCursor *cursor = &passes->cursors[index];
    passes->sources[at.rows] = cursor->source;
    cursor->source.row = turn->follows_block ? cursor->source.row + 1 : at.rows;
    cursor->source.sample = turn->follows_block ? cursor->source.sample + 1 : at.samples;
    cursor->drawing = at.rows;
}

/* All that one of the model's sequences has to do in a pass other than PASS_FOLLOW. */
SHARED_INLINE void pass_advance(const Passes *passes, const PassTurn *turn, int index)
{
    int drafts = step_sequences(passes->model)[index].drafts;
    if (drafts == 0) {
        return;
    }
    if (pass_opens_drafts(turn)) {
        pass_find_anchor(passes, index);
    }
    pass_collect_draft(passes, turn->op.confidences, index);
    if (turn->op.kind == PASS_BLOCK) {
        pass_write_block(passes, &turn->op, index, pass_counts(passes->model, turn, index));
    } else if (turn->op.kind == PASS_ONE && drafts > turn->draft) {
        pass_write_one(passes, turn, index, pass_counts(passes->model, turn, index));
    }
}

/* The turn of a program's next pass op. Before the first, `last` is zeroed. */
SHARED_INLINE PassTurn pass_next_turn(const PassTurn *last, const PassOp *op)
{
    bool goes_on = op->kind == PASS_ONE && last->op.kind == PASS_ONE;
    PassTurn turn = {*op, goes_on ? last->draft + 1 : 0,
                     last->follows_block || last->op.kind == PASS_BLOCK};
    return turn;
}
