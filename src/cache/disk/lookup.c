/* Looking a chain up in the index, by the rules of cache/find.c.
 *
 * The index only suggests. What is found is rebuilt from the chain's tokens and the stored row
 * types, and counts only if that gives the name of the page that was suggested. */
#include "cache/disk/index.h"

typedef struct {
    Database *index;
    const BlockLayout *layout;
    const CacheQuery *query;
    Manifest *found;
} Search;

/* Gives the chain the types of the page with this name, and of its ancestors. */
static void read_types(Database *index, Digest name, int pages, Chain *chain)
{
    for (int i = pages - 1; i >= 0; i--) {
        Query row =
            SQL_QUERY(index, "SELECT parent, types FROM block WHERE name = ?", SQL_DIGEST(&name));
        if (!query_next(row)) {
            database_condemn(index);
            return;
        }
        name = query_digest(row, 0);
        chain->types[i] = (RowTypes)query_number(row, 1);
    }
}

/* Fills in the pages of a manifest that has its rows. */
static bool describe_pages(const Search *search, const Digest *last_page)
{
    Manifest *found = search->found;
    int pages = manifest_page_count(found);
    int whole = found->rows / PAGE_TOKENS;
    Chain chain;
    chain_init(&chain, search->query->chain->tokens, found->rows, found->rows);
    chain_mark(&chain, search->query->chain->marks, search->query->chain->mark_count);
    memcpy(chain.keys, search->query->chain->keys, (whole + 1) * sizeof *chain.keys);
    chain.keyed_pages = whole;
    read_types(search->index, *last_page, pages, &chain);
    chain_rekey_types(&chain);
    for (int i = 0; i < pages; i++) {
        int end = manifest_page_end(found, i);
        found->pages[i] = (PageName){chain_key(&chain, end), chain_last_types(&chain, end)};
    }
    chain_free(&chain);

    Digest name = block_page_name(search->layout, &found->pages[pages - 1].key);
    if (!digest_equal(&name, last_page)) {
        database_condemn(search->index);
    }
    return database_is_well(search->index);
}

static bool checkpoint_at(const Search *search, int rows)
{
    CacheKey key = chain_key(search->query->chain, rows);
    Digest prefix = block_prefix(search->layout, &key.tokens);
    Digest own_name = block_page_name(search->layout, &key);
    Query pages =
        SQL_QUERY(search->index, "SELECT name, types FROM block WHERE prefix = ? AND listed = 1",
                  SQL_DIGEST(&prefix));
    while (query_next(pages)) {
        Digest name = query_digest(pages, 0);
        bool ends_in_prompt_row =
            !(((RowTypes)query_number(pages, 1) >> ((rows - 1) % PAGE_TOKENS)) & 1);
        CheckpointLabel label = index_label(search->index, &name);
        bool has_state = search->layout->snapshot_bytes == 0 || label.kind != CHECKPOINT_NONE;
        bool matches = search->query->match == MATCH_TYPES
                           ? digest_equal(&name, &own_name)
                           : ends_in_prompt_row || label.kind == CHECKPOINT_RESPONSE;
        if (has_state && matches) {
            search->found->rows = rows;
            search->found->label = label;
            return describe_pages(search, &name);
        }
    }
    return false;
}

/* Among the checkpoints with exactly this many whole pages. */
static bool checkpoint_after(const Search *search, int pages)
{
    const CacheQuery *query = search->query;
    int first = pages * PAGE_TOKENS;
    int least = MAX(first, query->beyond + 1);
    Digest stem = index_stem(search->layout, pages, &query->chain->keys[pages].tokens);
    for (int most = MIN(first + PAGE_TOKENS - 1, query->rows); most >= least;) {
        int64_t rows = query_single(
            SQL_QUERY(search->index,
                      "SELECT max(row_count) FROM checkpoint WHERE stem = ? AND row_count <= ?",
                      SQL_DIGEST(&stem), SQL_NUMBER(most)));
        if (rows < least || rows > most) {
            break;
        }
        if (checkpoint_at(search, (int)rows)) {
            return true;
        }
        most = (int)rows - 1;
    }
    return search->layout->snapshot_bytes == 0 && first == least && checkpoint_at(search, first);
}

/* How many whole pages are listed, with any row types, if that is more than `least`. */
static int listed_pages(const Search *search, int least, int most)
{
    while (least < most) {
        int middle = (least + most + 1) / 2;
        Digest prefix = block_prefix(search->layout, &search->query->chain->keys[middle].tokens);
        if (query_single(SQL_QUERY(search->index,
                                   "SELECT 1 FROM block WHERE prefix = ? AND listed = 1",
                                   SQL_DIGEST(&prefix)))) {
            least = middle;
        } else {
            most = middle - 1;
        }
    }
    return most;
}

bool index_find(Database *index, const BlockLayout *layout, const CacheQuery *query,
                Manifest *found)
{
    assert(query->beyond >= 0);
    Search search = {index, layout, query, found};
    int least = query->beyond / PAGE_TOKENS;
    int most = MIN(query->rows / PAGE_TOKENS, query->chain->keyed_pages);
    for (int pages = listed_pages(&search, least, most); pages >= least; pages--) {
        if (checkpoint_after(&search, pages)) {
            return true;
        }
    }
    return false;
}
