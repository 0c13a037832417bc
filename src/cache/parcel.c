/* Checkpoints on their way out of a cache, and into one. */
#include "cache/cache_internal.h"

/* ---- Out ---- */

void cache_pin(Cache *cache, CachedPage *checkpoint)
{
    checkpoint->pins++;
    int32_t part = checkpoint->first_part;
    for (int i = 0; i < cache->options.snapshot_pages; i++, part = cache->next_part[part]) {
        page_pool_hold(&cache->pool, part);
    }
    for (const CachedPage *page = checkpoint; page->parent; page = page->parent) {
        page_pool_hold(&cache->pool, tree_page_number(&cache->tree, page));
    }
}

void cache_unpin(Cache *cache, CachedPage *checkpoint)
{
    checkpoint->pins--;
    int32_t part = checkpoint->first_part;
    for (int i = 0; i < cache->options.snapshot_pages; i++, part = cache->next_part[part]) {
        page_pool_drop(&cache->pool, part);
    }
    for (const CachedPage *page = checkpoint; page->parent; page = page->parent) {
        cache_drop_page(cache, tree_page_number(&cache->tree, page));
    }
}

void cache_describe(const Cache *cache, const CachedPage *checkpoint, Manifest *manifest,
                    int32_t *blocks)
{
    manifest->rows = checkpoint->end;
    manifest->label = checkpoint->label;
    for (const CachedPage *page = checkpoint; page->parent; page = page->parent) {
        int index = (page->end - 1) / PAGE_TOKENS;
        manifest->pages[index] = (PageName){page->key, page->types};
        blocks[index] = tree_page_number(&cache->tree, page);
    }
    int32_t part = checkpoint->first_part;
    for (int i = 0; i < cache->options.snapshot_pages; i++, part = cache->next_part[part]) {
        blocks[manifest_page_count(manifest) + i] = part;
    }
}

/* ---- In ---- */

int cache_hold_known(Cache *cache, const Manifest *manifest, int most, int32_t *pages)
{
    int count = 0;
    for (; count < most; count++) {
        const CachedPage *page = tree_find(&cache->tree, &manifest->pages[count].key);
        if (!page) {
            break;
        }
        pages[count] = tree_page_number(&cache->tree, page);
        page_pool_hold(&cache->pool, pages[count]);
    }
    return count;
}

static void release_blocks(Cache *cache, int32_t *blocks, int count)
{
    cache_release(cache, &(PageTable){.pages = blocks, .count = count});
}

static Room make_room(Cache *cache, int pages, bool spares_unsent)
{
    if (pages > cache_available_pages(cache)) {
        return ROOM_IN_USE;
    }
    while (cache_available_pages(cache) - cache->pool.idle_count < pages) {
        CachedPage *victim = cache_next_victim(cache);
        if (spares_unsent && victim->is_unsent && !cache_is_superseded(cache, victim)) {
            TAILQ_REMOVE(&cache->unsent, victim, unsent_link);
            TAILQ_INSERT_HEAD(&cache->unsent, victim, unsent_link);
            return ROOM_UNSENT;
        }
        cache_evict(cache, victim);
    }
    return ROOM_MADE;
}

Room cache_reserve(Cache *cache, Parcel *parcel, bool spares_unsent)
{
    int pages = manifest_page_count(&parcel->manifest);
    parcel->count = pages + cache->options.snapshot_pages;
    if (parcel->count > cache->pool.page_count) {
        return ROOM_NEVER;
    }
    parcel->first = cache_hold_known(cache, &parcel->manifest, pages, parcel->blocks);
    Room room = make_room(cache, parcel->count - parcel->first, spares_unsent);
    if (room != ROOM_MADE) {
        release_blocks(cache, parcel->blocks, parcel->first);
        return room;
    }
    for (int block = parcel->first; block < parcel->count; block++) {
        parcel->blocks[block] = page_pool_take(&cache->pool);
    }
    cache->blocks_taken_in += parcel->count - parcel->first;
    return ROOM_MADE;
}

/* Another parcel may have brought the same page meanwhile. The first to arrive stays. */
static CachedPage *publish_page(Cache *cache, Parcel *parcel, int index, CachedPage *parent)
{
    const PageName *name = &parcel->manifest.pages[index];
    int32_t *block = &parcel->blocks[index];
    CachedPage *page = tree_find(&cache->tree, &name->key);
    if (page) {
        cache_exchange_page(cache, block, page);
        return page;
    }
    page_pool_set_cached(&cache->pool, *block, true);
    return tree_add(&cache->tree, *block, parent, name,
                    manifest_page_end(&parcel->manifest, index));
}

CachedPage *cache_publish(Cache *cache, Parcel *parcel)
{
    int pages = manifest_page_count(&parcel->manifest);
    CachedPage *checkpoint = &cache->tree.root;
    for (int index = 0; index < pages; index++) {
        checkpoint = publish_page(cache, parcel, index, checkpoint);
    }
    if (checkpoint->label.kind == CHECKPOINT_NONE) {
        int32_t *link = &checkpoint->first_part;
        for (int block = pages; block < parcel->count; block++) {
            *link = parcel->blocks[block];
            page_pool_set_cached(&cache->pool, *link, true);
            link = &cache->next_part[*link];
        }
    }
    cache_label(cache, checkpoint, parcel->manifest.label);
    cache_abandon(cache, parcel);
    return checkpoint;
}

void cache_abandon(Cache *cache, Parcel *parcel)
{
    release_blocks(cache, parcel->blocks, parcel->count);
}

/* ---- What the next tier lacks ---- */

void cache_set_unsent(Cache *cache, CachedPage *checkpoint, bool is_unsent)
{
    if (is_unsent && !checkpoint->is_unsent) {
        TAILQ_INSERT_TAIL(&cache->unsent, checkpoint, unsent_link);
    } else if (!is_unsent && checkpoint->is_unsent) {
        TAILQ_REMOVE(&cache->unsent, checkpoint, unsent_link);
    }
    checkpoint->is_unsent = is_unsent;
}

CachedPage *cache_first_unsent(const Cache *cache)
{
    CachedPage *checkpoint = TAILQ_FIRST(&cache->unsent);
    while (checkpoint && cache_is_superseded(cache, checkpoint)) {
        checkpoint = TAILQ_NEXT(checkpoint, unsent_link);
    }
    return checkpoint;
}
