/* The engine: one thread that runs a scheduler's steps on a device. Or several of these, its
 * *replicas*, which share the RAM tier and the disk, and among which it deals the requests. Any
 * thread may call what is here. Programs get their engine from engine/runtime.h. */
#pragma once

#include "base/log.h"
#include "cache/storage.h"
#include "cache/tiers.h"
#include "engine/drafts.h"
#include "engine/request.h"
#include "kernels/device.h"

enum {
    ENGINE_MAX_WAITING = 4096, /* requests that a replica holds beyond max_num_seqs */
    ENGINE_MAX_REPLICAS = 64,
    ENGINE_FLUSH_SECONDS = 30, /* for writing to the disk on closing */
};

typedef struct Engine Engine;

/* Never 0, and never used twice by one engine. */
typedef uint64_t RequestId;

/* One finished step. One that only copied checkpoints, or worked on an image, has no rows. */
typedef struct {
    int generated_rows;
    int prompt_rows;
    int drafts;             /* among the generated rows */
    int accepted_drafts;    /* among those */
    int64_t context_tokens; /* in the cache of the sequences with generated rows, these included */
    int routed_experts;     /* as in StepResult */
    int replica;
} StepReport;

/* Called on a replica's thread, with no lock held. Each may be NULL. */
typedef struct {
    /* When a step's result is in, before its events. */
    void (*step)(void *context, const StepReport *report);
    /* Once, when a replica cannot go on, after all replicas' requests have had FINISH_ERROR. */
    void (*failed)(void *context, const Error *error);
    void *context;
} EngineObserver;

#define DEFAULT_PREFILL_SHARE 0.4

/* How prompts and streams share the device. Zero asks for the default. */
typedef struct {
    double prefill_share; /* of the time during which they compete */
    int max_prefill_rows; /* in a step that has both; by default its time is bounded instead */
    int lanes;            /* prompts that take turns */
} Fairness;

typedef struct {
    Device *device;     /* prepared for `limits`; the engine's alone until it is closed */
    StepCounts limits;  /* from scheduler_limits() */
    CacheOptions cache; /* its pages hold at least max_model_len tokens */
    Places places;      /* those on the device; only for a cache with RAM */
    Disk *disk;         /* borrowed; only for a cache that has one */
    Fairness fairness;
    Speculation speculation;
    RequestRules rules;
    EngineObserver observer;
    Log log;
} EngineOptions;

Engine *engine_open(const EngineOptions *options, Error *error);

/* With options for each. Those differ only in device, places, limits, the pool's size and log. */
Engine *engine_open_replicas(const EngineOptions *options, int count, Error *error);

/* Ends every request with FINISH_CANCELLED before it returns, and writes to the disk what is only
 * in RAM. Takes NULL. Not for a listener. False means that a thread is stuck in the disk, which
 * must then never be closed. */
bool engine_close(Engine *engine);

const RequestRules *engine_rules(const Engine *engine);

int engine_replica_count(const Engine *engine);

/* Checks the request, copies it and returns; its events may begin even before that. Returns 0, and
 * sends no event, for a bad request (ERROR_INVALID), a full queue (ERROR_BUSY) or an engine that
 * has failed (ERROR_SYSTEM). */
RequestId engine_submit(Engine *engine, const Request *request, Listener listener, Error *error);

/* The one that got the request. */
int engine_replica_of(const Engine *engine, RequestId id);

/* Returns at once. More tokens may still come before the EVENT_END. Does nothing to a request that
 * has ended. */
void engine_cancel(Engine *engine, RequestId id);

/* False, with the reason, once the engine has failed, as it does with any of its replicas. */
bool engine_healthy(Engine *engine, Error *error);

typedef struct {
    uint64_t steps;
    uint64_t generated_rows;
    uint64_t prompt_rows;
    uint64_t preemptions;
    uint64_t encoded_images;
    uint64_t drafted_runs; /* a sequence's rows in a step, if any of them read drafts */
    uint64_t drafts;
    uint64_t accepted_drafts[STEP_MAX_DRAFTS]; /* by their place in the run */
    int running;
    int waiting;
    int used_pages;
    int idle_pages; /* that only checkpoints hold */
    int ram_pages;  /* that are filled, by any replica */

    /* Of the steps during which prompts and streams competed. */
    double contended_prefill_seconds;
    double contended_decode_seconds;

    TierStatistics tiers;
} EngineStatistics;

/* As of the last step: of all replicas together, and of one. */
EngineStatistics engine_statistics(Engine *engine);
EngineStatistics engine_replica_statistics(Engine *engine, int index);

/* False for a request that has ended. */
bool engine_request_state(Engine *engine, RequestId id, RequestState *state);

/* Of one replica. */
void engine_count_states(Engine *engine, int index, int counts[REQUEST_STATE_COUNT]);

typedef struct {
    const char *what; /* NULL while it waits for work */
    double since;     /* by clock_seconds() */
    int replica;
} EngineActivity;

/* What the thread is doing that has been at it longest. It takes no lock, so it answers even if
 * that is stuck. */
EngineActivity engine_activity(Engine *engine);

/* For benchmarks. While held, each request stops after its first token, so that a batch can start
 * decoding together. The batch must fit in max_num_seqs and in the pool. */
void engine_hold_decoding(Engine *engine, bool hold);

/* Returns when no request, no step and no copy to RAM is left.
 * The caller may then use the device, until the next
 * engine_submit(). Not for a listener. */
void engine_wait_idle(Engine *engine);
