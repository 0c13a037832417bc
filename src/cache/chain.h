/* What a sequence's state is a function of, and the keys that name it: its tokens, and the type of
 * the row that read each of them, and the images that some of them stand for.
 *
 * A key has two SHA-256 chains with a link for each page, one over tokens and one over row types.
 * They are apart because a new prompt is looked up by its tokens alone, and then takes the row
 * types of what it finds. An image joins the first chain at its first row.
 * Only chain_init() and chain_mark() allocate. */
#pragma once

#include "base/digest.h"
#include "kernels/step.h"

/* Of a sequence's first rows. */
typedef struct {
    Digest tokens;
    Digest types; /* all zero as long as there are only prompt rows */
} CacheKey;

/* Bit i is set if a page's row i is a generated row. */
typedef uint64_t RowTypes;

enum {
    CHAIN_MAX_MARKS = 4096,
};

/* Where an image starts, and the hash of all that its rows depend on. */
typedef struct {
    int32_t position;
    Digest key;
} ChainMark;

typedef struct {
    const int32_t *tokens; /* borrowed */
    RowTypes *types;       /* one for each page */
    CacheKey *keys;        /* keys[i] is that of the first i pages */
    int keyed_pages;
    ChainMark *marks; /* by position */
    int mark_count;
} Chain;

/* The rows from prompt_length on are generated rows. */
void chain_init(Chain *chain, const int32_t *tokens, int prompt_length, int max_rows);
void chain_free(Chain *chain);

/* Before any key is made: copies the marks. With NULL it only makes room for so many. */
void chain_mark(Chain *chain, const ChainMark *marks, int count);

/* Copies the first rows, with keys for all of their whole pages. `tokens` are `to`'s own, and it
 * has room for the marks. */
void chain_copy(Chain *to, int32_t *tokens, const Chain *from, int rows);

/* Starts the keys. `identity` stands for all that results depend on besides the rows. */
void chain_seed(Chain *chain, Digest identity, const char *salt);

/* Makes the keys of this many pages, whose tokens are known. */
void chain_key_pages(Chain *chain, int pages);

/* Makes the keys again after a change to `types`. */
void chain_rekey_types(Chain *chain);

/* The whole pages among the rows have their keys. */
CacheKey chain_key(const Chain *chain, int rows);

/* The types in the page where the rows end, of those rows only. */
RowTypes chain_last_types(const Chain *chain, int rows);

/* How many keyed pages at the start of both hold the same tokens. */
int chain_common_pages(const Chain *a, const Chain *b);

static inline bool chain_is_generated(const Chain *chain, int position)
{
    return (chain->types[position / PAGE_TOKENS] >> (position % PAGE_TOKENS)) & 1;
}

/* The first row after `position` that has the other type, or `limit` if that is less. */
int chain_type_end(const Chain *chain, int position, int limit);
