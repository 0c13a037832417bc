/* Where a sequence saves checkpoints, where it resumes, and what that says about the checkpoints of
 * earlier turns. cache/tiers.h does the bookkeeping, and docs/cache.md gives the rules.
 *
 * With the cache disabled, these do nothing and find nothing. */
#pragma once

#include "engine/sequence.h"

/* ---- Before it runs ---- */

/* Where a sequence could start. It is valid until pages are taken or released. */
typedef struct {
    CachedPage *checkpoint; /* NULL is afresh */
    bool is_in_ram;
} Origin;

static inline int origin_rows(Origin origin)
{
    return origin.checkpoint ? origin.checkpoint->end : 0;
}

/* For a sequence that has just arrived: asks the older ones that have the most in common with it to
 * save where they part from it. Of a long queue it looks only at the end. */
void checkpoints_note_arrival(const Tiers *tiers, const Sequence *sequence,
                              const SequenceList *running, const SequenceList *waiting);

/* The longest in RAM, or in the pool too. */
Origin checkpoints_find(const Tiers *tiers, const Sequence *sequence, bool in_pool_too);

/* Makes what the head of the queue waits with the last to be evicted. */
void checkpoints_keep_awaited(Tiers *tiers, const SequenceList *waiting);

/* Likewise on the disk, for one of them at a time. */
void checkpoints_remind_disk(Tiers *tiers, const SequenceList *waiting);

/* As cache_resume_cost(). */
int checkpoints_origin_cost(const Tiers *tiers, Origin origin);

/* Whether `reader`, which runs, is on its way to a checkpoint that suits the waiting sequence
 * better than `found`. */
bool checkpoints_worth_waiting(const Tiers *tiers, const Sequence *sequence, Origin found,
                               const Sequence *reader);

/* As tiers_consult_disk(). If it returns true, `found` is still valid. */
bool checkpoints_consult_disk(Tiers *tiers, Sequence *sequence, Origin found);

/* Starts a sequence that has a slot and no pages yet. */
void checkpoints_start(Tiers *tiers, Sequence *sequence, Origin origin);

/* ---- While it runs ---- */

/* Where its next run of prompt rows must end for a snapshot, or `limit` if that is less. */
int checkpoints_next_cut(const Sequence *sequence, int limit);

/* After a step with prompt rows of it has been written. These two take at most `spare_pages`. If
 * that is too few and RAM would take the snapshot off the pool, they defer it. */
void checkpoints_save_prompt(Tiers *tiers, Sequence *sequence, int spare_pages);

/* When its answer has come to its own end, just before it gives up its slot and pages. */
void checkpoints_save_response(Tiers *tiers, Sequence *sequence, int spare_pages);

/* False if it still waits for spare pages. Once none are coming it takes any, or is given up. */
bool checkpoints_save_deferred(Tiers *tiers, Sequence *sequence, int spare_pages);

/* Just before a preemption. */
void checkpoints_save_progress(Tiers *tiers, Sequence *sequence);
