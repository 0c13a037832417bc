#include "cache/chain.h"

#include <stdlib.h>

#include "base/memory.h"

#define ALL_GENERATED (~(RowTypes)0)

static_assert(PAGE_TOKENS == 8 * sizeof(RowTypes), "a bit for each row of a page");

void chain_init(Chain *chain, const int32_t *tokens, int prompt_length, int max_rows)
{
    int pages = max_rows / PAGE_TOKENS + 1;
    *chain = (Chain){
        .tokens = tokens,
        .types = memory_new(pages, sizeof *chain->types),
        .keys = memory_new(pages, sizeof *chain->keys),
    };
    int first = prompt_length / PAGE_TOKENS;
    chain->types[first] = ALL_GENERATED << (prompt_length % PAGE_TOKENS);
    for (int page = first + 1; page < pages; page++) {
        chain->types[page] = ALL_GENERATED;
    }
}

void chain_free(Chain *chain)
{
    free(chain->types);
    free(chain->keys);
    free(chain->marks);
}

static void copy_marks(Chain *chain, const ChainMark *marks, int count)
{
    for (int i = 0; i < count; i++) {
        chain->marks[i] = marks[i];
    }
    chain->mark_count = count;
}

void chain_mark(Chain *chain, const ChainMark *marks, int count)
{
    assert(!chain->marks && count <= CHAIN_MAX_MARKS);
    chain->marks = memory_new(count, sizeof *chain->marks);
    copy_marks(chain, marks, marks ? count : 0);
}

void chain_copy(Chain *to, int32_t *tokens, const Chain *from, int rows)
{
    int pages = rows / PAGE_TOKENS;
    to->keyed_pages = MIN(from->keyed_pages, pages);
    memcpy(tokens, from->tokens, rows * sizeof *tokens);
    memcpy(to->types, from->types, (pages + 1) * sizeof *to->types);
    memcpy(to->keys, from->keys, (to->keyed_pages + 1) * sizeof *to->keys);
    copy_marks(to, from->marks, from->mark_count);
    chain_key_pages(to, pages);
}

void chain_seed(Chain *chain, Digest identity, const char *salt)
{
    const char *text = salt ? salt : "";
    chain->keys[0].tokens = digest_extend(identity, text, strlen(text));
}

RowTypes chain_last_types(const Chain *chain, int rows)
{
    int last = rows - 1;
    RowTypes among_rows = ALL_GENERATED >> (PAGE_TOKENS - 1 - last % PAGE_TOKENS);
    return chain->types[last / PAGE_TOKENS] & among_rows;
}

/* The first at or after a position. */
static int find_mark(const Chain *chain, int position)
{
    int low = 0;
    for (int high = chain->mark_count; low < high;) {
        int middle = (low + high) / 2;
        if (chain->marks[middle].position < position) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

/* No token is negative, so this link can pass for no page's. */
static Digest link_mark(Digest link, ChainMark mark)
{
    mark.position = ~mark.position;
    return digest_extend(link, &mark, sizeof mark);
}

/* These two make the link of the page where the rows end. */
static Digest link_tokens(const Chain *chain, int rows)
{
    int page = (rows - 1) / PAGE_TOKENS;
    int first = page * PAGE_TOKENS;
    Digest link = digest_extend(chain->keys[page].tokens, chain->tokens + first,
                                (rows - first) * sizeof *chain->tokens);
    for (int i = find_mark(chain, first); i < chain->mark_count && chain->marks[i].position < rows;
         i++) {
        link = link_mark(link, chain->marks[i]);
    }
    return link;
}

static Digest link_types(const Chain *chain, int rows)
{
    int page = (rows - 1) / PAGE_TOKENS;
    RowTypes types = chain_last_types(chain, rows);
    if (types == 0) {
        return chain->keys[page].types;
    }
    const uint64_t link[] = {page, types};
    return digest_extend(chain->keys[page].types, link, sizeof link);
}

CacheKey chain_key(const Chain *chain, int rows)
{
    if (rows % PAGE_TOKENS == 0 && rows / PAGE_TOKENS <= chain->keyed_pages) {
        return chain->keys[rows / PAGE_TOKENS];
    }
    assert((rows - 1) / PAGE_TOKENS <= chain->keyed_pages);
    return (CacheKey){link_tokens(chain, rows), link_types(chain, rows)};
}

void chain_key_pages(Chain *chain, int pages)
{
    while (chain->keyed_pages < pages) {
        int next = chain->keyed_pages + 1;
        chain->keys[next] = chain_key(chain, next * PAGE_TOKENS);
        chain->keyed_pages = next;
    }
}

void chain_rekey_types(Chain *chain)
{
    for (int pages = 1; pages <= chain->keyed_pages; pages++) {
        chain->keys[pages].types = link_types(chain, pages * PAGE_TOKENS);
    }
}

static bool share_pages(const Chain *a, const Chain *b, int pages)
{
    return digest_equal(&a->keys[pages].tokens, &b->keys[pages].tokens);
}

int chain_common_pages(const Chain *a, const Chain *b)
{
    int most = MIN(a->keyed_pages, b->keyed_pages);
    if (most == 0 || !share_pages(a, b, 1)) {
        return 0;
    }
    int least = 1;
    while (least < most) {
        int middle = (least + most + 1) / 2;
        if (share_pages(a, b, middle)) {
            least = middle;
        } else {
            most = middle - 1;
        }
    }
    return least;
}

int chain_type_end(const Chain *chain, int position, int limit)
{
    bool generated = chain_is_generated(chain, position);
    while (position < limit && chain_is_generated(chain, position) == generated) {
        position++;
    }
    return position;
}
