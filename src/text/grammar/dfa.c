#include "text/grammar/dfa.h"

#include "text/grammar/intern.h"

void draft_add_state(DfaDraft *draft, bool accepting)
{
    uint32_t edge = (uint32_t)draft->edges.count;
    LIST_PUSH(draft->states, ((DfaState){edge, edge, accepting}));
}

void draft_add_edge(DfaDraft *draft, Edge edge)
{
    DfaState *state = &draft->states.items[draft->states.count - 1];
    if (state->end_edge > state->first_edge) {
        Edge *last = &draft->edges.items[state->end_edge - 1];
        if (last->target == edge.target && last->high + 1 == edge.low) {
            last->high = edge.high;
            return;
        }
    }
    LIST_PUSH(draft->edges, edge);
    state->end_edge++;
}

bool draft_has_room(Workspace *workspace, const DfaDraft *draft)
{
    if (draft->states.count >= DFA_MAX_STATES) {
        workspace_fail(workspace, "it needs an automaton of over %d states", DFA_MAX_STATES);
    }
    /* Twice, as it will be copied. */
    size_t bytes = 2 * (LIST_BYTES(draft->states) + LIST_BYTES(draft->edges));
    return workspace_spend(workspace, 20) && workspace_fits(workspace, bytes);
}

const Dfa *draft_finish(Workspace *workspace, DfaDraft *draft)
{
    Arena *arena = &workspace->arena;
    Dfa *dfa = NULL;
    if (workspace_spend(workspace, 100)) {
        dfa = arena_new(arena, 1, sizeof *dfa);
        dfa->states = arena_copy(arena, draft->states.items, LIST_BYTES(draft->states));
        dfa->edges = arena_copy(arena, draft->edges.items, LIST_BYTES(draft->edges));
        dfa->state_count = (int32_t)draft->states.count;
        dfa->edge_count = (uint32_t)draft->edges.count;
    }
    free(draft->states.items);
    free(draft->edges.items);
    return dfa;
}

const Dfa *dfa_any_text(Workspace *workspace)
{
    DfaDraft draft = {0};
    draft_add_state(&draft, true);
    draft_add_edge(&draft, (Edge){0, FIRST_SURROGATE - 1, 0});
    draft_add_edge(&draft, (Edge){LAST_SURROGATE + 1, LAST_CODE_POINT, 0});
    return draft_finish(workspace, &draft);
}

/* Where `low` leads, with the last character that is sure to lead there too. */
static Edge follow(const Dfa *dfa, int32_t state, int32_t low)
{
    if (state != DFA_DEAD) {
        uint32_t index = dfa_find_edge(dfa, state, low);
        if (index < dfa->states[state].end_edge) {
            Edge edge = dfa->edges[index];
            return edge.low <= low ? edge : (Edge){low, edge.low - 1, DFA_DEAD};
        }
    }
    return (Edge){low, LAST_CODE_POINT, DFA_DEAD};
}

typedef struct {
    int32_t a;
    int32_t b;
} StatePair;

/* Accepts what `a` does, if the verdict of `b` is `wanted`. */
static const Dfa *product(Workspace *workspace, const Dfa *a, const Dfa *b, bool wanted)
{
    if (!a || !b) {
        return NULL;
    }
    Interner pairs = {0};
    DfaDraft draft = {0};
    size_t counted = 0;
    intern(&pairs, &(StatePair){0, 0}, sizeof(StatePair));
    for (int32_t id = 0; id < interner_count(&pairs) && draft_has_room(workspace, &draft); id++) {
        StatePair pair = *(const StatePair *)interned(&pairs, id, NULL);
        const DfaState *state = &a->states[pair.a];
        bool verdict = pair.b != DFA_DEAD && b->states[pair.b].accepting;
        draft_add_state(&draft, state->accepting && verdict == wanted);
        for (uint32_t i = state->first_edge; i < state->end_edge; i++) {
            Edge edge = a->edges[i];
            while (edge.low <= edge.high && workspace_spend(workspace, 20)) {
                Edge other = follow(b, pair.b, edge.low);
                int32_t high = MIN(edge.high, other.high);
                if (other.target != DFA_DEAD || !wanted) {
                    StatePair next = {edge.target, other.target};
                    int32_t target = intern(&pairs, &next, sizeof next);
                    draft_add_edge(&draft, (Edge){edge.low, high, target});
                }
                edge.low = high + 1;
            }
        }
        workspace_hold(workspace, &counted, interner_bytes(&pairs));
    }
    interner_free(&pairs);
    workspace_hold(workspace, &counted, 0);
    return draft_finish(workspace, &draft);
}

const Dfa *dfa_intersect(Workspace *workspace, const Dfa *a, const Dfa *b)
{
    return product(workspace, a, b, true);
}

const Dfa *dfa_subtract(Workspace *workspace, const Dfa *a, const Dfa *b)
{
    return product(workspace, a, b, false);
}
