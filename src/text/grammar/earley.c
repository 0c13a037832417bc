#include "text/grammar/earley.h"

#include <string.h>

enum {
    DOT_ENDED = -1,
    CONTEXT_TOP = -1,  /* of the start part */
    CONTEXT_HERE = -2, /* within a context, that context itself */
    MAX_SHORTCUTS = 16,
    COLLECT_AFTER_BYTES = 2 * 1024 * 1024,
};

static const Part *part_of(const Earley *parser, GrammarPart id)
{
    return &parser->grammar->parts.items[id];
}

static size_t earley_bytes(const Earley *parser)
{
    return interner_bytes(&parser->contexts) + interner_bytes(&parser->states) +
           interner_bytes(&parser->endings) + LIST_BYTES(parser->infos) + LIST_BYTES(parser->rows) +
           LIST_BYTES(parser->predictions) + LIST_BYTES(parser->leaves);
}

static bool spend(Earley *parser, size_t steps)
{
    parser->steps += steps;
    parser->exhausted |= parser->steps > EARLEY_MAX_STEPS;
    return !parser->exhausted;
}

/* The state made of `parser->items`. */
static StateId add_state(Earley *parser)
{
    if (parser->items.count == 0 || parser->exhausted) {
        return STATE_DEAD;
    }
    int32_t id = intern(&parser->states, parser->items.items, LIST_BYTES(parser->items));
    if ((size_t)id == parser->infos.count) {
        StateRow row;
        memset(&row, 0xFF, sizeof row);
        LIST_PUSH(parser->rows, row);
        LIST_PUSH(parser->infos, (StateInfo){.prediction = -1});
        parser->exhausted = id + 1 == STATE_DEAD || earley_bytes(parser) > EARLEY_MAX_BYTES;
    }
    return (StateId)id;
}

const Item *earley_items(const Earley *parser, StateId state, size_t *count)
{
    const Item *items = interned(&parser->states, state, count);
    *count /= sizeof *items;
    return items;
}

static void schedule(Earley *parser, Progress progress)
{
    parser->steps += 8;
    intern(&parser->agenda, &progress, sizeof progress);
}

/* Whether nothing more can be added to the part. */
static bool has_ended(const Earley *parser, Progress progress)
{
    const Part *part = part_of(parser, progress.part);
    return progress.dot == DOT_ENDED ||
           (part->kind == PART_SEQUENCE && progress.dot == part->count) ||
           (part->kind == PART_REPEAT && progress.dot == part->max);
}

/* A context's own entries name it as CONTEXT_HERE. */
static Progress resume(const Waiting *waiting, int32_t context)
{
    Progress then = waiting->then;
    then.context = then.context == CONTEXT_HERE ? context : then.context;
    return then;
}

/* Leo's optimization: where a part's end can only lead to one other's, goes straight to that. So
 * right recursion does not lengthen the chain of contexts, and comes back to the same states. */
static Progress shortcut(Earley *parser, Progress then)
{
    for (int hop = 0; hop < MAX_SHORTCUTS && then.context >= 0 && has_ended(parser, then); hop++) {
        size_t size = 0;
        const Waiting *waiting = interned(&parser->contexts, then.context, &size);
        size_t count = size / sizeof *waiting;
        parser->steps += count / 4;
        const Waiting *only = NULL;
        for (size_t i = 0; i < count; i++) {
            if (waiting[i].child == then.part) {
                if (only) {
                    return then;
                }
                only = &waiting[i];
            }
        }
        assert(only);
        then = resume(only, then.context);
    }
    return then;
}

static void wait_for(Earley *parser, GrammarPart child, Progress then)
{
    if (part_of(parser, child)->productive) {
        Waiting waiting = {child, shortcut(parser, then)};
        LIST_PUSH(parser->waiting, waiting);
        schedule(parser, (Progress){child, 0, CONTEXT_HERE});
    }
}

/* Advances the parts that waited for one that has ended. */
static void complete(Earley *parser, Progress ended)
{
    size_t size = 0;
    const Waiting *waiting = interned(&parser->contexts, ended.context, &size);
    size_t count = size / sizeof *waiting;
    parser->steps += count / 4;
    for (size_t i = 0; i < count; i++) {
        if (waiting[i].child == ended.part) {
            schedule(parser, resume(&waiting[i], ended.context));
        }
    }
}

static void expand_repeat(Earley *parser, const Part *part, Progress progress)
{
    int32_t min = part_of(parser, part->children[0])->nullable ? 0 : part->min;
    if (progress.dot >= min) {
        schedule(parser, (Progress){progress.part, DOT_ENDED, progress.context});
    }
    progress.dot += part->max != GRAMMAR_UNBOUNDED || progress.dot < min;
    wait_for(parser, part->children[0], progress);
}

/* A part that could be empty is stepped over at once, so none is completed where it began. */
static void expand(Earley *parser, Progress progress, Prediction *prediction)
{
    const Part *part = part_of(parser, progress.part);
    if (has_ended(parser, progress)) {
        prediction->may_end |= progress.context == CONTEXT_TOP;
        if (progress.context >= 0) {
            complete(parser, progress);
        }
    } else if (part->kind == PART_SEQUENCE) {
        GrammarPart child = part->children[progress.dot++];
        wait_for(parser, child, progress);
        if (part_of(parser, child)->nullable) {
            schedule(parser, progress);
        }
    } else if (part->kind == PART_CHOICE) {
        progress.dot = DOT_ENDED;
        for (int32_t i = 0; i < part->count; i++) {
            wait_for(parser, part->children[i], progress);
        }
    } else if (part->kind == PART_REPEAT) {
        expand_repeat(parser, part, progress);
    } else {
        LIST_PUSH(parser->leaves, progress.part);
        if (part->kind == PART_LEXEME) {
            cursor_add_next_bytes(part->lexeme, &(Cursor){0}, &prediction->bytes);
        }
    }
}

/* The id of what follows from `parser->ended`. */
static int32_t add_prediction(Earley *parser)
{
    int32_t id = intern(&parser->endings, parser->ended.items, LIST_BYTES(parser->ended));
    if ((size_t)id < parser->predictions.count) {
        return id;
    }
    Prediction prediction = {.first_leaf = parser->leaves.count};
    interner_clear(&parser->agenda);
    parser->waiting.count = 0;
    for (size_t i = 0; i < parser->ended.count; i++) {
        schedule(parser, parser->ended.items[i]);
    }
    for (int32_t i = 0; i < interner_count(&parser->agenda) && spend(parser, 1); i++) {
        expand(parser, *(const Progress *)interned(&parser->agenda, i, NULL), &prediction);
    }
    prediction.leaf_count = parser->leaves.count - prediction.first_leaf;
    prediction.context =
        intern(&parser->contexts, parser->waiting.items, LIST_BYTES(parser->waiting));
    LIST_PUSH(parser->predictions, prediction);
    return id;
}

const Prediction *earley_predict(Earley *parser, StateId state)
{
    StateInfo *info = &parser->infos.items[state];
    if (info->prediction < 0) {
        size_t count = 0;
        const Item *items = earley_items(parser, state, &count);
        parser->ended.count = 0;
        for (size_t i = 0; i < count; i++) {
            const Part *part = part_of(parser, items[i].part);
            if (part->lexeme) {
                cursor_add_next_bytes(part->lexeme, &items[i].cursor, &info->bytes);
            }
            if (!part->lexeme || cursor_is_complete(part->lexeme, &items[i].cursor)) {
                int32_t dot = items[i].context == CONTEXT_TOP ? 0 : DOT_ENDED;
                LIST_PUSH(parser->ended, ((Progress){items[i].part, dot, items[i].context}));
            }
        }
        info->prediction = add_prediction(parser);
        byte_set_merge(&info->bytes, &parser->predictions.items[info->prediction].bytes);
    }
    return &parser->predictions.items[info->prediction];
}

static void step_item(Earley *parser, Item item, uint8_t byte)
{
    const Lexeme *lexeme = part_of(parser, item.part)->lexeme;
    if (!lexeme || !cursor_step(lexeme, &item.cursor, byte)) {
        return;
    }
    /* A lexeme that can start again in the same context would otherwise pile up copies. */
    for (size_t i = 0; i < parser->items.count; i++) {
        const Item *other = &parser->items.items[i];
        if (other->part == item.part && memcmp(other, &item, sizeof item) == 0) {
            return;
        }
    }
    parser->steps += parser->items.count / 4;
    LIST_PUSH(parser->items, item);
}

StateId earley_compute_step(Earley *parser, StateId state, uint8_t byte)
{
    const Prediction *prediction = earley_predict(parser, state);
    parser->items.count = 0;
    if (byte_set_has(&parser->infos.items[state].bytes, byte)) {
        size_t count = 0;
        const Item *items = earley_items(parser, state, &count);
        for (size_t i = 0; i < count && spend(parser, 2); i++) {
            step_item(parser, items[i], byte);
        }
        count = byte_set_has(&prediction->bytes, byte) ? prediction->leaf_count : 0;
        for (size_t i = 0; i < count && spend(parser, 2); i++) {
            GrammarPart leaf = parser->leaves.items[prediction->first_leaf + i];
            step_item(parser, (Item){.part = leaf, .context = prediction->context}, byte);
        }
    }
    StateId next = add_state(parser);
    parser->rows.items[state].next[byte] = next;
    return next;
}

static void load_items(Earley *parser, StateId state)
{
    size_t count = 0;
    const Item *items = state == STATE_DEAD ? NULL : earley_items(parser, state, &count);
    parser->items.count = 0;
    for (size_t i = 0; i < count; i++) {
        LIST_PUSH(parser->items, items[i]);
    }
}

StateId earley_step_token(Earley *parser, StateId state, int32_t token, StateId as_text)
{
    const Prediction *prediction = earley_predict(parser, state);
    load_items(parser, as_text);
    for (size_t i = 0; i < prediction->leaf_count; i++) {
        GrammarPart leaf = parser->leaves.items[prediction->first_leaf + i];
        if (part_of(parser, leaf)->kind == PART_TOKEN && part_of(parser, leaf)->token == token) {
            LIST_PUSH(parser->items, ((Item){.part = leaf, .context = prediction->context}));
        }
    }
    return add_state(parser);
}

StateId earley_representative(Earley *parser, StateId state, int32_t horizon)
{
    load_items(parser, state);
    for (size_t i = 0; i < parser->items.count; i++) {
        Item *item = &parser->items.items[i];
        const Lexeme *lexeme = part_of(parser, item->part)->lexeme;
        if (lexeme) {
            cursor_forget_length(lexeme, &item->cursor, horizon);
        }
    }
    return add_state(parser);
}

/* Keeps the contexts that `parser->items` lead to, and renumbers them. A context names only older
 * ones, so one pass down marks them and one pass up moves them. */
static void collect_contexts(Earley *parser)
{
    int32_t count = interner_count(&parser->contexts);
    bool *needed = memory_new((size_t)count + 1, sizeof *needed);
    int32_t *moved = memory_new((size_t)count + 1, sizeof *moved);
    for (size_t i = 0; i < parser->items.count; i++) {
        needed[MAX(parser->items.items[i].context, 0)] = true;
    }
    for (int32_t id = count; id-- > 0;) {
        size_t size = 0;
        const Waiting *waiting = interned(&parser->contexts, id, &size);
        for (size_t i = 0; needed[id] && i < size / sizeof *waiting; i++) {
            needed[MAX(waiting[i].then.context, 0)] = true;
        }
    }
    Interner kept = {0};
    for (int32_t id = 0; id < count; id++) {
        if (!needed[id]) {
            continue;
        }
        size_t size = 0;
        const Waiting *waiting = interned(&parser->contexts, id, &size);
        parser->waiting.count = 0;
        for (size_t i = 0; i < size / sizeof *waiting; i++) {
            Waiting entry = waiting[i];
            entry.then.context =
                entry.then.context < 0 ? entry.then.context : moved[entry.then.context];
            LIST_PUSH(parser->waiting, entry);
        }
        moved[id] = intern(&kept, parser->waiting.items, size);
    }
    for (size_t i = 0; i < parser->items.count; i++) {
        int32_t *context = &parser->items.items[i].context;
        *context = *context < 0 ? *context : moved[*context];
    }
    interner_free(&parser->contexts);
    parser->contexts = kept;
    free(needed);
    free(moved);
}

void earley_recover(Earley *parser, StateId *state)
{
    parser->steps = 0;
    parser->exhausted = false;
    load_items(parser, *state);
    collect_contexts(parser);
    interner_clear(&parser->states);
    interner_clear(&parser->endings);
    parser->infos.count = 0;
    parser->rows.count = 0;
    parser->predictions.count = 0;
    parser->leaves.count = 0;
    *state = add_state(parser);
    parser->kept_bytes = earley_bytes(parser);
}

bool earley_begin(Earley *parser, StateId *state)
{
    parser->steps = 0;
    size_t threshold =
        parser->kept_bytes + MAX(parser->kept_bytes / 4, (size_t)COLLECT_AFTER_BYTES);
    if (parser->exhausted || earley_bytes(parser) < threshold) {
        return false;
    }
    earley_recover(parser, state);
    return true;
}

StateId earley_start(Earley *parser, const Grammar *grammar)
{
    parser->grammar = grammar;
    LIST_PUSH(parser->items, ((Item){.part = grammar->start, .context = CONTEXT_TOP}));
    return add_state(parser);
}

void earley_free(Earley *parser)
{
    interner_free(&parser->contexts);
    interner_free(&parser->states);
    interner_free(&parser->endings);
    interner_free(&parser->agenda);
    free(parser->infos.items);
    free(parser->rows.items);
    free(parser->predictions.items);
    free(parser->leaves.items);
    free(parser->waiting.items);
    free(parser->ended.items);
    free(parser->items.items);
}
