#include "text/grammar/lexeme.h"

#include <string.h>

/* Each state's distance from acceptance, by a breadth-first search over the reversed edges. */
static void measure_distances(const Dfa *dfa, int32_t *distances)
{
    typedef struct {
        int32_t source;
        uint32_t next; /* one more than the index of another edge to the same target, or 0 */
    } Incoming;
    Incoming *incoming = memory_new(dfa->edge_count + 1, sizeof *incoming);
    uint32_t *first = memory_new((size_t)dfa->state_count, sizeof *first);
    int32_t *queue = memory_new((size_t)dfa->state_count, sizeof *queue);
    size_t queued = 0;
    for (int32_t state = 0; state < dfa->state_count; state++) {
        for (uint32_t i = dfa->states[state].first_edge; i < dfa->states[state].end_edge; i++) {
            incoming[i] = (Incoming){state, first[dfa->edges[i].target]};
            first[dfa->edges[i].target] = i + 1;
        }
        distances[state] = dfa->states[state].accepting ? 0 : LENGTH_UNBOUNDED;
        if (dfa->states[state].accepting) {
            queue[queued++] = state;
        }
    }
    for (size_t done = 0; done < queued; done++) {
        for (uint32_t link = first[queue[done]]; link; link = incoming[link - 1].next) {
            int32_t source = incoming[link - 1].source;
            if (distances[source] == LENGTH_UNBOUNDED) {
                distances[source] = distances[queue[done]] + 1;
                queue[queued++] = source;
            }
        }
    }
    free(incoming);
    free(first);
    free(queue);
}

static Dfa copy_live_edges(Arena *arena, const Dfa *dfa, const int32_t *distances)
{
    DfaState *states = arena_new(arena, (size_t)dfa->state_count, sizeof *states);
    Edge *edges = arena_new(arena, dfa->edge_count, sizeof *edges);
    uint32_t count = 0;
    for (int32_t state = 0; state < dfa->state_count; state++) {
        const DfaState *old = &dfa->states[state];
        states[state] = (DfaState){.first_edge = count, .accepting = old->accepting};
        for (uint32_t i = old->first_edge; i < old->end_edge; i++) {
            if (distances[dfa->edges[i].target] < LENGTH_UNBOUNDED) {
                edges[count++] = dfa->edges[i];
            }
        }
        states[state].end_edge = count;
    }
    return (Dfa){states, edges, dfa->state_count, count};
}

/* Fills the rows after the first, and the slack. */
static void extend_shortest(Lexeme *lexeme, int32_t *shortest)
{
    const Dfa *dfa = &lexeme->dfa;
    for (int32_t row = 0; row <= lexeme->min_length; row++) {
        int32_t *entries = shortest + (size_t)row * (size_t)dfa->state_count;
        for (int32_t state = 0; state < dfa->state_count; state++) {
            if (row > 0) {
                const int32_t *before = entries - dfa->state_count;
                const DfaState *from = &dfa->states[state];
                entries[state] = LENGTH_UNBOUNDED;
                for (uint32_t i = from->first_edge; i < from->end_edge; i++) {
                    entries[state] = MIN(entries[state], before[dfa->edges[i].target] + 1);
                }
            }
            if (shortest[state] < LENGTH_UNBOUNDED) {
                bool stuck = entries[state] == LENGTH_UNBOUNDED;
                lexeme->slack = MAX(lexeme->slack, stuck ? LENGTH_UNBOUNDED : entries[state] - row);
            }
        }
    }
}

static ByteSet starting_bytes(const Lexeme *lexeme, int32_t state)
{
    ByteSet bytes = {0};
    const DfaState *from = &lexeme->dfa.states[state];
    int32_t last_single = lexeme->spelling == SPELLING_BYTES ? 0xFF : 0x7F;
    for (uint32_t i = from->first_edge; i < from->end_edge; i++) {
        Edge edge = lexeme->dfa.edges[i];
        for (int32_t byte = edge.low; byte <= MIN(edge.high, last_single); byte++) {
            byte_set_add(&bytes, byte);
        }
        if (edge.high > last_single) {
            bytes.words[3] = UINT64_MAX; /* the first bytes of longer characters */
        }
    }
    if (lexeme_is_quoted(lexeme)) {
        byte_set_add(&bytes, '"');
        byte_set_add(&bytes, '\\');
    }
    return bytes;
}

/* One more than the least run of the states that the slice leads to; 0 if it may lead to none. */
static int run_from(const Dfa *dfa, const StateHints *hints, int32_t state, int slice)
{
    int least = SLICE_MAX_LENGTH - 1;
    for (size_t i = 0; i < SLICES[slice].count; i++) {
        Range range = SLICES[slice].ranges[i];
        for (uint32_t edge = dfa_find_edge(dfa, state, range.low); range.low <= range.high;
             edge++) {
            if (edge == dfa->states[state].end_edge || dfa->edges[edge].low > range.low) {
                return 0;
            }
            least = MIN(least, hints[dfa->edges[edge].target].runs[slice]);
            range.low = dfa->edges[edge].high + 1;
        }
    }
    return least + 1;
}

static const StateHints *make_hints(Workspace *workspace, Arena *arena, const Lexeme *lexeme)
{
    const Dfa *dfa = &lexeme->dfa;
    StateHints *hints = arena_new(arena, (size_t)dfa->state_count, sizeof *hints);
    for (int32_t state = 0; state < dfa->state_count; state++) {
        hints[state].starts = starting_bytes(lexeme, state);
        memset(hints[state].runs, SLICE_MAX_LENGTH, sizeof hints[state].runs);
    }
    /* Runs only shrink, and each pass settles at least one more length. */
    for (int slice = 0; slice < SLICE_COUNT; slice++) {
        for (bool changed = true; changed && workspace_spend(workspace, dfa->edge_count / 2);) {
            changed = false;
            for (int32_t state = dfa->state_count; state-- > 0;) {
                int run = run_from(dfa, hints, state, slice);
                changed |= run != hints[state].runs[slice];
                hints[state].runs[slice] = run;
            }
        }
    }
    return hints;
}

size_t lexeme_bytes(size_t states, size_t edges)
{
    return sizeof(Lexeme) + states * (sizeof(DfaState) + sizeof(StateHints) + sizeof(int32_t)) +
           edges * sizeof(Edge);
}

const Lexeme *lexeme_create(Workspace *workspace, Arena *arena, const Language *language)
{
    const Dfa *dfa = language->dfa;
    if (!dfa || language->min_length > language->max_length) {
        return NULL;
    }
    size_t rows = (size_t)language->min_length + 1;
    size_t entries = rows * (size_t)dfa->state_count;
    if (entries > LEXEME_MAX_TABLE) {
        workspace_fail(workspace, "the least length is too large");
    }
    size_t steps = 4 * entries + rows * dfa->edge_count + 50 * (size_t)dfa->state_count;
    size_t bytes =
        lexeme_bytes((size_t)dfa->state_count, dfa->edge_count) + entries * sizeof(int32_t);
    if (!workspace_spend(workspace, steps) || !workspace_fits(workspace, bytes)) {
        return NULL;
    }
    int32_t *shortest = arena_new(arena, entries, sizeof *shortest);
    measure_distances(dfa, shortest);
    Lexeme *lexeme = arena_new(arena, 1, sizeof *lexeme);
    *lexeme = (Lexeme){.dfa = copy_live_edges(arena, dfa, shortest),
                       .min_length = language->min_length,
                       .max_length = language->max_length,
                       .spelling = language->spelling,
                       .shortest = shortest};
    extend_shortest(lexeme, shortest);
    lexeme->hints = make_hints(workspace, arena, lexeme);
    return lexeme_viable(lexeme, 0, 0) ? lexeme : NULL;
}
