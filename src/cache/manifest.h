/* How tiers speak of a checkpoint to one another, and how one is asked for.
 *
 * A checkpoint's *blocks* are its pages in order, then the parts of its snapshot. */
#pragma once

#include "cache/chain.h"

/* Why a checkpoint was saved. Where several reasons meet, the last of them counts. The disk stores
 * these numbers. */
typedef enum {
    CHECKPOINT_NONE = 0,
    CHECKPOINT_SPACED = 1, /* somewhere in a long prompt */
    CHECKPOINT_MESSAGE = 2,
    CHECKPOINT_RESPONSE = 3,
    /* These two serve many conversations, so none of those supersedes them. */
    CHECKPOINT_BRANCH = 4,
    CHECKPOINT_INSTRUCTIONS = 5,
} CheckpointKind;

/* A request's number is below 2^63 and never 0. Each engine counts on from a random one, so they
 * mean the same after a restart. */
typedef struct {
    CheckpointKind kind;
    uint64_t request;       /* that saved it */
    uint64_t previous_turn; /* the request whose conversation that one continued, or 0 */
    int last_user;          /* where the last user message of its prompt ends, or 0 */
} CheckpointLabel;

static inline bool checkpoint_ends_a_turn(CheckpointKind kind)
{
    return kind == CHECKPOINT_MESSAGE || kind == CHECKPOINT_RESPONSE;
}

/* A request with `last_user` continues a turn, and so supersedes the turn before that. But if the
 * last user message came after the `older` one, it may be a sub-agent's task, and the main
 * conversation will go on from there. So that one stays until the next user message. */
static inline bool checkpoint_may_be_a_fork(const CheckpointLabel *older, int turns_last_user,
                                            int last_user)
{
    return checkpoint_ends_a_turn(older->kind) && older->last_user < last_user &&
           turns_last_user == last_user;
}

typedef struct {
    CacheKey key; /* of all rows up to the page's end */
    RowTypes types;
} PageName;

typedef struct {
    int rows; /* it ends inside a page only after a generated row */
    CheckpointLabel label;
    PageName *pages; /* its owner provides the array */
} Manifest;

static inline int manifest_page_count(const Manifest *manifest)
{
    return DIVIDE_UP(manifest->rows, PAGE_TOKENS);
}

/* The position after a page's last row. */
static inline int manifest_page_end(const Manifest *manifest, int index)
{
    return MIN((index + 1) * PAGE_TOKENS, manifest->rows);
}

typedef enum {
    MATCH_TOKENS, /* with any row types, as long as no response is cut short */
    MATCH_TYPES,  /* with the chain's own row types too */
} Match;

/* Asks for the longest checkpoint of the chain that has more than `beyond` rows, and at most
 * `rows`.
 */
typedef struct {
    const Chain *chain;
    int beyond;
    int rows;
    Match match;
} CacheQuery;
