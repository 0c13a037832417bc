#include "engine/drafts.h"

enum {
    LONG_MATCH = 8,
    /* A drafter that has been wrong makes a draft again after so many steps, and so can recover.
     * All sequences take the same steps for that, as a pass costs about as much for one as for all.
     */
    PROBE_STEPS = 32,
    COSTLY_PROBE_STEPS = 128,
};

static int probe_steps(const Speculation *speculation)
{
    return speculation->has_costly_probes ? COSTLY_PROBE_STEPS : PROBE_STEPS;
}

/* Drafts are made by the drafter's record. So its confidences only say which are better or worse
 * than that: taken at their word, low ones would have drafts made for ever and never checked. */
static int best_count(const Drafts *drafts, int count, const float *confidences, double power)
{
    const Acceptance *record = &drafts->acceptance[drafts->kind];
    float chances[STEP_MAX_DRAFTS];
    for (int i = 0; i < count; i++) {
        chances[i] = confidences ? acceptance_correct(record, &drafts->promised, confidences[i])
                                 : acceptance_chance(record);
    }
    return odds_best_count(chances, count, power);
}

int drafts_worth_checking(const Drafts *drafts, const Speculation *speculation, int length,
                          double power)
{
    const StepDrafts *next = &drafts->next;
    if (next->position != length) {
        return 0;
    }
    if (speculation->is_pinned) {
        return next->count;
    }
    return best_count(drafts, next->count, next->is_rated ? next->confidences : NULL, power);
}

int drafts_worth_making(const Drafts *drafts, const Speculation *speculation, double power)
{
    if (speculation->source != DRAFTS_FROM_DEVICE) {
        return 0;
    }
    if (speculation->is_pinned) {
        return speculation->most;
    }
    int count = best_count(drafts, speculation->most, NULL, power);
    bool could_pay = power < 1;
    return MAX(count, could_pay && drafts->idle_steps >= probe_steps(speculation));
}

/* The draft after those that were checked is judged for nothing, by the last token. */
static void judge(Drafts *drafts, const DraftNews *news, int period)
{
    const StepDrafts *old = &drafts->next;
    drafts->idle_steps++;
    if (old->count == 0 || old->position != news->length - news->sampled) {
        return;
    }
    int judged = MIN(old->count, news->sampled);
    int right = judged - (old->tokens[judged - 1] != news->tokens[old->position + judged - 1]);
    acceptance_note(&drafts->acceptance[drafts->kind], right, judged);
    if (old->is_rated) {
        acceptance_note_promise(&drafts->promised, old->confidences, judged);
    }
    drafts->idle_steps = right < judged ? (int)(news->step % (uint64_t)period) : period;
}

void drafts_renew(Drafts *drafts, const Speculation *speculation, const DraftNews *news)
{
    judge(drafts, news, probe_steps(speculation));
    StepDrafts *next = &drafts->next;
    *next = news->made ? *news->made : (StepDrafts){.position = news->length};
    if (speculation->source == DRAFTS_FROM_REPEATS) {
        int matched =
            repeats_guess(&drafts->repeats, news->length, next->tokens, speculation->most);
        next->count = matched > 0 ? speculation->most : 0;
        drafts->kind = matched >= LONG_MATCH;
    }
}
