/* What the server counts of its requests, and /metrics. docs/monitoring.md lists the names. For the
 * event loop's thread only. */
#pragma once

#include "server/prometheus.h"
#include "server/service.h"

typedef enum {
    MEASURE_FIRST_TOKEN,
    MEASURE_TOKEN_GAP,
    MEASURE_MEAN_TOKEN_GAP,
    MEASURE_WHOLE_TIME,
    MEASURE_QUEUE_TIME,
    MEASURE_PREFILL_TIME,
    MEASURE_DECODE_TIME,
    MEASURE_PROMPT_TOKENS,
    MEASURE_COMPUTED_TOKENS,
    MEASURE_GENERATED_TOKENS,
    MEASURE_MOST_GENERATED_TOKENS,
    MEASURE_COUNT,
} Measure;

typedef enum {
    SOURCE_COMPUTED,
    SOURCE_POOL,
    SOURCE_TIERS,
    SOURCE_COUNT,
} TokenSource;

enum {
    STATUS_CLASSES = 6, /* by a status's first digit; 0 is a client that went first */
};

/* Of the requests that one replica got. */
typedef struct {
    Histogram histograms[MEASURE_COUNT];
    uint64_t prompt_tokens[SOURCE_COUNT];
    uint64_t generated_tokens;
    uint64_t finishes[FINISH_ERROR + 1];
} ReplicaMetrics;

typedef struct Metrics {
    const Runtime *runtime;
    ReplicaMetrics *replicas;
    uint64_t replies[STATUS_CLASSES];
    size_t open_calls;
} Metrics;

/* One choice's way through the engine. Times are clock_seconds(), and 0 until they have come. */
typedef struct {
    double received;
    double submitted;
    double started;
    double restored;
    double first_token;
    double last_token;
    size_t prompt_tokens;
    size_t cached_tokens;
    size_t tokens;
} ChoiceTimes;

/* Notes the event in both. For an EVENT_END, `finish` is what the client is told. */
void metrics_note_event(ReplicaMetrics *metrics, ChoiceTimes *choice, const Event *event,
                        FinishReason finish);

void metrics_observe(ReplicaMetrics *metrics, Measure measure, double value);

/* For metrics_page.c. */
void metrics_expose_histograms(const ReplicaMetrics *metrics, Exposition *out);

bool answer_metrics(const Service *service, const Json *body, Buffer *text, Error *error);
