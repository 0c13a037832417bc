#include "support/cache_audit.h"

#include <stdlib.h>

#include "base/memory.h"

/* What refers to one page. */
typedef struct {
    int users;
    int writers;
    int fetches; /* users that write on behalf of the writer, or did before it ended */
    int pins;
    int children;
    int snapshots;
    bool queued;
} Tally;

static void tally_table(const Cache *cache, const PageTable *table, Tally *tallies)
{
    const CachedPage *parent = &cache->tree.root;
    for (int i = 0; i < table->count; i++) {
        Tally *tally = &tallies[table->pages[i]];
        tally->users++;
        if (i < table->shared) {
            const CachedPage *page = &cache->tree.pages[table->pages[i]];
            assert(page->parent == parent && page->end == (i + 1) * PAGE_TOKENS);
            parent = page;
        } else {
            tally->writers++;
        }
    }
}

static void tally_queue(const Cache *cache, const EvictionQueue *queue, Tally *tallies)
{
    const CachedPage *checkpoint = NULL;
    TAILQ_FOREACH (checkpoint, queue, link) {
        assert(checkpoint->end > 0 && checkpoint->queue == queue);
        assert(cache->options.snapshot_pages == 0 || checkpoint->label.kind != CHECKPOINT_NONE);
        tallies[tree_page_number(&cache->tree, checkpoint)].queued = true;
        int32_t page = checkpoint->first_part;
        for (int part = 0; part < cache->options.snapshot_pages; part++) {
            tallies[page].snapshots++;
            page = cache->next_part[page];
        }
    }
}

static void check_page(const Cache *cache, int32_t number, Tally tally)
{
    const CachedPage *page = &cache->tree.pages[number];
    PageState state = cache->pool.pages[number];
    bool in_tree = page->end > 0;
    assert(state.users == tally.users);
    assert(in_tree + tally.snapshots + MAX(tally.writers, tally.fetches) <= 1);
    assert(state.cached == (in_tree || tally.snapshots > 0));
    assert(tally.writers == 0 || tally.users == 1 + tally.fetches);
    assert(page->pins == tally.pins && (page->pins == 0 || tally.queued));
    assert(page->child_count == tally.children);
    assert(page->label.kind == CHECKPOINT_NONE || tally.queued);
    assert(!in_tree || tally.users > 0 || tally.children > 0 || tally.queued);
}

static void tally_pin(const Cache *cache, const CachedPage *checkpoint, Tally *tallies)
{
    tallies[tree_page_number(&cache->tree, checkpoint)].pins++;
    int32_t part = checkpoint->first_part;
    for (int i = 0; i < cache->options.snapshot_pages; i++, part = cache->next_part[part]) {
        tallies[part].users++;
    }
    for (const CachedPage *page = checkpoint; page->parent; page = page->parent) {
        tallies[tree_page_number(&cache->tree, page)].users++;
    }
}

static void tally_errand(const Tiers *tiers, const Courier *courier, Tally *in_pool, Tally *in_ram)
{
    const Errand *errand = &courier->errand;
    const Parcel *parcel = &errand->parcel;
    if (errand->kind == ERRAND_SPILL) {
        tally_pin(&tiers->device, courier->source, in_pool);
    } else if (errand->kind == ERRAND_FETCH || errand->kind == ERRAND_WRITE) {
        tally_pin(tiers->ram, courier->source, in_ram);
    }
    if (errand->kind == ERRAND_SPILL || errand->kind == ERRAND_READ) {
        for (int block = 0; block < parcel->count; block++) {
            in_ram[parcel->blocks[block]].users++;
            in_ram[parcel->blocks[block]].writers += block >= parcel->first;
        }
    } else if (errand->kind == ERRAND_FETCH) {
        for (int block = parcel->first; block < manifest_page_count(&parcel->manifest); block++) {
            in_pool[errand->pool[block]].users++;
            in_pool[errand->pool[block]].fetches++;
        }
    }
}

/* Frees the tallies. */
static void check_cache(const Cache *cache, Tally *tallies)
{
    const PagePool *pool = &cache->pool;
    for (int i = 0; i < cache->copy_count; i++) {
        tallies[cache->copies[i].page].users++;
    }
    tally_queue(cache, &cache->superseded, tallies);
    tally_queue(cache, &cache->current, tallies);
    for (int32_t number = 0; number < pool->first_untouched; number++) {
        const CachedPage *parent = cache->tree.pages[number].parent;
        if (parent && parent != &cache->tree.root) {
            tallies[tree_page_number(&cache->tree, parent)].children++;
        }
    }
    int used = 0;
    int idle = 0;
    for (int32_t number = 0; number < pool->first_untouched; number++) {
        check_page(cache, number, tallies[number]);
        used += tallies[number].users > 0;
        idle += tallies[number].users == 0 && pool->pages[number].cached;
    }
    assert(used == pool->used_count && idle == pool->idle_count);
    assert(used + idle + pool->freed_count == pool->first_untouched);
    free(tallies);
}

void cache_audit(const Tiers *tiers, const PageTable *const *tables, int table_count)
{
    Tally *in_pool = memory_new(tiers->device.pool.first_untouched, sizeof *in_pool);
    Tally *in_ram = memory_new(tiers->ram->pool.first_untouched, sizeof *in_ram);
    for (int i = 0; i < table_count; i++) {
        tally_table(&tiers->device, tables[i], in_pool);
    }
    for (int i = 0; i < tiers->offer_count; i++) {
        const Offer *offer = &tiers->offers[(tiers->first_offer + i) % tiers->offer_capacity];
        tally_pin(&tiers->device, offer->checkpoint, in_pool);
    }
    for (int i = 0; i < tiers->courier_count; i++) {
        if (tiers->couriers[i].state != COURIER_IDLE) {
            tally_errand(tiers, &tiers->couriers[i], in_pool, in_ram);
        }
    }
    check_cache(&tiers->device, in_pool);
    check_cache(tiers->ram, in_ram);
}
