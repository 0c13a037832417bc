#include "server/metrics.h"

/* vLLM's, and finer ones below, where our tokens fall. */
static const Bounds FIRST_TOKEN_SECONDS = {0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1,
                                           0.25,  0.5,   0.75, 1,    2.5,  5,    7.5,  10,
                                           20,    40,    80,   160,  640,  2560};
static const Bounds GAP_SECONDS = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1,
                                   0.15,  0.2,    0.3,   0.4,  0.5,   0.75, 1,     2.5,
                                   5,     7.5,    10,    20,   40,    80};
static const Bounds REQUEST_SECONDS = {0.01, 0.03, 0.1, 0.3, 0.5, 0.8, 1,    1.5,
                                       2,    2.5,  5,   10,  15,  20,  30,   40,
                                       50,   60,   120, 240, 480, 960, 1920, 7680};
static const Bounds TOKENS = {1,   2,   5,   10,  20,  50,  100, 200, 500, 1e3,
                              2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5, 1e6};

static const struct {
    const char *name;
    const double *bounds;
    const char *help;
} MEASURES[MEASURE_COUNT] = {
    [MEASURE_FIRST_TOKEN] = {"vllm:time_to_first_token_seconds", FIRST_TOKEN_SECONDS,
                             "From a request's first byte to its first token."},
    [MEASURE_TOKEN_GAP] = {"vllm:inter_token_latency_seconds", GAP_SECONDS,
                           "Between two tokens of an answer."},
    [MEASURE_MEAN_TOKEN_GAP] = {"vllm:request_time_per_output_token_seconds", GAP_SECONDS,
                                "An answer's mean time between tokens."},
    [MEASURE_WHOLE_TIME] = {"vllm:e2e_request_latency_seconds", REQUEST_SECONDS,
                            "From a request's first byte to its last token."},
    [MEASURE_QUEUE_TIME] = {"vllm:request_queue_time_seconds", REQUEST_SECONDS,
                            "In the queue, until a request first starts."},
    [MEASURE_PREFILL_TIME] = {"vllm:request_prefill_time_seconds", REQUEST_SECONDS,
                              "From its start to its first token."},
    [MEASURE_DECODE_TIME] = {"vllm:request_decode_time_seconds", REQUEST_SECONDS,
                             "From its first token to its last."},
    [MEASURE_PROMPT_TOKENS] = {"vllm:request_prompt_tokens", TOKENS, "Tokens in a prompt."},
    [MEASURE_COMPUTED_TOKENS] = {"vllm:request_prefill_kv_computed_tokens", TOKENS,
                                 "Tokens of a prompt that were not cached."},
    [MEASURE_GENERATED_TOKENS] = {"vllm:request_generation_tokens", TOKENS, "Tokens in an answer."},
    [MEASURE_MOST_GENERATED_TOKENS] = {"vllm:request_max_num_generation_tokens", TOKENS,
                                       "Tokens in the longest of a request's choices."},
};

void metrics_observe(ReplicaMetrics *metrics, Measure measure, double value)
{
    histogram_observe(&metrics->histograms[measure], MEASURES[measure].bounds, MAX(value, 0));
}

void metrics_expose_histograms(const ReplicaMetrics *metrics, Exposition *out)
{
    for (int i = 0; i < MEASURE_COUNT; i++) {
        expose_histogram(out, MEASURES[i].name, MEASURES[i].help, &metrics->histograms[i],
                         MEASURES[i].bounds);
    }
}

static void count_prompt(ReplicaMetrics *metrics, const ChoiceTimes *choice, const Event *event)
{
    metrics->prompt_tokens[SOURCE_COMPUTED] += choice->prompt_tokens - choice->cached_tokens;
    metrics->prompt_tokens[event->restored_at > 0 ? SOURCE_TIERS : SOURCE_POOL] +=
        choice->cached_tokens;
}

static void note_token(ReplicaMetrics *metrics, ChoiceTimes *choice, const Event *event)
{
    if (choice->tokens == 0) {
        choice->first_token = event->at;
        count_prompt(metrics, choice, event);
        metrics_observe(metrics, MEASURE_FIRST_TOKEN, event->at - choice->received);
    } else {
        metrics_observe(metrics, MEASURE_TOKEN_GAP, event->at - choice->last_token);
    }
    choice->last_token = event->at;
    choice->tokens++;
    metrics->generated_tokens++;
}

static void note_success(ReplicaMetrics *metrics, ChoiceTimes *choice, const Event *event)
{
    if (choice->tokens == 0) { /* it only scored its prompt */
        choice->first_token = choice->last_token = event->at;
        count_prompt(metrics, choice, event);
    }
    double decoding = choice->last_token - choice->first_token;
    metrics_observe(metrics, MEASURE_WHOLE_TIME, choice->last_token - choice->received);
    metrics_observe(metrics, MEASURE_QUEUE_TIME, choice->started - choice->submitted);
    metrics_observe(metrics, MEASURE_PREFILL_TIME, choice->first_token - choice->started);
    metrics_observe(metrics, MEASURE_DECODE_TIME, decoding);
    metrics_observe(metrics, MEASURE_PROMPT_TOKENS, (double)choice->prompt_tokens);
    metrics_observe(metrics, MEASURE_COMPUTED_TOKENS,
                    (double)(choice->prompt_tokens - choice->cached_tokens));
    metrics_observe(metrics, MEASURE_GENERATED_TOKENS, (double)choice->tokens);
    if (choice->tokens > 1) {
        metrics_observe(metrics, MEASURE_MEAN_TOKEN_GAP, decoding / (double)(choice->tokens - 1));
    }
}

void metrics_note_event(ReplicaMetrics *metrics, ChoiceTimes *choice, const Event *event,
                        FinishReason finish)
{
    choice->started = event->started_at;
    choice->restored = event->restored_at;
    choice->cached_tokens = (size_t)event->cached_tokens;
    if (event->kind == EVENT_TOKEN) {
        note_token(metrics, choice, event);
    } else if (event->kind == EVENT_END) {
        metrics->finishes[finish]++;
        if (finish == FINISH_STOP || finish == FINISH_LENGTH) {
            note_success(metrics, choice, event);
        }
    }
}
