/* A checkpoint's way up. A restore needs no more of the pool than computing would, so it is never
 * skipped for want of room there. What it waits for is the disk, and room in RAM. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "cache/tiers_internal.h"

void claim_init(Claim *claim, int max_rows)
{
    *claim = (Claim){.found.pages = memory_new(DIVIDE_UP(max_rows, PAGE_TOKENS), sizeof(PageName))};
}

void claim_free(Claim *claim)
{
    assert(!claim->courier);
    free(claim->found.pages);
}

void claim_reset(Claim *claim)
{
    if (claim->courier) {
        claim->courier->claim = NULL;
    }
    *claim = (Claim){.found.pages = claim->found.pages};
}

static void send_for(Tiers *tiers, Claim *claim, Courier *courier, uint64_t after_step)
{
    claim->courier = courier;
    courier->claim = claim;
    tiers_load(tiers, courier, after_step);
}

static void copy_manifest(Manifest *to, const Manifest *from)
{
    to->rows = from->rows;
    to->label = from->label;
    memcpy(to->pages, from->pages, manifest_page_count(from) * sizeof *from->pages);
}

/* ---- From the disk ---- */

/* These three return false once the claim has waited long enough. */
static bool is_in_time(const Tiers *tiers, ErrandKind kind)
{
    double limit = kind == ERRAND_FIND ? TIERS_FIND_SECONDS : TIERS_READ_SECONDS;
    return tiers->now < tiers_busy_since(tiers, kind) + limit;
}

static void copy_query(Courier *courier, const CacheQuery *query)
{
    chain_copy(&courier->chain, courier->tokens, query->chain, query->rows);
    courier->errand.query = *query;
    courier->errand.query.chain = &courier->chain;
}

static bool ask(Tiers *tiers, Claim *claim, const CacheQuery *query)
{
    if (!is_in_time(tiers, ERRAND_FIND)) {
        return false;
    }
    Courier *courier = tiers_idle_courier(tiers, ERRAND_FIND);
    if (courier) {
        copy_query(courier, query);
        claim->attempts++;
        claim->promised = query->beyond;
        send_for(tiers, claim, courier, 0);
    }
    return true;
}

/* Giving up says nothing against the entry, which stays on the disk. */
static bool read_found(Tiers *tiers, Claim *claim)
{
    Courier *courier = tiers_idle_courier(tiers, ERRAND_READ);
    Room room = ROOM_IN_USE;
    if (courier) {
        copy_manifest(&courier->errand.parcel.manifest, &claim->found);
        room = tiers_reserve(tiers, &courier->errand.parcel, claim->found_at, true);
    }
    if (courier && room == ROOM_MADE) {
        claim->found.rows = 0;
        send_for(tiers, claim, courier, 0);
        return true;
    }
    return room != ROOM_NEVER && is_in_time(tiers, ERRAND_READ) &&
           tiers->now < claim->found_at + TIERS_READ_SECONDS;
}

bool tiers_consult_disk(Tiers *tiers, Claim *claim, const CacheQuery *query)
{
    if (!tiers_have_ram(tiers) || !tiers->ram->options.has_disk || query->beyond >= query->rows) {
        return true;
    }
    bool waits = false;
    if (claim->courier) {
        waits = is_in_time(tiers, claim->courier->errand.kind);
    } else if (claim->found.rows > query->beyond) {
        waits = read_found(tiers, claim);
    } else if (claim->attempts == 0 ||
               (query->beyond < claim->promised && claim->attempts < TIERS_MAX_ATTEMPTS)) {
        /* After a damaged entry, the disk may have a shorter one. */
        waits = ask(tiers, claim, query);
    } else {
        return true;
    }
    if (!waits) {
        claim_reset(claim);
        claim->attempts = TIERS_MAX_ATTEMPTS;
        tiers->statistics.disk_timeouts++;
    }
    return !waits;
}

/* One at a time, so that they hold up no look-up that a request waits for. */
bool tiers_can_remind_disk(const Tiers *tiers)
{
    return tiers_idle_courier(tiers, ERRAND_FIND) &&
           tiers_busy_since(tiers, ERRAND_FIND) == INFINITY;
}

void tiers_remind_disk(Tiers *tiers, Claim *claim, const CacheQuery *query)
{
    uint64_t next_write = tiers->statistics.disk_writes + 1;
    if (claim->next_write < next_write && query->beyond < query->rows) {
        Courier *courier = tiers_idle_courier(tiers, ERRAND_FIND);
        copy_query(courier, query);
        tiers_load(tiers, courier, 0);
    }
    claim->next_write = next_write;
}

void tiers_finish_find(Tiers *tiers, Courier *courier)
{
    Claim *claim = courier->claim;
    if (claim && courier->errand.ok) {
        copy_manifest(&claim->found, &courier->errand.parcel.manifest);
        claim->promised = claim->found.rows;
        claim->found_at = tiers->now;
    }
}

void tiers_finish_read(Tiers *tiers, Courier *courier)
{
    if (courier->errand.ok) {
        cache_publish(tiers->ram, &courier->errand.parcel);
        tiers->statistics.disk_reads++;
    } else {
        cache_abandon(tiers->ram, &courier->errand.parcel);
    }
}

/* ---- From RAM ---- */

bool tiers_can_fetch(const Tiers *tiers)
{
    return tiers_idle_courier(tiers, ERRAND_FETCH) != NULL;
}

int tiers_fetch_cost(const Tiers *tiers, const CachedPage *checkpoint)
{
    const Cache *device = &tiers->device;
    for (const CachedPage *page = checkpoint; page->parent; page = page->parent) {
        const CachedPage *twin = tree_find(&device->tree, &page->key);
        if (twin && twin->end % PAGE_TOKENS == 0 &&
            page_pool_is_used(&device->pool, tree_page_number(&device->tree, twin))) {
            return -(twin->end / PAGE_TOKENS);
        }
    }
    return 0;
}

/* The pages that the pool lacks are the sequence's own until they have arrived. The errand holds
 * them too, since the sequence may end first. */
void tiers_fetch(Tiers *tiers, Claim *claim, CacheClient client, CachedPage *checkpoint)
{
    Courier *courier = tiers_idle_courier(tiers, ERRAND_FETCH);
    Errand *errand = &courier->errand;
    const Manifest *manifest = &errand->parcel.manifest;
    PageTable *table = client.table;
    tiers_pack(tiers, courier, checkpoint);
    cache_touch(tiers->ram, checkpoint);

    int pages = manifest_page_count(manifest);
    table->count =
        cache_hold_known(&tiers->device, manifest, manifest->rows / PAGE_TOKENS, table->pages);
    table->shared = table->count;
    bool fits = cache_extend(&tiers->device, table, pages);
    assert(fits);
    for (int index = table->shared; index < pages; index++) {
        errand->pool[index] = table->pages[index];
        page_pool_hold(&tiers->device.pool, errand->pool[index]);
    }
    for (int index = 0; index < pages; index++) {
        client.chain->types[index] |= manifest->pages[index].types;
    }
    chain_rekey_types(client.chain);
    errand->parcel.first = table->shared;
    errand->slot = client.slot;
    send_for(tiers, claim, courier, tiers_last_step(tiers));
}

void tiers_finish_fetch(Tiers *tiers, Courier *courier)
{
    const Errand *errand = &courier->errand;
    const Parcel *parcel = &errand->parcel;
    for (int index = parcel->first; index < manifest_page_count(&parcel->manifest); index++) {
        page_pool_drop(&tiers->device.pool, errand->pool[index]);
    }
    cache_unpin(tiers->ram, courier->source);
    tiers->statistics.restores++;
    tiers->statistics.restored_blocks += parcel->count - parcel->first;
    tiers->statistics.restore_seconds += errand->seconds;
}
