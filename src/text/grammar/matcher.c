/* Turns the parser's steps on bytes into masks of tokens. */
#include <string.h>

#include "text/grammar/earley.h"
#include "text/grammar/vocabulary.h"

enum {
    SAVED_MASKS = 8,
    WORTH_SAVING_NODES = 1000, /* a shorter walk is too quick to deserve a place */
};

typedef struct {
    StateId state; /* STATE_DEAD if unused */
    uint32_t *words;
} SavedMask;

struct Matcher {
    const GrammarVocabulary *vocabulary;
    Earley parser;
    StateId state;
    StateId mark;       /* STATE_DEAD if there is none */
    bool was_exhausted; /* at the mark */
    bool may_end;
    SavedMask saved[SAVED_MASKS];
    size_t saves;
};

static void forget_masks(Matcher *matcher)
{
    for (size_t i = 0; i < SAVED_MASKS; i++) {
        matcher->saved[i].state = STATE_DEAD;
    }
}

static void move_to(Matcher *matcher, StateId state)
{
    matcher->state = state;
    matcher->may_end = earley_predict(&matcher->parser, state)->may_end;
}

Matcher *matcher_create(const Grammar *grammar)
{
    Matcher *matcher = memory_new(1, sizeof *matcher);
    matcher->vocabulary = grammar->vocabulary;
    matcher->mark = STATE_DEAD;
    forget_masks(matcher);
    move_to(matcher, earley_start(&matcher->parser, grammar));
    return matcher;
}

void matcher_free(Matcher *matcher)
{
    if (!matcher) {
        return;
    }
    for (size_t i = 0; i < SAVED_MASKS; i++) {
        free(matcher->saved[i].words);
    }
    earley_free(&matcher->parser);
    free(matcher);
}

/* Returns whether the matcher is still within its limits. */
static bool begin(Matcher *matcher)
{
    if (matcher->mark != STATE_DEAD) {
        matcher->parser.steps = 0; /* a collection would lose the mark */
    } else if (earley_begin(&matcher->parser, &matcher->state)) {
        forget_masks(matcher);
    }
    return !matcher->parser.exhausted;
}

/* Allows the trie's tokens that fit, except that it may pass over those of up to `known`
 * characters. Returns the number of nodes that it tried. */
static size_t walk(Matcher *matcher, StateId state, const TokenTrie *trie, int known,
                   uint32_t *mask)
{
    StateId path[TEXT_TOKEN_MAX_BYTES + 1];
    path[0] = state;
    size_t tried = 0;
    const TokenNode *nodes = trie->items;
    for (size_t index = 0, count = trie->count; index < count; tried++) {
        TokenNode node = nodes[index];
        StateId next = node.longest > known
                           ? earley_step(&matcher->parser, path[node.depth], node.byte)
                           : STATE_DEAD;
        if (next == STATE_DEAD) {
            index = node.after;
            continue;
        }
        path[node.depth + 1] = next;
        if (node.token >= 0) {
            mask_allow(mask, node.token);
        }
        index++;
    }
    return tried;
}

/* What is known of a state with no walk. */
typedef struct {
    int runs[SLICE_COUNT]; /* as cursor_sure_run(), for all its lexemes together */
    bool needs_walk[TRIE_COUNT];
} Survey;

static void survey_lexeme(Survey *survey, const Lexeme *lexeme, const Cursor *cursor)
{
    for (int slice = 0; slice < SLICE_COUNT; slice++) {
        bool exact = false;
        int run = cursor_sure_run(lexeme, cursor, slice, &exact);
        survey->runs[slice] = MAX(survey->runs[slice], run);
        survey->needs_walk[slice] |= !exact;
    }
    survey->needs_walk[TRIE_CONTROL] |= !lexeme_is_quoted(lexeme);
    survey->needs_walk[TRIE_REST] = true;
}

/* Looks at the lexemes in progress and the leaves that may start, and allows those that are tokens.
 */
static Survey survey_state(Matcher *matcher, StateId state, uint32_t *mask)
{
    Earley *parser = &matcher->parser;
    const Part *parts = parser->grammar->parts.items;
    const Prediction *prediction = earley_predict(parser, state);
    Survey survey = {0};
    size_t count = 0;
    const Item *items = earley_items(parser, state, &count);
    for (size_t i = 0; i < count; i++) {
        if (parts[items[i].part].lexeme) {
            survey_lexeme(&survey, parts[items[i].part].lexeme, &items[i].cursor);
        }
    }
    for (size_t i = 0; i < prediction->leaf_count; i++) {
        const Part *leaf = &parts[parser->leaves.items[prediction->first_leaf + i]];
        if (leaf->lexeme) {
            survey_lexeme(&survey, leaf->lexeme, &(Cursor){0});
        } else {
            mask_allow(mask, leaf->token);
        }
    }
    return survey;
}

static size_t compute_mask(Matcher *matcher, StateId state, uint32_t *mask)
{
    const GrammarVocabulary *vocabulary = matcher->vocabulary;
    memset(mask, 0, vocabulary->mask_words * sizeof *mask);
    Survey survey = survey_state(matcher, state, mask);
    for (int slice = 0; slice < SLICE_COUNT; slice++) {
        mask_allow_slice(vocabulary, slice, survey.runs[slice], mask);
    }
    size_t tried = 0;
    for (int trie = 0; trie < TRIE_COUNT; trie++) {
        if (survey.needs_walk[trie]) {
            int known = trie < SLICE_COUNT ? survey.runs[trie] : 0;
            tried += walk(matcher, state, &vocabulary->tries[trie], known, mask);
        }
    }
    return tried;
}

static void recall_or_compute_mask(Matcher *matcher, StateId state, uint32_t *mask)
{
    size_t words = matcher->vocabulary->mask_words;
    for (size_t i = 0; i < SAVED_MASKS; i++) {
        if (matcher->saved[i].state == state) {
            memcpy(mask, matcher->saved[i].words, words * sizeof *mask);
            return;
        }
    }
    if (compute_mask(matcher, state, mask) >= WORTH_SAVING_NODES) {
        SavedMask *saved = &matcher->saved[matcher->saves++ % SAVED_MASKS];
        saved->state = state;
        saved->words = saved->words ? saved->words : memory_resize(NULL, words, sizeof *mask);
        memcpy(saved->words, mask, words * sizeof *mask);
    }
}

bool matcher_fill_mask(Matcher *matcher, uint32_t *mask)
{
    size_t words = matcher->vocabulary->mask_words;
    begin(matcher);
    StateId state =
        earley_representative(&matcher->parser, matcher->state, matcher->vocabulary->longest);
    if (state != STATE_DEAD) {
        recall_or_compute_mask(matcher, state, mask);
    }
    if (matcher->parser.exhausted) {
        memset(mask, 0, words * sizeof *mask);
    }
    for (size_t i = 0; i < words; i++) {
        if (mask[i]) {
            return true;
        }
    }
    return false;
}

static StateId step_over(Matcher *matcher, const char *text, size_t size)
{
    StateId state = matcher->state;
    for (size_t i = 0; i < size && state != STATE_DEAD; i++) {
        state = earley_step(&matcher->parser, state, (uint8_t)text[i]);
    }
    return state;
}

static bool move_if_alive(Matcher *matcher, StateId state)
{
    if (state != STATE_DEAD) {
        move_to(matcher, state);
    }
    return state != STATE_DEAD;
}

bool matcher_accept(Matcher *matcher, int32_t token)
{
    const GrammarVocabulary *vocabulary = matcher->vocabulary;
    if (token < 0 || token >= vocabulary->size || !begin(matcher)) {
        return false;
    }
    size_t start = vocabulary->offsets[token];
    size_t size = vocabulary->offsets[token + 1] - start;
    StateId state =
        size > 0 ? step_over(matcher, vocabulary->bytes.data + start, size) : STATE_DEAD;
    return move_if_alive(matcher,
                         earley_step_token(&matcher->parser, matcher->state, token, state));
}

bool matcher_accept_text(Matcher *matcher, const char *text, size_t size)
{
    return begin(matcher) && move_if_alive(matcher, step_over(matcher, text, size));
}

void matcher_mark(Matcher *matcher)
{
    matcher->mark = matcher->state;
    matcher->was_exhausted = matcher->parser.exhausted;
}

void matcher_rewind(Matcher *matcher)
{
    StateId state = matcher->mark;
    matcher->mark = STATE_DEAD;
    if (matcher->parser.exhausted && !matcher->was_exhausted) {
        earley_recover(&matcher->parser, &state);
        forget_masks(matcher);
    }
    move_to(matcher, state);
}

bool matcher_may_end(const Matcher *matcher)
{
    return matcher->may_end && !matcher->parser.exhausted;
}
