/* An Earley parser on bytes, whose steps are remembered, so that it runs as a lazily built DFA.
 *
 * A *state* is the list of lexemes that have just read a byte. Each names its *context*: the parts
 * that were waiting where it began, which name their own contexts in turn. States and contexts are
 * numbered by content and not by position. So each character of a string, and each element of an
 * array, comes back to a state whose steps are known already. */
#pragma once

#include "text/grammar/parts.h"

enum {
    EARLEY_MAX_STEPS = 10 * 1000 * 1000, /* between calls of earley_begin() */
    EARLEY_MAX_BYTES = 64 * 1024 * 1024,
    STATE_DEAD = 0xFFFE,
    STATE_UNKNOWN = 0xFFFF,
};

typedef uint16_t StateId;

/* A lexeme being read, or a token part that has been. */
typedef struct {
    GrammarPart part;
    int32_t context;
    Cursor cursor;
} Item;

/* A part, with `dot` children behind it. */
typedef struct {
    GrammarPart part;
    int32_t dot;
    int32_t context;
} Progress;

/* An entry of a context: when `child` ends, its parent gets this far. */
typedef struct {
    GrammarPart child;
    Progress then;
} Waiting;

/* All that may start once certain lexemes have ended. */
typedef struct {
    size_t first_leaf; /* in Earley.leaves */
    size_t leaf_count;
    int32_t context;
    bool may_end;
    ByteSet bytes;
} Prediction;

typedef struct {
    int32_t prediction; /* negative until the state is first left */
    ByteSet bytes;      /* no other byte leads on */
} StateInfo;

typedef struct {
    StateId next[256];
} StateRow;

typedef struct {
    const Grammar *grammar;
    Interner contexts; /* of Waiting */
    Interner states;   /* of Item */
    LIST_OF(StateInfo) infos;
    LIST_OF(StateRow) rows;
    Interner endings; /* of Progress; numbered as `predictions` */
    LIST_OF(Prediction) predictions;
    Parts leaves;
    size_t kept_bytes; /* by the last collection */
    size_t steps;
    bool exhausted; /* a limit was passed: every step is dead from then on */

    Interner agenda; /* these four are scratch */
    LIST_OF(Waiting) waiting;
    LIST_OF(Progress) ended;
    LIST_OF(Item) items;
} Earley;

/* Sets up a zeroed Earley, and returns the first state. */
StateId earley_start(Earley *parser, const Grammar *grammar);

void earley_free(Earley *parser);

/* Renews the budget of steps. If much has piled up it forgets all that `*state` does not need,
 * changes every id, and returns true. */
bool earley_begin(Earley *parser, StateId *state);

/* Forgets so now, and also that a limit was passed after `*state` was reached. */
void earley_recover(Earley *parser, StateId *state);

/* Valid until the next call that takes a mutable Earley. */
const Prediction *earley_predict(Earley *parser, StateId state);
const Item *earley_items(const Earley *parser, StateId state, size_t *count);

StateId earley_compute_step(Earley *parser, StateId state, uint8_t byte);

static inline StateId earley_step(Earley *parser, StateId state, uint8_t byte)
{
    StateId next = parser->rows.items[state].next[byte];
    return next == STATE_UNKNOWN ? earley_compute_step(parser, state, byte) : next;
}

/* Steps over the parts that name this token, and joins the result with `as_text`, the state to
 * which the token's bytes led. Either may be dead. */
StateId earley_step_token(Earley *parser, StateId state, int32_t token, StateId as_text);

/* A state that takes the same texts of up to `horizon` bytes, and that more states share. It is
 * dead only if the parser is exhausted. */
StateId earley_representative(Earley *parser, StateId state, int32_t horizon);
