/* From an expression to a Dfa: Thompson's construction, and then the subset construction. */
#include "text/grammar/dfa.h"
#include "text/grammar/intern.h"

enum {
    NFA_MAX_NODES = 500 * 1000,
    ACCEPT_NODE = 0,
    NO_NODE = -1,
};

typedef struct {
    const Expression *test; /* a character or an anchor; NULL for a fork */
    int32_t next;
    int32_t other;
    uint32_t visit; /* the last closure that came by */
} NfaNode;

typedef LIST_OF(int32_t) Numbers;

typedef struct {
    Workspace *workspace;
    LIST_OF(NfaNode) nodes;
    int32_t tail; /* the node that takes any tail, or NO_NODE */
    uint32_t visit;
    Numbers pending; /* where the next closure starts */
    Numbers reached; /* what the last one found */
    Numbers members; /* of the subset in hand */
    Numbers cuts;
    Interner subsets; /* sorted nodes, and then whether the subset accepts */
    size_t counted;   /* for workspace_hold() */
} Nfa;

static bool check_nodes(Workspace *workspace, size_t count)
{
    if (count > NFA_MAX_NODES) {
        workspace_fail(workspace, "it is too long once its repeats are written out");
    }
    return workspace_fits(workspace, 0);
}

bool dfa_expect_words(Workspace *workspace, size_t words, size_t characters)
{
    return check_nodes(workspace, words + characters);
}

static void count_memory(Nfa *nfa)
{
    size_t lists = LIST_BYTES(nfa->nodes) + LIST_BYTES(nfa->members) + LIST_BYTES(nfa->cuts);
    workspace_hold(nfa->workspace, &nfa->counted, lists + interner_bytes(&nfa->subsets));
}

static int32_t add_node(Nfa *nfa, const Expression *test, int32_t next, int32_t other)
{
    check_nodes(nfa->workspace, nfa->nodes.count + 1);
    LIST_PUSH(nfa->nodes, ((NfaNode){test, next, other, 0}));
    return (int32_t)nfa->nodes.count - 1;
}

static int32_t build(Nfa *nfa, const Expression *expression, int32_t next, int depth);

static int32_t build_repeat(Nfa *nfa, const Expression *repeat, int32_t next, int depth)
{
    const Expression *child = repeat->children[0];
    int32_t entry = next;
    if (repeat->max < 0) {
        entry = add_node(nfa, NULL, next, NO_NODE);
        int32_t body = build(nfa, child, entry, depth);
        nfa->nodes.items[entry].other = body;
    }
    for (int i = repeat->min; i < repeat->max && !nfa->workspace->failed; i++) {
        entry = add_node(nfa, NULL, build(nfa, child, entry, depth), next);
    }
    for (int i = 0; i < repeat->min && !nfa->workspace->failed; i++) {
        entry = build(nfa, child, entry, depth);
    }
    return entry;
}

/* Returns the node that matches the expression and goes on to `next`. */
static int32_t build(Nfa *nfa, const Expression *expression, int32_t next, int depth)
{
    if (depth > 4 * COMPILE_MAX_DEPTH) {
        workspace_fail(nfa->workspace, "it is nested too deeply");
    }
    if (!workspace_spend(nfa->workspace, 4)) {
        return next;
    }
    switch (expression->kind) {
    case EXPRESSION_SEQUENCE:
    case EXPRESSION_RULE:
        for (size_t i = expression->count; i-- > 0;) {
            next = build(nfa, expression->children[i], next, depth + 1);
        }
        return next;
    case EXPRESSION_CHOICE: {
        int32_t entry = add_node(nfa, NULL, NO_NODE, NO_NODE);
        for (size_t i = 0; i < expression->count && !nfa->workspace->failed; i++) {
            entry =
                add_node(nfa, NULL, build(nfa, expression->children[i], next, depth + 1), entry);
        }
        return entry;
    }
    case EXPRESSION_REPEAT:
        return build_repeat(nfa, expression, next, depth + 1);
    default:
        return add_node(nfa, expression, next, NO_NODE);
    }
}

/* Follows what takes no character, from `pending`. It gathers character nodes, and $ nodes unless
 * `at_end`, in which case it passes those. Returns whether it came to the accepting node. */
static bool close_over(Nfa *nfa, bool at_start, bool at_end)
{
    nfa->visit++;
    while (nfa->pending.count > 0) {
        int32_t index = nfa->pending.items[--nfa->pending.count];
        if (index == NO_NODE || nfa->nodes.items[index].visit == nfa->visit) {
            continue;
        }
        NfaNode *node = &nfa->nodes.items[index];
        node->visit = nfa->visit;
        nfa->workspace->steps += 8;
        ExpressionKind kind = node->test ? node->test->kind : EXPRESSION_CHOICE;
        if (kind == EXPRESSION_CHOICE || (kind == EXPRESSION_START && at_start) ||
            (kind == EXPRESSION_END && at_end)) {
            LIST_PUSH(nfa->pending, node->next);
            LIST_PUSH(nfa->pending, node->other);
        } else if (kind != EXPRESSION_START && !at_end) {
            LIST_PUSH(nfa->reached, index);
        }
    }
    return nfa->nodes.items[ACCEPT_NODE].visit == nfa->visit;
}

static int compare_numbers(const void *a, const void *b)
{
    return *(const int32_t *)a - *(const int32_t *)b;
}

static void sort_numbers(Numbers *numbers)
{
    if (numbers->count > 1) {
        qsort(numbers->items, numbers->count, sizeof *numbers->items, compare_numbers);
    }
}

/* The id of the subset that `pending` leads to. */
static int32_t reach_subset(Nfa *nfa, bool at_start)
{
    nfa->reached.count = 0;
    bool accepting = close_over(nfa, at_start, false);
    if (nfa->tail != NO_NODE && nfa->nodes.items[nfa->tail].visit == nfa->visit) {
        /* All that follows is accepted, so the other nodes would only multiply the subsets. */
        nfa->reached.count = 0;
        LIST_PUSH(nfa->reached, nfa->tail);
    }
    size_t kept = 0;
    for (size_t i = 0; i < nfa->reached.count; i++) {
        int32_t index = nfa->reached.items[i];
        if (nfa->nodes.items[index].test->kind == EXPRESSION_END) {
            LIST_PUSH(nfa->pending, index);
        } else {
            nfa->reached.items[kept++] = index;
        }
    }
    nfa->reached.count = kept;
    accepting |= close_over(nfa, at_start, true);
    sort_numbers(&nfa->reached);
    LIST_PUSH(nfa->reached, accepting);
    count_memory(nfa);
    return intern(&nfa->subsets, nfa->reached.items, LIST_BYTES(nfa->reached));
}

static bool class_holds(const Expression *class, int32_t character)
{
    size_t low = 0;
    size_t high = class->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (class->ranges[middle].high < character) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low < class->count && class->ranges[low].low <= character;
}

static void add_subset(Nfa *nfa, int32_t id, DfaDraft *draft)
{
    size_t size = 0;
    const int32_t *subset = interned(&nfa->subsets, id, &size);
    size_t count = size / sizeof *subset - 1;
    draft_add_state(draft, subset[count]);
    nfa->members.count = 0;
    nfa->cuts.count = 0;
    for (size_t i = 0; i < count; i++) {
        LIST_PUSH(nfa->members, subset[i]);
        const Expression *class = nfa->nodes.items[subset[i]].test;
        for (size_t j = 0; j < class->count && workspace_spend(nfa->workspace, 20); j++) {
            LIST_PUSH(nfa->cuts, class->ranges[j].low);
            LIST_PUSH(nfa->cuts, class->ranges[j].high + 1);
        }
    }
    sort_numbers(&nfa->cuts);
    for (size_t cut = 1; cut < nfa->cuts.count; cut++) {
        Edge edge = {.low = nfa->cuts.items[cut - 1], .high = nfa->cuts.items[cut] - 1};
        if (edge.low > edge.high || !workspace_spend(nfa->workspace, 10 + 2 * count)) {
            continue;
        }
        for (size_t i = 0; i < count; i++) {
            const NfaNode *node = &nfa->nodes.items[nfa->members.items[i]];
            if (class_holds(node->test, edge.low)) {
                LIST_PUSH(nfa->pending, node->next);
            }
        }
        if (nfa->pending.count > 0) {
            edge.target = reach_subset(nfa, false);
            draft_add_edge(draft, edge);
        }
    }
}

const Dfa *dfa_from_expression(Workspace *workspace, const Expression *expression, bool any_tail)
{
    Nfa nfa = {.workspace = workspace, .tail = NO_NODE};
    int32_t exit = add_node(&nfa, NULL, NO_NODE, NO_NODE);
    if (any_tail) {
        exit = add_node(&nfa, NULL, ACCEPT_NODE, NO_NODE);
        nfa.tail = add_node(&nfa, expression_range(workspace, 0, LAST_CODE_POINT), exit, NO_NODE);
        nfa.nodes.items[exit].other = nfa.tail;
    }
    int32_t entry = build(&nfa, expression, exit, 0);
    LIST_PUSH(nfa.pending, entry);
    reach_subset(&nfa, true);
    DfaDraft draft = {0};
    for (int32_t id = 0; id < interner_count(&nfa.subsets) && draft_has_room(workspace, &draft);
         id++) {
        add_subset(&nfa, id, &draft);
    }
    free(nfa.nodes.items);
    free(nfa.pending.items);
    free(nfa.reached.items);
    free(nfa.members.items);
    free(nfa.cuts.items);
    interner_free(&nfa.subsets);
    workspace_hold(workspace, &nfa.counted, 0);
    return draft_finish(workspace, &draft);
}
