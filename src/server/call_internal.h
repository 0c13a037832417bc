/* What call.c, which runs a call, shares with call_log.c, which tells of it. */
#pragma once

#include <stdatomic.h>

#include "server/call.h"

/* One choice's request to the engine. */
typedef struct {
    Call *call;
    Choice *choice;
    RequestId id; /* 0 once it has been cancelled or has ended */
    bool is_placed;
    int replica; /* that got it */
    ChoiceTimes times;
} Lane;

/* What a worker does with a call. */
typedef enum {
    STAGE_NONE,
    STAGE_READ,
    STAGE_FETCH,
    STAGE_DECODE,
    STAGE_WRITE,
} Stage;

struct Call {
    Calls *calls;
    Call *previous;
    Call *next;
    const Route *route;
    Exchange exchange;
    char id[GENERATION_ID_BYTES];

    double received; /* its first byte */
    double body_read;
    double moved_at;    /* when it last got any further */
    double reported_at; /* as held */

    Task task;
    bool with_worker;
    Stage stage;
    atomic_bool worker_has_begun;
    atomic_bool unwanted; /* tells a worker not to bother */
    /* The worker's while it has the call: */
    struct evbuffer *body;
    Prepared prepared;
    double rendered;
    Error error;
    Stage next_stage;
    size_t image_bytes; /* counted in those of all calls once the body is read */

    size_t body_size; /* counted in waiting_bytes */
    Lane *lanes;
    size_t lane_count;
    size_t running; /* lanes whose EVENT_END has not come */
};

/* In the log and in the metrics, when it is over. */
void call_report(const Call *call);
void refusal_report(Calls *calls, const Route *route, const Refusal *refusal, const char *id);
