/* The couriers, and the handing out and back of their errands. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "cache/tiers_internal.h"

/* Errands come back only between steps, so several copies are out at once. The disk reads and
 * writes one checkpoint at a time, which bounds the RAM that a stalled one holds. */
static const struct {
    int couriers;
    bool needs_disk;
    void (*finish)(Tiers *tiers, Courier *courier);
} KINDS[ERRAND_KINDS] = {
    [ERRAND_SPILL] = {8, false, tiers_finish_spill},
    [ERRAND_FETCH] = {4, false, tiers_finish_fetch},
    [ERRAND_FIND] = {TIERS_MAX_FINDS, true, tiers_finish_find},
    [ERRAND_READ] = {1, true, tiers_finish_read},
    [ERRAND_WRITE] = {1, true, tiers_finish_write},
};

enum {
    OFFERS_FOR_A_SLOT = 8,
};

static void add_courier(Tiers *tiers, ErrandKind kind, int max_rows)
{
    tiers->couriers = memory_resize(tiers->couriers, tiers->courier_count + 1, sizeof(Courier));
    Courier *courier = &tiers->couriers[tiers->courier_count++];
    int pages = DIVIDE_UP(max_rows, PAGE_TOKENS);
    int blocks = pages + tiers->ram->options.snapshot_pages;
    *courier = (Courier){
        .errand.kind = kind,
        .errand.parcel.manifest.pages = memory_new(pages, sizeof(PageName)),
        .errand.parcel.blocks = memory_new(blocks, sizeof(int32_t)),
        .errand.pool = memory_new(blocks, sizeof(int32_t)),
    };
    if (kind == ERRAND_FIND) {
        courier->tokens = memory_new(max_rows, sizeof *courier->tokens);
        chain_init(&courier->chain, courier->tokens, max_rows, max_rows);
        chain_mark(&courier->chain, NULL, MIN(max_rows, CHAIN_MAX_MARKS));
    }
}

void tiers_init_ram(Cache *ram, const CacheOptions *options)
{
    CacheOptions own = *options;
    own.page_count = options->ram_pages;
    own.max_idle_pages = 0;
    own.disabled = options->disabled || options->ram_pages == 0;
    cache_init(ram, &own, 0);
}

void tiers_init(Tiers *tiers, const CacheOptions *options, Cache *ram, StepCounts limits)
{
    *tiers = (Tiers){.ram = ram, .offer_capacity = OFFERS_FOR_A_SLOT * limits.sequences};
    cache_init(&tiers->device, options, limits.sequences);
    tiers->offers = memory_new(tiers->offer_capacity, sizeof *tiers->offers);
    for (int kind = 0; tiers_have_ram(tiers) && kind < ERRAND_KINDS; kind++) {
        int count = KINDS[kind].needs_disk && !options->has_disk ? 0 : KINDS[kind].couriers;
        for (int i = 0; i < count; i++) {
            add_courier(tiers, kind, limits.positions);
        }
    }
}

void tiers_free(Tiers *tiers)
{
    while (tiers->offer_count > 0) {
        tiers_drop_offer(tiers);
    }
    for (int i = 0; i < tiers->courier_count; i++) {
        Courier *courier = &tiers->couriers[i];
        if (courier->state != COURIER_IDLE) {
            courier->errand.ok = false;
            tiers_finish(tiers, &courier->errand);
        }
        free(courier->errand.parcel.manifest.pages);
        free(courier->errand.parcel.blocks);
        free(courier->errand.pool);
        chain_free(&courier->chain);
        free(courier->tokens);
    }
    free(tiers->couriers);
    free(tiers->offers);
    cache_free(&tiers->device);
}

/* ---- Loading ---- */

Courier *tiers_idle_courier(const Tiers *tiers, ErrandKind kind)
{
    for (int i = 0; i < tiers->courier_count; i++) {
        Courier *courier = &tiers->couriers[i];
        if (courier->state == COURIER_IDLE && courier->errand.kind == kind) {
            return courier;
        }
    }
    return NULL;
}

double tiers_busy_since(const Tiers *tiers, ErrandKind kind)
{
    double since = INFINITY;
    for (int i = 0; i < tiers->courier_count; i++) {
        const Courier *courier = &tiers->couriers[i];
        if (courier->state != COURIER_IDLE && courier->errand.kind == kind) {
            since = MIN(since, courier->since);
        }
    }
    return since;
}

uint64_t tiers_last_step(const Tiers *tiers)
{
    return tiers->steps_planned + (tiers->device.copy_count > 0);
}

void tiers_load(Tiers *tiers, Courier *courier, uint64_t after_step)
{
    courier->state = COURIER_LOADED;
    courier->after_step = after_step;
    courier->since = tiers->now;
}

void tiers_pack(Tiers *tiers, Courier *courier, CachedPage *checkpoint)
{
    Parcel *parcel = &courier->errand.parcel;
    cache_pin(tiers->ram, checkpoint);
    cache_describe(tiers->ram, checkpoint, &parcel->manifest, parcel->blocks);
    parcel->first = 0;
    parcel->count = manifest_page_count(&parcel->manifest) + tiers->ram->options.snapshot_pages;
    courier->source = checkpoint;
}

Room tiers_reserve(Tiers *tiers, Parcel *parcel, double since, bool spares_unsent)
{
    /* A write that has been slow so far is not waited for again by each that comes. */
    since = MIN(since, tiers_busy_since(tiers, ERRAND_WRITE));
    bool is_patient = tiers->now < since + TIERS_ROOM_SECONDS;
    Room room = cache_reserve(tiers->ram, parcel, is_patient && spares_unsent);
    tiers->wants_write = tiers->wants_write || room == ROOM_UNSENT;
    return room == ROOM_IN_USE && !is_patient ? ROOM_NOT_SOON : room;
}

/* ---- Handing out and back ---- */

Errand *tiers_next_errand(Tiers *tiers)
{
    for (int i = 0; i < tiers->courier_count; i++) {
        Courier *courier = &tiers->couriers[i];
        if (courier->state == COURIER_LOADED && courier->after_step <= tiers->steps_done) {
            courier->state = COURIER_OUT;
            return &courier->errand;
        }
    }
    return NULL;
}

void tiers_finish(Tiers *tiers, Errand *errand)
{
    Courier *courier = (Courier *)errand;
    KINDS[errand->kind].finish(tiers, courier);
    if (courier->claim) {
        courier->claim->courier = NULL;
    }
    courier->claim = NULL;
    courier->source = NULL;
    courier->state = COURIER_IDLE;
}

static bool is_busy(const Tiers *tiers, ErrandKind kind)
{
    return tiers_busy_since(tiers, kind) != INFINITY;
}

bool tiers_copy_blocks(const Tiers *tiers)
{
    return is_busy(tiers, ERRAND_SPILL) || is_busy(tiers, ERRAND_FETCH);
}

int tiers_spills_pending(const Tiers *tiers)
{
    int count = tiers->offer_count;
    for (int i = 0; i < tiers->courier_count; i++) {
        const Courier *courier = &tiers->couriers[i];
        count += courier->state != COURIER_IDLE && courier->errand.kind == ERRAND_SPILL;
    }
    return count;
}

bool tiers_hold_pool(const Tiers *tiers)
{
    return tiers->offer_count > 0 || tiers_copy_blocks(tiers);
}

bool tiers_owe_disk(const Tiers *tiers)
{
    return tiers->ram->options.has_disk &&
           (tiers->offer_count > 0 || is_busy(tiers, ERRAND_SPILL) ||
            is_busy(tiers, ERRAND_WRITE) || cache_first_unsent(tiers->ram));
}
