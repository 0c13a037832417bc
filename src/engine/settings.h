/* What a runtime's options come to: checked, with the defaults that suit the device, and with the
 * memory divided. This is arithmetic only, and touches no device. */
#pragma once

#include <limits.h>

#include "base/ram.h"
#include "engine/runtime.h"

typedef struct {
    Speculation
        speculation; /* with no source but look-up, and with 0 drafts for the usual number */
    DrafterMethod method;
    char model[PATH_MAX]; /* a drafter's folder or hub id, or "" */
    char revision[NAME_MAX];
    bool is_asked_for; /* by --speculative-config */
    bool is_unknown;
    int asked_for; /* drafts */
} DraftSettings;

typedef struct {
    DeviceOptions device;
    LoadOptions load;
    Fairness fairness;
    DraftSettings drafts;
    bool writes_on_evict;
} Settings;

/* Refuses all that can be refused without knowing the model. */
bool settings_read(const RuntimeOptions *options, Settings *settings, Error *error);

/* An explicit max_model_len must be one that the model was made for. */
bool settings_model_len(const RuntimeOptions *options, const ModelInfo *model, int *max_model_len,
                        Error *error);

typedef struct {
    DeviceKind device;
    DeviceMemory before; /* the weights were loaded */
    DeviceMemory now;    /* with the weights, and at last the slots and all that a step needs */
    Ram host;            /* tables that stay in host memory do not count as available */
    size_t page_bytes;
    size_t slot_bytes;
    int max_num_seqs;
    int max_model_len;
} PoolFacts;

/* From the facts as they are with the weights alone. It does not read their max_num_seqs. */
int settings_max_num_seqs(const RuntimeOptions *options, const PoolFacts *facts);

int settings_max_num_batched_tokens(const RuntimeOptions *options, const PoolFacts *facts);

typedef struct {
    int page_count;
    int max_idle_pages; /* as in CacheOptions */
    int max_model_len;  /* less than in the facts, if that was a default and did not fit */
} PoolSize;

bool settings_pool_size(const RuntimeOptions *options, const PoolFacts *facts, PoolSize *size,
                        Error *error);

/* ---- tier_settings.c ---- */

/* A part of settings_read(). */
bool settings_check_tiers(const RuntimeOptions *options, Error *error);

/* As in CacheOptions. */
bool settings_ram_pages(const RuntimeOptions *options, const PoolFacts *facts, int *pages,
                        Error *error);

/* ---- speculation_settings.c ---- */

/* A part of settings_read(). */
bool settings_read_drafts(const RuntimeOptions *options, DraftSettings *drafts, Error *error);

void settings_warn_of_drafts(const DraftSettings *drafts, const Log *log);

/* Given how many drafts the model's drafter makes, or 0 if none was loaded. */
Speculation settings_speculation(const DraftSettings *drafts, int drafter_drafts);

/* ---- replica_settings.c ---- */

int settings_replicas(const RuntimeOptions *options);

/* Narrows the settings to one replica's: its card, or its part of the threads and the RAM. */
void settings_take_replica(Settings *settings, int index, int count);

static inline double gibibytes(size_t bytes)
{
    return (double)bytes / (1024.0 * 1024.0 * 1024.0);
}
