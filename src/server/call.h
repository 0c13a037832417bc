/* The life of one HTTP request:
 *
 *     loop: admit -> worker: read -> loop: submit, take events, stream -> worker: write -> loop
 *
 * Remote images are fetched between two readings, and new images are decoded after the last. Each
 * has a pool of workers of its own, so that a request without images waits for neither.
 *
 * A call outlives its client. It is freed, and logged, when the reply is over, no worker has it,
 * and the engine has ended each of its requests. For the event loop's thread only. */
#pragma once

#include "server/exchange.h"
#include "server/inbox.h"
#include "server/metrics.h"
#include "server/routes.h"
#include "server/workers.h"

enum {
    CALLS_MAX_WAITING_BYTES = 1024 * 1024 * 1024, /* of bodies that no worker has finished */
};

/* Of open requests' image files, and of the patches of their new images. A small file can stand
 * for many patches, and a request holds them while it waits in the engine's queue. */
#define CALLS_MAX_IMAGE_BYTES ((size_t)8 << 30)

typedef struct Call Call;

/* What all calls share. */
typedef struct {
    Service service;
    Engine *engine;
    bool has_replicas; /* for the log, which may tell of a call after the engine has closed */
    Workers *workers;
    Workers *fetchers; /* NULL unless the service has a fetcher */
    Workers *decoders; /* NULL unless it takes images */
    Inbox *inbox;
    Log log;
    Metrics metrics;
    double engine_reported_at; /* as held */
    Call *first;               /* a list of all that are alive */
    size_t waiting_bytes;
    size_t image_bytes;
} Calls;

/* `route` is NULL for an unknown path. Follow with call_start() or call_refuse(). */
Call *call_open(Calls *calls, const Route *route, Arrival *arrival);

void call_start(Call *call);
void call_refuse(Call *call, int status, const Error *error);

/* For a request that is refused while it arrives, and so never becomes a call. It is logged too. */
void calls_word_refusal(Calls *calls, Refusal *refusal);

/* Logs the calls that have not moved for a while, and the engine likewise: where, and why. */
void calls_report_held(Calls *calls);

/* Answers every open call with this error, and cancels its work. */
void calls_refuse_all(Calls *calls, int status, const Error *error);

/* For when the connections are closed, and neither a worker nor the engine is left. */
void calls_free_all(Calls *calls);
