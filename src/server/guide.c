#include "server/guide.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/chat/harmony.h"
#include "text/chat/json_scan.h"

typedef struct {
    Guide guide;
    const Service *service;
    const Job *job;
    Matcher *matcher; /* or NULL */
    bool is_stuck;

    /* Like the reply parser, it follows the reasoning by the text and not the tokens. */
    ReasoningState reasoning;
    Buffer tail; /* the latest text, which may be the start of a tag */
    int spent;
    size_t forced;     /* tokens of the closing tag */
    bool has_reasoned; /* in Harmony, where reasoning may open again */

    Buffer scout_tail; /* only its memory is kept */
} ChoiceGuide;

static void set_bit(uint32_t *mask, int32_t token, bool allowed)
{
    mask[token / 32] = (mask[token / 32] & ~(1U << token % 32)) | (uint32_t)allowed << token % 32;
}

static size_t mask_bytes(const ChoiceGuide *guide)
{
    return DIVIDE_UP(guide->service->rules->vocabulary, 32) * sizeof(uint32_t);
}

static bool is_empty(const uint32_t *mask, size_t bytes)
{
    uint32_t seen = 0;
    for (size_t i = 0; seen == 0 && i < bytes / sizeof *mask; i++) {
        seen = mask[i];
    }
    return seen == 0;
}

static void write_grammar_mask(ChoiceGuide *guide, uint32_t *mask)
{
    const Tokens *ends = &guide->job->constraint.end_tokens;
    matcher_fill_mask(guide->matcher, mask);
    bool may_end = matcher_may_end(guide->matcher);
    for (size_t i = 0; i < ends->count; i++) {
        set_bit(mask, ends->ids[i], may_end);
    }
    /* Something must be drawn. An end token shows least, and accept() refuses it. */
    guide->is_stuck = is_empty(mask, mask_bytes(guide));
    if (guide->is_stuck) {
        set_bit(mask, ends->count > 0 ? ends->ids[0] : 0, true);
    }
}

/* The closing tag's next token once the budget is spent, and otherwise -1. */
static int32_t due_token(const ChoiceGuide *guide)
{
    const Constraint *constraint = &guide->job->constraint;
    bool is_due = guide->reasoning == REASONING_OPEN && guide->spent >= constraint->budget &&
                  guide->forced < constraint->closing.count;
    return is_due ? constraint->closing.ids[guide->forced] : -1;
}

static bool tail_ends_with(const ChoiceGuide *guide, const char *text)
{
    const Buffer *tail = &guide->tail;
    size_t size = strlen(text);
    return tail->size >= size && memcmp(tail->data + tail->size - size, text, size) == 0;
}

/* A model that went back to reasoning with no budget left would be sent out again and again. */
static void bar_reasoning(const ChoiceGuide *guide, uint32_t *mask)
{
    const Constraint *constraint = &guide->job->constraint;
    if (guide->has_reasoned && guide->spent >= constraint->budget &&
        tail_ends_with(guide, HARMONY_CHANNEL)) {
        for (size_t i = 0; i < constraint->reopening.count; i++) {
            set_bit(mask, constraint->reopening.ids[i], false);
        }
    }
}

static void write_mask(Guide *base, uint32_t *mask)
{
    ChoiceGuide *guide = (ChoiceGuide *)base;
    if (guide->matcher) {
        write_grammar_mask(guide, mask);
    } else {
        memset(mask, 0xFF, mask_bytes(guide));
    }
    bar_reasoning(guide, mask);
    /* A grammar has a character finished first. */
    int32_t due = due_token(guide);
    if (due >= 0 && mask_allows(mask, due)) {
        memset(mask, 0, mask_bytes(guide));
        set_bit(mask, due, true);
    }
}

static void keep_last(Buffer *text, size_t size)
{
    if (text->size > size) {
        memmove(text->data, text->data + text->size - size, size);
        buffer_truncate(text, size);
    }
}

static void look_for_opening(ChoiceGuide *guide, const char *tag)
{
    Buffer *tail = &guide->tail;
    size_t blank = 0;
    while (blank < tail->size && is_blank(tail->data[blank])) {
        blank++;
    }
    keep_last(tail, tail->size - blank);
    if (memcmp(buffer_text(tail), tag, MIN(tail->size, strlen(tag))) != 0) {
        guide->reasoning = REASONING_CLOSED;
    } else if (tail->size >= strlen(tag)) {
        guide->reasoning = REASONING_OPEN;
    }
}

static bool tail_holds(const ChoiceGuide *guide, const char *text)
{
    return memmem(buffer_text(&guide->tail), guide->tail.size, text, strlen(text)) != NULL;
}

/* The closing is several tokens, which the model may have begun by itself as its budget ends. */
static void follow_messages(ChoiceGuide *guide, int32_t token)
{
    const Tokens *closing = &guide->job->constraint.closing;
    if (guide->reasoning == REASONING_OPEN) {
        bool closes = guide->forced < closing->count && token == closing->ids[guide->forced];
        guide->forced = closes ? guide->forced + 1 : 0;
        guide->spent++;
        guide->has_reasoned = true;
    }
    if (tail_holds(guide, HARMONY_MESSAGE) || tail_holds(guide, HARMONY_TAGS.close)) {
        bool opens = tail_holds(guide, HARMONY_TAGS.open);
        guide->reasoning = opens ? REASONING_OPEN : REASONING_POSSIBLE;
        guide->forced = 0;
        buffer_truncate(&guide->tail, 0);
    }
    keep_last(&guide->tail, strlen(HARMONY_TAGS.open));
}

static void follow_reasoning(ChoiceGuide *guide, int32_t token)
{
    const ThinkTags *tags = guide->job->constraint.tags;
    size_t size = 0;
    const char *bytes = tokenizer_bytes(guide->service->tokenizer, token, &size);
    buffer_append(&guide->tail, bytes, size);
    if (tags_are_harmony(tags)) {
        follow_messages(guide, token);
        return;
    }
    if (guide->reasoning == REASONING_POSSIBLE) {
        look_for_opening(guide, tags->open);
        return;
    }
    guide->forced += token == due_token(guide);
    guide->spent++;
    if (tail_holds(guide, tags->close)) {
        guide->reasoning = REASONING_CLOSED;
    }
    keep_last(&guide->tail, strlen(tags->close));
}

/* What has been written can no longer be the start of the reply, as the first grammar had to allow.
 * The tail holds the opening tag, and what its last token brought after it. */
static bool match_from_reasoning(ChoiceGuide *guide)
{
    const Constraint *constraint = &guide->job->constraint;
    size_t tag_size = strlen(constraint->tags->open);
    matcher_free(guide->matcher);
    guide->matcher = matcher_create(loan_grammar(constraint->once_opened));
    return matcher_accept_text(guide->matcher, guide->tail.data + tag_size,
                               guide->tail.size - tag_size);
}

static bool match_token(ChoiceGuide *guide, int32_t token)
{
    if (!guide->matcher || guide->is_stuck) {
        return !guide->is_stuck;
    }
    return tokens_contain(&guide->job->constraint.end_tokens, token)
               ? matcher_may_end(guide->matcher)
               : matcher_accept(guide->matcher, token);
}

/* Returns whether the token calls for another grammar. */
static bool follow_token(ChoiceGuide *guide, int32_t token)
{
    ReasoningState before = guide->reasoning;
    if (before != REASONING_CLOSED) {
        follow_reasoning(guide, token);
    }
    return before == REASONING_POSSIBLE && guide->reasoning == REASONING_OPEN &&
           guide->job->constraint.once_opened;
}

static bool accept(Guide *base, int32_t token)
{
    ChoiceGuide *guide = (ChoiceGuide *)base;
    bool changes_grammar = follow_token(guide, token);
    return match_token(guide, token) && (!changes_grammar || match_from_reasoning(guide));
}

/* A copy of the guide goes ahead, with the same matcher. */
static int foresee(Guide *base, const int32_t *drafts, int count, uint32_t *masks)
{
    ChoiceGuide *guide = (ChoiceGuide *)base;
    ChoiceGuide scout = *guide;
    scout.tail = guide->scout_tail;
    buffer_truncate(&scout.tail, 0);
    buffer_append(&scout.tail, buffer_text(&guide->tail), guide->tail.size);
    if (guide->matcher) {
        matcher_mark(guide->matcher);
    }
    int written = 0;
    while (written < count && !follow_token(&scout, drafts[written]) &&
           match_token(&scout, drafts[written])) {
        write_mask(&scout.guide, masks + written * (mask_bytes(guide) / sizeof *masks));
        if (scout.is_stuck) {
            break;
        }
        written++;
    }
    if (guide->matcher) {
        matcher_rewind(guide->matcher);
    }
    guide->scout_tail = scout.tail;
    return written;
}

Guide *guide_create(const Service *service, const Job *job)
{
    const Constraint *constraint = &job->constraint;
    if (!constraint->grammar && !constraint->tags) {
        return NULL;
    }
    ChoiceGuide *guide = memory_new(1, sizeof *guide);
    *guide = (ChoiceGuide){
        .guide = {write_mask, accept, foresee},
        .service = service,
        .job = job,
        .matcher = constraint->grammar ? matcher_create(loan_grammar(constraint->grammar)) : NULL,
        .reasoning = constraint->tags ? job->prompts[0].reasoning : REASONING_CLOSED,
    };
    return &guide->guide;
}

void guide_free(Guide *base)
{
    ChoiceGuide *guide = (ChoiceGuide *)base;
    if (guide) {
        matcher_free(guide->matcher);
        buffer_free(&guide->tail);
        buffer_free(&guide->scout_tail);
        free(guide);
    }
}
