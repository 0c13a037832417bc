#include "engine/checkpoints.h"

enum {
    /* Spaced checkpoints lie this many tokens before a prompt's end, then 4, 16, ... times that. */
    FIRST_SPACING = 512,
    SPACING_RATIO = 4,
    /* So that a long queue costs a step no more than a short one. */
    MAX_AWAITED = 256,
    MAX_NEIGHBOURS = 256,
};

static bool is_disabled(const Tiers *tiers)
{
    return tiers->device.options.disabled;
}

static bool takes_snapshots(const Tiers *tiers)
{
    return !is_disabled(tiers) && tiers->device.options.snapshot_pages > 0;
}

static CacheClient client_of(Sequence *sequence)
{
    return (CacheClient){&sequence->chain, &sequence->table, sequence->slot};
}

static CheckpointLabel label_of(const Sequence *sequence, CheckpointKind kind)
{
    return (CheckpointLabel){kind, sequence->number, sequence->previous_turn,
                             sequence->boundaries[BOUNDARY_LAST_USER]};
}

/* ---- Choosing the places ---- */

/* Rounds down to a page, and to before the prompt's last token, which must be computed for its
 * logits. */
static int place_for(const Sequence *sequence, int position)
{
    return MIN(position, sequence->prompt_length - 1) / PAGE_TOKENS * PAGE_TOKENS;
}

static int last_message_place(const Sequence *sequence)
{
    int boundary = sequence->boundaries[BOUNDARY_LAST_MESSAGE];
    return place_for(sequence, boundary ? boundary : sequence->prompt_length);
}

static void want_checkpoint(Sequence *sequence, int position, CheckpointKind kind)
{
    int pages = place_for(sequence, position) / PAGE_TOKENS;
    if (pages > 0) {
        sequence->wanted[pages] = MAX(sequence->wanted[pages], kind);
    }
}

static void want_spaced(Sequence *sequence)
{
    int half = (sequence->prompt_length - sequence->planned) / 2;
    if (half < FIRST_SPACING) {
        return;
    }
    want_checkpoint(sequence, sequence->prompt_length - half, CHECKPOINT_SPACED);
    for (int distance = FIRST_SPACING; 2 * distance <= half; distance *= SPACING_RATIO) {
        want_checkpoint(sequence, sequence->prompt_length - distance, CHECKPOINT_SPACED);
    }
}

static void choose_places(const Tiers *tiers, Sequence *sequence)
{
    const int *boundaries = sequence->boundaries;
    int last = sequence->prompt_length - 1;
    want_checkpoint(sequence, boundaries[BOUNDARY_INSTRUCTIONS], CHECKPOINT_INSTRUCTIONS);
    want_checkpoint(sequence, boundaries[BOUNDARY_LAST_USER], CHECKPOINT_MESSAGE);
    want_checkpoint(sequence, last_message_place(sequence), CHECKPOINT_MESSAGE);
    int known = cache_known_rows(&tiers->device, &sequence->chain, last);
    known = MAX(known, cache_known_rows(tiers->ram, &sequence->chain, last));
    want_checkpoint(sequence, known, CHECKPOINT_BRANCH);
    want_spaced(sequence);
}

static bool same_prompt(const Sequence *a, const Sequence *b)
{
    int pages = a->prompt_length / PAGE_TOKENS;
    if (a->prompt_length != b->prompt_length ||
        !digest_equal(&a->chain.keys[pages].tokens, &b->chain.keys[pages].tokens)) {
        return false;
    }
    CacheKey keys[] = {chain_key(&a->chain, a->prompt_length),
                       chain_key(&b->chain, b->prompt_length)};
    return digest_equal(&keys[0].tokens, &keys[1].tokens);
}

static Sequence *first_neighbour(const SequenceList *waiting)
{
    Sequence *sequence = TAILQ_LAST(waiting, SequenceList);
    for (int i = 1; sequence != TAILQ_FIRST(waiting) && i < MAX_NEIGHBOURS; i++) {
        sequence = TAILQ_PREV(sequence, SequenceList, link);
    }
    return sequence;
}

/* All of them are asked, as the first may be cancelled. */
void checkpoints_note_arrival(const Tiers *tiers, const Sequence *sequence,
                              const SequenceList *running, const SequenceList *waiting)
{
    if (!takes_snapshots(tiers)) {
        return;
    }
    Sequence *firsts[] = {TAILQ_FIRST(running), first_neighbour(waiting)};
    int most = 0;
    for (size_t i = 0; i < COUNT_OF(firsts); i++) {
        for (Sequence *older = firsts[i]; older; older = TAILQ_NEXT(older, link)) {
            if (same_prompt(sequence, older)) {
                return; /* what that one saves suits this one */
            }
            most = MAX(most, chain_common_pages(&sequence->chain, &older->chain));
        }
    }
    most = MIN(most, (sequence->prompt_length - 1) / PAGE_TOKENS);
    for (size_t i = 0; most > 0 && i < COUNT_OF(firsts); i++) {
        for (Sequence *older = firsts[i]; older; older = TAILQ_NEXT(older, link)) {
            if (chain_common_pages(&sequence->chain, &older->chain) >= most) {
                want_checkpoint(older, most * PAGE_TOKENS, CHECKPOINT_BRANCH);
            }
        }
    }
}

/* ---- Resuming ---- */

/* A row whose logits are still needed must be computed. */
static int most_rows_to_skip(const Sequence *sequence)
{
    bool is_scoring = sequence->prompt_logprobs != STEP_NO_LOGPROBS &&
                      sequence->next_score < sequence->prompt_length - 1;
    return is_scoring ? sequence->next_score : sequence_ready_rows(sequence) - 1;
}

static Match match_of(const Sequence *sequence)
{
    return sequence->has_started ? MATCH_TYPES : MATCH_TOKENS;
}

Origin checkpoints_find(const Tiers *tiers, const Sequence *sequence, bool in_pool_too)
{
    /* The last tokens of one that has just been preempted may not have reached the host. */
    int rows = MIN(most_rows_to_skip(sequence), sequence->length);
    const Chain *chain = &sequence->chain;
    Origin in_ram = {cache_find(tiers->ram, chain, rows, match_of(sequence)), true};
    Origin in_pool = {0};
    if (in_pool_too) {
        in_pool.checkpoint = cache_find(&tiers->device, chain, rows, match_of(sequence));
    }
    return origin_rows(in_ram) > origin_rows(in_pool) ? in_ram : in_pool;
}

static void keep(Cache *cache, const CacheKey *key)
{
    CachedPage *checkpoint = cache_find_key(cache, key);
    if (checkpoint) {
        cache_touch(cache, checkpoint);
    }
}

void checkpoints_keep_awaited(Tiers *tiers, const SequenceList *waiting)
{
    const Sequence *sequence = TAILQ_FIRST(waiting);
    for (int i = 1; sequence && TAILQ_NEXT(sequence, link) && i < MAX_AWAITED; i++) {
        sequence = TAILQ_NEXT(sequence, link);
    }
    for (; sequence; sequence = TAILQ_PREV(sequence, SequenceList, link)) {
        keep(&tiers->device, &sequence->awaited);
        keep(tiers->ram, &sequence->awaited);
    }
}

void checkpoints_remind_disk(Tiers *tiers, const SequenceList *waiting)
{
    Sequence *stalest = NULL;
    Sequence *sequence = tiers_can_remind_disk(tiers) ? TAILQ_FIRST(waiting) : NULL;
    for (int i = 0; sequence && i < MAX_AWAITED; i++, sequence = TAILQ_NEXT(sequence, link)) {
        bool is_yet_to_ask = !sequence->has_started && sequence->claim.attempts == 0;
        if (is_yet_to_ask && (!stalest || sequence->claim.next_write < stalest->claim.next_write)) {
            stalest = sequence;
        }
    }
    if (stalest) {
        CacheQuery query = {&stalest->chain, 0, most_rows_to_skip(stalest), MATCH_TOKENS};
        tiers_remind_disk(tiers, &stalest->claim, &query);
    }
}

int checkpoints_origin_cost(const Tiers *tiers, Origin origin)
{
    if (!origin.checkpoint) {
        return 0;
    }
    return origin.is_in_ram ? tiers_fetch_cost(tiers, origin.checkpoint)
                            : cache_resume_cost(&tiers->device, origin.checkpoint);
}

bool checkpoints_consult_disk(Tiers *tiers, Sequence *sequence, Origin found)
{
    CacheQuery query = {&sequence->chain, origin_rows(found), most_rows_to_skip(sequence),
                        match_of(sequence)};
    return tiers_consult_disk(tiers, &sequence->claim, &query);
}

bool checkpoints_worth_waiting(const Tiers *tiers, const Sequence *sequence, Origin found,
                               const Sequence *reader)
{
    int first = MAX(origin_rows(found) / PAGE_TOKENS, reader->table.shared) + 1;
    int last = MIN(most_rows_to_skip(sequence), reader->prompt_length) / PAGE_TOKENS;
    /* A replay of an earlier response is too slow to wait for. */
    bool replays = reader->planned < reader->prompt_length &&
                   chain_is_generated(&reader->chain, reader->planned);
    if (is_disabled(tiers) || first > last || replays) {
        return false;
    }
    last = MIN(last, chain_common_pages(&sequence->chain, &reader->chain));
    for (int pages = first; pages <= last; pages++) {
        if (!takes_snapshots(tiers) || reader->wanted[pages] != CHECKPOINT_NONE) {
            return true;
        }
    }
    return false;
}

/* A retry, or another of `n` choices. */
static bool repeats_turn(const Sequence *sequence, const CachedPage *checkpoint)
{
    return checkpoint->label.kind == CHECKPOINT_MESSAGE &&
           checkpoint->label.last_user == sequence->boundaries[BOUNDARY_LAST_USER] &&
           checkpoint->end >= last_message_place(sequence);
}

/* The turn that saved the checkpoint keeps what it saved, as this request may be a side question.
 * The turn before that one is superseded, but for what a template may still go back to. */
static void continue_conversation(Cache *cache, Sequence *sequence, const CachedPage *checkpoint)
{
    const CheckpointLabel *label = &checkpoint->label;
    if (repeats_turn(sequence, checkpoint)) {
        sequence->previous_turn = label->previous_turn;
    } else if (checkpoint_ends_a_turn(label->kind)) {
        sequence->previous_turn = label->request;
        cache_supersede(cache, *label, sequence->boundaries[BOUNDARY_LAST_USER]);
    }
    CachedPage *own = cache_find_key(cache, &checkpoint->key);
    if (own) {
        own->label.kind =
            own->label.kind == CHECKPOINT_SPACED ? CHECKPOINT_BRANCH : own->label.kind;
        cache_touch(cache, own);
    }
    const Boundary still_needed[] = {BOUNDARY_LAST_USER, BOUNDARY_INSTRUCTIONS};
    for (size_t i = 0; i < COUNT_OF(still_needed); i++) {
        int rows = MIN(sequence->boundaries[still_needed[i]], checkpoint->end);
        CachedPage *kept = cache_find(cache, &sequence->chain, rows, MATCH_TYPES);
        if (kept) {
            kept->label.request = label->request; /* so that the next turn decides again */
            cache_touch(cache, kept);
        }
    }
}

void checkpoints_start(Tiers *tiers, Sequence *sequence, Origin origin)
{
    bool is_first_start = !sequence->has_started;
    sequence->has_started = true;
    sequence->planned = origin_rows(origin);
    if (is_first_start) {
        sequence->cached_tokens = sequence->planned;
    }
    if (is_first_start && takes_snapshots(tiers)) {
        choose_places(tiers, sequence);
    }
    claim_reset(&sequence->claim);
    if (origin.is_in_ram) {
        tiers_fetch(tiers, &sequence->claim, client_of(sequence), origin.checkpoint);
    } else if (origin.checkpoint) {
        cache_resume(&tiers->device, client_of(sequence), origin.checkpoint);
    }
    if (origin.checkpoint && is_first_start && takes_snapshots(tiers)) {
        continue_conversation(&tiers->device, sequence, origin.checkpoint);
        continue_conversation(tiers->ram, sequence, origin.checkpoint);
    }
}

/* ---- Saving ---- */

int checkpoints_next_cut(const Sequence *sequence, int limit)
{
    for (int pages = sequence->planned / PAGE_TOKENS + 1; pages * PAGE_TOKENS < limit; pages++) {
        if (sequence->wanted[pages] != CHECKPOINT_NONE) {
            return pages * PAGE_TOKENS;
        }
    }
    return limit;
}

static bool save_within(Tiers *tiers, Sequence *sequence, int rows, CheckpointKind kind, int pages)
{
    Cache *cache = &tiers->device;
    bool fits = cache->options.snapshot_pages <= MAX(pages, 0);
    if (fits) {
        CachedPage *saved = cache_save(cache, client_of(sequence), rows, label_of(sequence, kind));
        bool was_deferred = sequence->deferred_kind != CHECKPOINT_NONE;
        tiers_offer(tiers, saved, was_deferred ? sequence->deferred_at : tiers->now);
    }
    return fits;
}

/* For when no more room is coming. */
static void save_now(Tiers *tiers, Sequence *sequence, int rows, CheckpointKind kind)
{
    int pages = cache_available_pages(&tiers->device);
    tiers->statistics.dropped += !save_within(tiers, sequence, rows, kind, pages);
}

static void save(Tiers *tiers, Sequence *sequence, int rows, CheckpointKind kind, int spare_pages)
{
    if (!save_within(tiers, sequence, rows, kind, spare_pages) && tiers_have_ram(tiers)) {
        sequence->deferred_kind = kind;
        sequence->deferred_rows = rows;
        sequence->deferred_at = tiers->now;
    }
}

bool checkpoints_save_deferred(Tiers *tiers, Sequence *sequence, int spare_pages)
{
    int rows = sequence->deferred_rows;
    if (!tiers_hold_pool(tiers)) {
        save_now(tiers, sequence, rows, sequence->deferred_kind);
    } else if (!save_within(tiers, sequence, rows, sequence->deferred_kind, spare_pages)) {
        return false;
    }
    sequence->deferred_kind = CHECKPOINT_NONE;
    return true;
}

void checkpoints_save_prompt(Tiers *tiers, Sequence *sequence, int spare_pages)
{
    if (is_disabled(tiers)) {
        return;
    }
    int rows = sequence->planned;
    int pages = rows / PAGE_TOKENS;
    cache_share(&tiers->device, &sequence->chain, &sequence->table, rows);
    if (rows % PAGE_TOKENS == 0 && sequence->wanted[pages] != CHECKPOINT_NONE) {
        save(tiers, sequence, rows, sequence->wanted[pages], spare_pages);
    }
    /* Without snapshots the pool needs no telling, but RAM gets only what is saved. */
    if (!takes_snapshots(tiers) && tiers_have_ram(tiers) && rows == sequence->prompt_length &&
        pages > 0) {
        save(tiers, sequence, pages * PAGE_TOKENS, CHECKPOINT_MESSAGE, spare_pages);
    }
}

/* It was preempted with its last token in flight, so it has left the right checkpoint. */
static void relabel_progress(Tiers *tiers, Sequence *sequence, int rows)
{
    chain_key_pages(&sequence->chain, rows / PAGE_TOKENS);
    CacheKey key = chain_key(&sequence->chain, rows);
    CachedPage *checkpoint = cache_find_key(&tiers->device, &key);
    if (checkpoint) {
        cache_label(&tiers->device, checkpoint, label_of(sequence, CHECKPOINT_RESPONSE));
        tiers_offer(tiers, checkpoint, tiers->now);
    }
}

/* It lies before the last token, which no row had to read. If a step in flight reads it all the
 * same, that is a generated row that need not be kept. A prompt row offers no such choice, and a
 * prompt cut inside a page would round differently, so the checkpoint must follow a generated row.
 */
void checkpoints_save_response(Tiers *tiers, Sequence *sequence, int spare_pages)
{
    int rows = sequence->length - 1;
    if (is_disabled(tiers) || rows <= sequence->prompt_length) {
        return;
    }
    if (sequence->slot == SEQUENCE_NO_SLOT) {
        relabel_progress(tiers, sequence, rows);
    } else if (sequence->planned >= rows) {
        assert(sequence->planned <= rows + 1);
        save(tiers, sequence, rows, CHECKPOINT_RESPONSE, spare_pages);
    }
}

/* A snapshot is of use only if RAM takes it, as the pool is full. */
void checkpoints_save_progress(Tiers *tiers, Sequence *sequence)
{
    int rows = MIN(sequence->planned, sequence->length);
    if (is_disabled(tiers) || rows == 0) {
        return;
    }
    if (!takes_snapshots(tiers)) {
        cache_share(&tiers->device, &sequence->chain, &sequence->table, rows);
    }
    bool may_stop_here = rows % PAGE_TOKENS == 0 || chain_is_generated(&sequence->chain, rows - 1);
    if (tiers_have_ram(tiers) && may_stop_here) {
        save_now(tiers, sequence, rows, CHECKPOINT_SPACED);
    }
}
