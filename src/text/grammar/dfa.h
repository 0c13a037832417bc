/* Deterministic automata over code points, which live in the workspace. State 0 is the start. Some
 * states may lead to no accepting one: lexeme.c drops the edges to those. */
#pragma once

#include "text/grammar/expression.h"

enum {
    DFA_MAX_STATES = 50 * 1000,
    DFA_DEAD = -1,
};

typedef struct {
    int32_t low;
    int32_t high;
    int32_t target;
} Edge;

typedef struct {
    uint32_t first_edge; /* a state's edges are sorted, and do not overlap */
    uint32_t end_edge;
    bool accepting;
} DfaState;

typedef struct {
    const DfaState *states;
    const Edge *edges;
    int32_t state_count;
    uint32_t edge_count;
} Dfa;

/* A Dfa being written, state by state. */
typedef struct {
    LIST_OF(DfaState) states;
    LIST_OF(Edge) edges;
} DfaDraft;

void draft_add_state(DfaDraft *draft, bool accepting);

/* To the newest state, in rising order. */
void draft_add_edge(DfaDraft *draft, Edge edge);

/* Whether one more state is within the limits; if not, the workspace has failed. */
bool draft_has_room(Workspace *workspace, const DfaDraft *draft);

/* Releases the draft. NULL if the workspace has failed. */
const Dfa *draft_finish(Workspace *workspace, DfaDraft *draft);

/* Accepts what the expression matches as a whole; or, with `any_tail`, at the text's start. */
const Dfa *dfa_from_expression(Workspace *workspace, const Expression *expression, bool any_tail);

/* Fails as dfa_from_expression() would on a choice of so many words, with so many characters in
 * all, but before the expression is made. */
bool dfa_expect_words(Workspace *workspace, size_t words, size_t characters);

const Dfa *dfa_any_text(Workspace *workspace);
const Dfa *dfa_intersect(Workspace *workspace, const Dfa *a, const Dfa *b);
const Dfa *dfa_subtract(Workspace *workspace, const Dfa *a, const Dfa *b);

/* The state's first edge that reaches `character` or beyond; its end_edge if there is none. */
static inline uint32_t dfa_find_edge(const Dfa *dfa, int32_t state, int32_t character)
{
    uint32_t low = dfa->states[state].first_edge;
    uint32_t high = dfa->states[state].end_edge;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (dfa->edges[middle].high < character) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}
