/* A cached page stays while it has a user, a child, or a place in an eviction queue. Whoever uses a
 * page uses its ancestors too, so emptying the queues would free every idle page. */
#include <stdlib.h>

#include "base/memory.h"
#include "cache/cache_internal.h"

void cache_init(Cache *cache, const CacheOptions *options, int slots)
{
    *cache = (Cache){
        .options = *options,
        .next_part = memory_new(options->page_count, sizeof *cache->next_part),
        .copy_capacity = cache_max_copies(options, slots),
    };
    cache->copies = memory_new(cache->copy_capacity, sizeof *cache->copies);
    page_pool_init(&cache->pool, options->page_count);
    tree_init(&cache->tree, options->page_count);
    TAILQ_INIT(&cache->superseded);
    TAILQ_INIT(&cache->current);
    TAILQ_INIT(&cache->unsent);
}

void cache_free(Cache *cache)
{
    cache_clear_copies(cache);
    assert(cache->pool.used_count == 0);
    tree_free(&cache->tree);
    page_pool_free(&cache->pool);
    free(cache->copies);
    free(cache->next_part);
}

/* ---- Eviction ---- */

/* NULL takes it out of its queue. */
static void move_to_queue(CachedPage *checkpoint, EvictionQueue *queue)
{
    if (checkpoint->queue) {
        TAILQ_REMOVE(checkpoint->queue, checkpoint, link);
    }
    checkpoint->queue = queue;
    if (queue) {
        TAILQ_INSERT_TAIL(queue, checkpoint, link);
    }
}

void cache_touch(Cache *cache, CachedPage *checkpoint)
{
    move_to_queue(checkpoint, &cache->current);
}

void cache_label(Cache *cache, CachedPage *checkpoint, CheckpointLabel label)
{
    label.kind = MAX(label.kind, checkpoint->label.kind);
    checkpoint->label = label;
    cache_touch(cache, checkpoint);
}

/* Without snapshots, a conversation's earlier checkpoints are pages of its later ones. */
void cache_supersede(Cache *cache, CheckpointLabel turn, int last_user)
{
    if (cache->options.snapshot_pages == 0 || turn.previous_turn == turn.request) {
        return;
    }
    CachedPage *next = NULL;
    for (CachedPage *checkpoint = TAILQ_FIRST(&cache->current); checkpoint; checkpoint = next) {
        next = TAILQ_NEXT(checkpoint, link);
        CheckpointLabel *label = &checkpoint->label;
        if (label->request != turn.previous_turn || label->kind >= CHECKPOINT_BRANCH) {
            continue;
        }
        if (checkpoint_may_be_a_fork(label, turn.last_user, last_user)) {
            label->request = turn.request; /* so that the next turn decides again */
            cache_touch(cache, checkpoint);
        } else {
            move_to_queue(checkpoint, &cache->superseded);
        }
    }
}

/* Frees the page and its ancestors, as far as nothing keeps them. */
static void prune(Cache *cache, CachedPage *page)
{
    while (page != &cache->tree.root && page->child_count == 0 && !page->queue) {
        int32_t number = tree_page_number(&cache->tree, page);
        if (page_pool_is_used(&cache->pool, number)) {
            return;
        }
        CachedPage *parent = page->parent;
        tree_remove(&cache->tree, page);
        page_pool_set_cached(&cache->pool, number, false);
        page = parent;
    }
}

static CachedPage *first_unpinned(const EvictionQueue *queue)
{
    CachedPage *checkpoint = TAILQ_FIRST(queue);
    while (checkpoint && checkpoint->pins > 0) {
        checkpoint = TAILQ_NEXT(checkpoint, link);
    }
    return checkpoint;
}

CachedPage *cache_next_victim(const Cache *cache)
{
    CachedPage *checkpoint = first_unpinned(&cache->superseded);
    checkpoint = checkpoint ? checkpoint : first_unpinned(&cache->current);
    assert(checkpoint);
    return checkpoint;
}

void cache_evict(Cache *cache, CachedPage *checkpoint)
{
    int32_t page = checkpoint->first_part;
    for (int part = 0; part < cache->options.snapshot_pages; part++) {
        page_pool_set_cached(&cache->pool, page, false);
        page = cache->next_part[page];
    }
    checkpoint->label = (CheckpointLabel){0};
    checkpoint->write_failed = false;
    move_to_queue(checkpoint, NULL);
    cache_set_unsent(cache, checkpoint, false);
    prune(cache, checkpoint);
}

/* ---- Pages ---- */

static bool must_evict(const Cache *cache)
{
    const PagePool *pool = &cache->pool;
    int max_idle = cache->options.max_idle_pages;
    bool may_touch_more =
        pool->first_untouched < pool->page_count && (max_idle == 0 || pool->idle_count <= max_idle);
    return pool->freed_count == 0 && !may_touch_more;
}

static int32_t take_page(Cache *cache)
{
    while (must_evict(cache)) {
        cache_evict(cache, cache_next_victim(cache));
    }
    return page_pool_take(&cache->pool);
}

void cache_drop_page(Cache *cache, int32_t number)
{
    page_pool_drop(&cache->pool, number);
    CachedPage *page = &cache->tree.pages[number];
    if (page->end == 0) {
        return;
    }
    if (cache->options.snapshot_pages == 0) {
        cache_touch(cache, page);
    } else {
        prune(cache, page);
    }
}

void cache_exchange_page(Cache *cache, int32_t *entry, const CachedPage *page)
{
    int32_t number = tree_page_number(&cache->tree, page);
    page_pool_hold(&cache->pool, number);
    page_pool_drop(&cache->pool, *entry);
    *entry = number;
}

bool cache_extend(Cache *cache, PageTable *table, int count)
{
    assert(count <= table->capacity);
    if (count - table->count > cache_available_pages(cache)) {
        return false;
    }
    while (table->count < count) {
        table->pages[table->count++] = take_page(cache);
    }
    return true;
}

/* From the end, so that a prefix is evicted from its end. */
void cache_release(Cache *cache, PageTable *table)
{
    while (table->count > 0) {
        cache_drop_page(cache, table->pages[--table->count]);
    }
    table->shared = 0;
}

static void add_copy(Cache *cache, StepCopy copy)
{
    assert(cache->copy_count < cache->copy_capacity);
    cache->copies[cache->copy_count++] = copy;
}

void cache_clear_copies(Cache *cache)
{
    for (int i = 0; i < cache->copy_count; i++) {
        const StepCopy *copy = &cache->copies[i];
        cache_drop_page(cache, copy->kind == COPY_PAGE ? copy->source : copy->page);
    }
    cache->copy_count = 0;
}

/* ---- Saving ---- */

/* The cached page where the rows end. It is the table's own unless the tree had its like. */
static CachedPage *find_or_add(Cache *cache, const Chain *chain, const PageTable *table, int rows)
{
    PageName name = {chain_key(chain, rows), chain_last_types(chain, rows)};
    CachedPage *page = tree_find(&cache->tree, &name.key);
    if (page) {
        return page;
    }
    int index = (rows - 1) / PAGE_TOKENS;
    Tree *tree = &cache->tree;
    CachedPage *parent = index > 0 ? &tree->pages[table->pages[index - 1]] : &tree->root;
    page_pool_set_cached(&cache->pool, table->pages[index], true);
    return tree_add(tree, table->pages[index], parent, &name, rows);
}

void cache_share(Cache *cache, Chain *chain, PageTable *table, int rows)
{
    chain_key_pages(chain, rows / PAGE_TOKENS);
    for (; table->shared < rows / PAGE_TOKENS; table->shared++) {
        CachedPage *page = find_or_add(cache, chain, table, (table->shared + 1) * PAGE_TOKENS);
        cache_exchange_page(cache, &table->pages[table->shared], page);
    }
}

static void save_snapshot(Cache *cache, CachedPage *checkpoint, int slot)
{
    int32_t *link = &checkpoint->first_part;
    for (int part = 0; part < cache->options.snapshot_pages; part++) {
        int32_t page = take_page(cache);
        page_pool_set_cached(&cache->pool, page, true);
        add_copy(cache, (StepCopy){.kind = COPY_SAVE, .page = page, .slot = slot, .part = part});
        *link = page;
        link = &cache->next_part[page];
    }
}

CachedPage *cache_save(Cache *cache, CacheClient client, int rows, CheckpointLabel label)
{
    assert(cache_available_pages(cache) >= cache->options.snapshot_pages);
    cache_share(cache, client.chain, client.table, rows);
    CachedPage *checkpoint = find_or_add(cache, client.chain, client.table, rows);
    if (checkpoint->label.kind == CHECKPOINT_NONE) {
        save_snapshot(cache, checkpoint, client.slot);
    }
    cache_label(cache, checkpoint, label);
    return checkpoint;
}

/* ---- Resuming ---- */

int cache_resume_cost(const Cache *cache, const CachedPage *checkpoint)
{
    int cost = -(checkpoint->end / PAGE_TOKENS);
    for (const CachedPage *page = checkpoint; page->parent; page = page->parent) {
        cost += !page_pool_is_used(&cache->pool, tree_page_number(&cache->tree, page));
    }
    int parts = cache->options.snapshot_pages;
    if (parts > 0 && !page_pool_is_used(&cache->pool, checkpoint->first_part)) {
        cost += parts;
    }
    return cost;
}

static void restore_snapshot(Cache *cache, const CachedPage *checkpoint, int slot)
{
    int32_t page = checkpoint->first_part;
    for (int part = 0; part < cache->options.snapshot_pages; part++) {
        page_pool_hold(&cache->pool, page);
        add_copy(cache, (StepCopy){.kind = COPY_RESTORE, .page = page, .slot = slot, .part = part});
        page = cache->next_part[page];
    }
}

void cache_resume(Cache *cache, CacheClient client, CachedPage *checkpoint)
{
    PageTable *table = client.table;
    assert(table->count == 0);
    for (const CachedPage *page = checkpoint; page->parent; page = page->parent) {
        int index = (page->end - 1) / PAGE_TOKENS;
        table->pages[index] = tree_page_number(&cache->tree, page);
        page_pool_hold(&cache->pool, table->pages[index]);
        client.chain->types[index] |= page->types;
    }
    chain_rekey_types(client.chain);
    table->shared = checkpoint->end / PAGE_TOKENS;
    table->count = DIVIDE_UP(checkpoint->end, PAGE_TOKENS);
    restore_snapshot(cache, checkpoint, client.slot);
    cache_touch(cache, checkpoint);

    /* The sequence will write to the rest of a partial page, so it gets a copy. */
    if (table->count > table->shared) {
        int32_t *entry = &table->pages[table->shared];
        StepCopy copy = {.kind = COPY_PAGE, .page = take_page(cache), .source = *entry};
        add_copy(cache, copy);
        *entry = copy.page;
    }
}
