/* A lexeme is a grammar's leaf: the texts that a Dfa accepts, within bounds on their length, in one
 * of several spellings. The length is a counter beside the Dfa, and UTF-8 and escapes are decoded
 * as bytes arrive, so that neither multiplies the states. lexeme.c builds one; cursor.c runs it. */
#pragma once

#include "text/grammar/dfa.h"
#include "text/grammar/slices.h"

enum {
    LENGTH_UNBOUNDED = 1 << 30,
    LEXEME_MAX_TABLE = 4 * 1000 * 1000, /* states times (min_length + 1) */
};

typedef enum {
    SPELLING_BYTES, /* the Dfa's characters are bytes */
    SPELLING_UTF8,
    SPELLING_JSON,      /* a string in quotes, with any escapes */
    SPELLING_JSON_WORD, /* the same for a key or an enum: no needless escapes of ASCII */
} Spelling;

typedef struct {
    const Dfa *dfa;
    int32_t min_length; /* in characters */
    int32_t max_length; /* or LENGTH_UNBOUNDED */
    Spelling spelling;
} Language;

typedef struct {
    uint64_t words[4];
} ByteSet;

typedef struct {
    ByteSet starts;            /* at least the bytes with which a next character can start */
    uint8_t runs[SLICE_COUNT]; /* the Dfa survives any so many characters of the slice */
} StateHints;

typedef struct {
    Dfa dfa; /* every edge leads on to acceptance */
    int32_t min_length;
    int32_t max_length;
    Spelling spelling;
    /* [min_length + 1][states]: the fewest characters, but at least `row` of them, that lead from
     * the state to acceptance; LENGTH_UNBOUNDED if none do. */
    const int32_t *shortest;
    int32_t slack; /* the most by which an entry of `shortest` exceeds its row */
    const StateHints *hints;
} Lexeme;

/* In `arena`. NULL if the language is empty, or the workspace has failed. */
const Lexeme *lexeme_create(Workspace *workspace, Arena *arena, const Language *language);

/* The least that it takes of the arena, for an automaton of this size. */
size_t lexeme_bytes(size_t states, size_t edges);

static inline bool lexeme_is_quoted(const Lexeme *lexeme)
{
    return lexeme->spelling == SPELLING_JSON || lexeme->spelling == SPELLING_JSON_WORD;
}

/* Whether a text that is in `state` after `length` characters can be completed. */
static inline bool lexeme_viable(const Lexeme *lexeme, int32_t state, int32_t length)
{
    size_t row = (size_t)MAX(lexeme->min_length - length, 0);
    int32_t rest = lexeme->shortest[row * (size_t)lexeme->dfa.state_count + (size_t)state];
    return rest < LENGTH_UNBOUNDED && length + rest <= lexeme->max_length;
}

/* A place within a lexeme, from which it can always be completed. A zeroed one is the start. */
typedef struct {
    int32_t state;
    int32_t length; /* it stops at min_length if there is no upper bound */
    int32_t value;  /* the bits so far of a character that is partly read */
    uint16_t phase;
    uint16_t left; /* the bytes or digits that the character still lacks */
} Cursor;

/* Returns false, leaving the cursor spoilt, if no text of the lexeme goes on with this byte. */
bool cursor_step(const Lexeme *lexeme, Cursor *cursor, uint8_t byte);

bool cursor_is_complete(const Lexeme *lexeme, const Cursor *cursor);

/* Adds at least the bytes that cursor_step() would take. */
void cursor_add_next_bytes(const Lexeme *lexeme, const Cursor *cursor, ByteSet *bytes);

/* A length up to which the cursor is sure to take any run of the slice's characters. Sets `*exact`
 * if it is also sure that no longer run can follow, in this lexeme or after it. */
int cursor_sure_run(const Lexeme *lexeme, const Cursor *cursor, int slice, bool *exact);

/* Winds the length back to the least one, if that makes no difference to the next `horizon` bytes.
 */
void cursor_forget_length(const Lexeme *lexeme, Cursor *cursor, int32_t horizon);

static inline void byte_set_add(ByteSet *set, int byte)
{
    set->words[byte / 64] |= 1ULL << (byte % 64);
}

static inline bool byte_set_has(const ByteSet *set, int byte)
{
    return set->words[byte / 64] >> (byte % 64) & 1;
}

static inline void byte_set_merge(ByteSet *set, const ByteSet *other)
{
    for (size_t i = 0; i < COUNT_OF(set->words); i++) {
        set->words[i] |= other->words[i];
    }
}
