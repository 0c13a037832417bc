/* A checkpoint's way down. It is copied to RAM as soon as it is saved, and not when it is evicted,
 * so evicting from the pool never waits. A turn adds only its own pages and a snapshot. */
#include <math.h>

#include "cache/tiers_internal.h"

/* ---- To RAM ---- */

static Offer *offer_at(const Tiers *tiers, int index)
{
    return &tiers->offers[(tiers->first_offer + index) % tiers->offer_capacity];
}

void tiers_offer(Tiers *tiers, CachedPage *checkpoint, double due_at)
{
    if (!tiers_have_ram(tiers)) {
        return;
    }
    if (tiers->offer_count == tiers->offer_capacity) {
        tiers->statistics.dropped++;
        return;
    }
    cache_pin(&tiers->device, checkpoint);
    *offer_at(tiers, tiers->offer_count++) =
        (Offer){checkpoint, tiers_last_step(tiers), tiers->now, due_at};
}

double tiers_unspilled_since(const Tiers *tiers)
{
    double since = INFINITY;
    for (int i = 0; i < tiers->offer_count; i++) {
        since = MIN(since, offer_at(tiers, i)->due_at);
    }
    for (int i = 0; i < tiers->courier_count; i++) {
        const Courier *courier = &tiers->couriers[i];
        if (courier->state != COURIER_IDLE && courier->errand.kind == ERRAND_SPILL) {
            since = MIN(since, courier->due_at);
        }
    }
    return since;
}

static Offer take_offer(Tiers *tiers)
{
    Offer offer = *offer_at(tiers, 0);
    tiers->first_offer = (tiers->first_offer + 1) % tiers->offer_capacity;
    tiers->offer_count--;
    return offer;
}

void tiers_drop_offer(Tiers *tiers)
{
    cache_unpin(&tiers->device, take_offer(tiers).checkpoint);
}

/* Spaced checkpoints are guesses, and are not worth the disk's time. */
static void note_for_disk(Tiers *tiers, CachedPage *checkpoint)
{
    if (tiers->ram->options.has_disk && checkpoint->label.kind > CHECKPOINT_SPACED) {
        checkpoint->taken_in_at = tiers->ram->blocks_taken_in;
        cache_set_unsent(tiers->ram, checkpoint, true);
    }
}

static bool refresh_twin(Tiers *tiers, const CachedPage *checkpoint)
{
    CachedPage *twin = cache_find_key(tiers->ram, &checkpoint->key);
    if (!twin) {
        return false;
    }
    bool is_promoted = checkpoint->label.kind > twin->label.kind;
    cache_label(tiers->ram, twin, checkpoint->label);
    if (is_promoted) {
        note_for_disk(tiers, twin);
    }
    return true;
}

/* Whether pages of this spill are on their way already. Waiting saves copying them twice. */
static bool overlaps_another(const Tiers *tiers, const Errand *spill)
{
    int pages = manifest_page_count(&spill->parcel.manifest);
    for (int i = 0; i < tiers->courier_count; i++) {
        const Errand *other = &tiers->couriers[i].errand;
        int first = other->parcel.first;
        if (tiers->couriers[i].state != COURIER_IDLE && other->kind == ERRAND_SPILL &&
            first < pages && other->pool[first] == spill->pool[first]) {
            return true;
        }
    }
    return false;
}

/* Returns false if the oldest offer has to wait. */
static bool take_up_offer(Tiers *tiers)
{
    const Offer *offer = offer_at(tiers, 0);
    if (refresh_twin(tiers, offer->checkpoint)) {
        tiers_drop_offer(tiers);
        return true;
    }
    Courier *courier = tiers_idle_courier(tiers, ERRAND_SPILL);
    if (!courier) {
        return false;
    }
    Errand *errand = &courier->errand;
    cache_describe(&tiers->device, offer->checkpoint, &errand->parcel.manifest, errand->pool);
    if (overlaps_another(tiers, errand)) {
        return false;
    }
    Room room = tiers_reserve(tiers, &errand->parcel, offer->since, !tiers->stream_waits);
    if (room == ROOM_MADE) {
        tiers_load(tiers, courier, offer->after_step);
        courier->due_at = offer->due_at;
        courier->source = take_offer(tiers).checkpoint;
        return true;
    }
    /* What the device copies is soon done, so only the disk can make a spill give up. */
    bool may_come = room != ROOM_NEVER && (room != ROOM_NOT_SOON || tiers_copy_blocks(tiers));
    if (!may_come) {
        tiers->statistics.dropped++;
        tiers_drop_offer(tiers);
    }
    return !may_come;
}

void tiers_finish_spill(Tiers *tiers, Courier *courier)
{
    Parcel *parcel = &courier->errand.parcel;
    if (courier->errand.ok) {
        note_for_disk(tiers, cache_publish(tiers->ram, parcel));
    } else {
        cache_abandon(tiers->ram, parcel);
    }
    cache_unpin(&tiers->device, courier->source);
}

/* ---- To the disk ---- */

/* Most checkpoints are superseded before RAM has turned over by half. The others are written then,
 * so that evicting them seldom has to wait. */
static bool is_due(const Tiers *tiers, const CachedPage *checkpoint)
{
    uint64_t age = tiers->ram->blocks_taken_in - checkpoint->taken_in_at;
    return !tiers->ram->options.writes_on_evict || tiers->is_flushing || tiers->wants_write ||
           2 * age >= (uint64_t)tiers->ram->pool.page_count;
}

static void load_write(Tiers *tiers)
{
    Courier *courier = tiers_idle_courier(tiers, ERRAND_WRITE);
    CachedPage *checkpoint = courier ? cache_first_unsent(tiers->ram) : NULL;
    if (checkpoint && is_due(tiers, checkpoint)) {
        cache_set_unsent(tiers->ram, checkpoint, false);
        tiers_pack(tiers, courier, checkpoint);
        tiers_load(tiers, courier, 0);
    }
    tiers->wants_write = false;
}

void tiers_finish_write(Tiers *tiers, Courier *courier)
{
    tiers->statistics.disk_writes += courier->errand.ok;
    courier->source->write_failed = !courier->errand.ok;
    cache_unpin(tiers->ram, courier->source);
}

void tiers_flush(Tiers *tiers)
{
    tiers->is_flushing = true;
    CachedPage *checkpoint = NULL;
    TAILQ_FOREACH (checkpoint, &tiers->ram->current, link) {
        if (checkpoint->write_failed) {
            cache_set_unsent(tiers->ram, checkpoint, true);
        }
    }
}

void tiers_send_down(Tiers *tiers)
{
    while (tiers->offer_count > 0 && take_up_offer(tiers)) {
    }
    load_write(tiers);
}
