/* What a workload runs on: an engine in this process (local.c), or a server (remote.c). */
#pragma once

#include <pthread.h>

#include "base/buffer.h"
#include "base/random.h"
#include "engine/runtime.h"

enum {
    /* Decode steps before the clock starts. They take the engine's waking, and fill its queue. */
    UNTIMED_STEPS = 3,
    /* A server's streams cannot be held while other prompts are read, so they get tokens to spare;
     * few if its context is not known, since it may refuse more than fit. */
    SERVER_SPARE_TOKENS = 2048,
    BLIND_SPARE_TOKENS = 512,
    TOKENS_UNKNOWN = -1,
};

typedef struct Target Target;
typedef struct Stream Stream;

/* The latest request of a stream. The target writes it under its lock. */
typedef struct {
    bool is_open;
    int generated; /* tokens; but chunks, where the target does not count as it goes */
    int prompt_tokens;
    int cached_tokens; /* or TOKENS_UNKNOWN */
    double sent_at;
    double first_token_at;
    double last_token_at;
} Progress;

/* A conversation, which has one request at a time. A zeroed one is empty. */
struct Stream {
    bool goes_on; /* its answers join the conversation */
    /* Or NULL. Called under the target's lock, perhaps on another thread, after new tokens and at
     * the request's end. True if what is awaited may now hold. */
    bool (*changed)(Stream *stream, const Progress *before);
    void *context;

    Progress progress;
    int computed; /* of the conversation: what the next request could find in a cache */

    /* The target's own. */
    Target *target;
    Tokens tokens;
    Buffer text; /* in their place, for a server that takes no ids */
    uint64_t request;
};

/* Requests that start together, and differ in their prompts and seeds. */
typedef struct {
    int streams;
    int prompt_tokens;
    int timed_steps; /* of decode; 0 times the first token */
} Batch;

/* One timed batch. */
typedef struct {
    double seconds;
    int prompt_tokens;      /* of a stream, as the target counted them */
    int64_t context_tokens; /* the rest are sums over an engine's steps of decode */
    int64_t routed_experts;
    int64_t drafts;
    int64_t accepted_drafts;
} BenchRun;

/* Is called under the target's lock. */
typedef bool Condition(void *context);

typedef struct {
    /* Fails with an obstacle if the batch is known not to fit. */
    bool (*check_batch)(const Target *target, Batch batch, Error *error);
    /* May meet an obstacle too. No stream may be open. */
    bool (*run_batch)(Target *target, Batch batch, BenchRun *run, Error *error);

    /* Adds so many random tokens to the conversation. */
    void (*extend)(Target *target, Stream *stream, int count);
    /* The answer is sampled, and no end token stops it. The stream must outlive the request. */
    bool (*submit)(Target *target, Stream *stream, int max_tokens, Error *error);
    /* The request may stay open a little longer. */
    void (*cancel)(Target *target, Stream *stream);
    /* The condition must hold at the latest when every request has ended. */
    bool (*await)(Target *target, Condition *holds, void *context, Error *error);

    void (*close)(Target *target);
} TargetMethods;

struct Target {
    const TargetMethods *methods;
    const Log *log;
    char *model;
    int context;            /* prompt and answer together; 0 if a server does not tell */
    int max_streams;        /* that run at once; likewise */
    bool counts_as_it_goes; /* if not, only the end of an answer tells its tokens */
    Random random;          /* never reset, so that no two prompts are alike */
    pthread_mutex_t lock;

    /* Of an engine. */
    Runtime *runtime; /* NULL for a server */
    const RuntimeOptions *options;
    bool dummy;
    double load_seconds;

    /* Of a server. */
    const char *url;
    const char *prompt_form; /* in words */
};

/* Loads the model. Only one that is opened `for_batches` can run them. */
Target *local_open(const RuntimeOptions *options, bool for_batches, Error *error);

/* Takes NULL. */
void target_close(Target *target);

/* An obstacle is an error that spoils one case alone, which is then skipped. */
#define OBSTACLE_FIELD "case"
#define obstacle_set(error, ...) error_field(error, OBSTACLE_FIELD, __VA_ARGS__)

/* If the error is an obstacle, is true, and copies its message to `reason` unless that is NULL. */
bool obstacle_take(const Error *error, char **reason);

/* The tokens that each stream of a batch must generate. */
int batch_answer_tokens(Batch batch);

/* A Condition on a stream. */
bool stream_has_ended(void *context);

/* Cancels its request, waits for the end, and frees its conversation. Takes a zeroed one. */
void stream_close(Stream *stream);
