#include "engine/request.h"

#include <math.h>
#include <string.h>

#include "engine/prompt_image.h"

/* Far above any use, and low enough that no logit is scaled into an infinity or a zero. */
#define MAX_LOGIT_SCALE 1000.0F

Request request_new(const RequestRules *rules)
{
    return (Request){
        .max_tokens = REQUEST_NO_MAX_TOKENS,
        .sampling = rules->sampling,
        .top_logprobs = STEP_NO_LOGPROBS,
        .prompt_logprobs = STEP_NO_LOGPROBS,
    };
}

static bool check_token(const char *field, int32_t token, const RequestRules *rules, Error *error)
{
    if (token < 0 || token >= rules->vocabulary) {
        return error_field(error, field, "%s holds the token id %d, but ids go from 0 to %d", field,
                           token, rules->vocabulary - 1);
    }
    return true;
}

static bool check_tokens(const char *field, const int32_t *tokens, size_t count,
                         const RequestRules *rules, Error *error)
{
    for (size_t i = 0; i < count; i++) {
        if (!check_token(field, tokens[i], rules, error)) {
            return false;
        }
    }
    return true;
}

static bool check_count(const char *field, size_t count, int limit, Error *error)
{
    if (count > (size_t)limit) {
        return error_field(error, field, "%s has %zu entries; at most %d are allowed", field, count,
                           limit);
    }
    return true;
}

/* Agents match the opening words, OpenAI's own, to know that they should compact a chat. */
static bool check_context(const char *field, int answer, const Request *request,
                          const RequestRules *rules, Error *error)
{
    size_t total = request->prompt_length + (size_t)answer;
    if (total > (size_t)rules->max_model_len) {
        const char *remedy = strcmp(field, "prompt") == 0 ? "shorten the" : "lower";
        return error_field(error, field,
                           "This model's maximum context length is %d tokens, but the prompt has "
                           "%zu and the answer needs room for %d; %s %s",
                           rules->max_model_len, request->prompt_length, answer, remedy, field);
    }
    return true;
}

static bool check_lengths(const Request *request, const RequestRules *rules, Error *error)
{
    bool has_max = request->max_tokens != REQUEST_NO_MAX_TOKENS;
    if (request->prompt_length == 0) {
        return error_field(error, "prompt", "prompt is empty; it needs at least one token");
    }
    if (has_max && request->max_tokens < 0) {
        return error_field(error, "max_tokens", "max_tokens must be at least 0, not %d",
                           request->max_tokens);
    }
    if (request->min_tokens < 0) {
        return error_field(error, "min_tokens", "min_tokens must be at least 0, not %d",
                           request->min_tokens);
    }
    if (has_max && request->min_tokens > request->max_tokens) {
        return error_field(error, "min_tokens",
                           "min_tokens must be at most max_tokens (%d), not %d",
                           request->max_tokens, request->min_tokens);
    }
    return check_context("prompt", request->max_tokens == 0 ? 0 : 1, request, rules, error) &&
           check_context("max_tokens", has_max ? request->max_tokens : 0, request, rules, error) &&
           check_context("min_tokens", request->min_tokens, request, rules, error);
}

static bool check_sampling(const Sampling *sampling, Error *error)
{
    const struct {
        const char *field;
        float value;
        float low;
        float high;
        bool low_excluded;
    } ranges[] = {
        {"temperature", sampling->temperature, 0.0F, MAX_LOGIT_SCALE, false},
        {"top_p", sampling->top_p, 0.0F, 1.0F, true},
        {"min_p", sampling->min_p, 0.0F, 1.0F, false},
        {"repetition_penalty", sampling->repetition_penalty, 0.0F, MAX_LOGIT_SCALE, true},
        {"frequency_penalty", sampling->frequency_penalty, -2.0F, 2.0F, false},
        {"presence_penalty", sampling->presence_penalty, -2.0F, 2.0F, false},
    };
    for (size_t i = 0; i < COUNT_OF(ranges); i++) {
        float value = ranges[i].value;
        bool above_low = ranges[i].low_excluded ? value > ranges[i].low : value >= ranges[i].low;
        if (!above_low || value > ranges[i].high) {
            return error_field(error, ranges[i].field, "%s must be %s %g and at most %g, not %g",
                               ranges[i].field, ranges[i].low_excluded ? "above" : "at least",
                               ranges[i].low, ranges[i].high, value);
        }
    }
    if (sampling->top_k < -1) {
        return error_field(error, "top_k", "top_k must be positive, or 0 or -1 for all, not %d",
                           sampling->top_k);
    }
    return true;
}

static bool check_biases(const Request *request, const RequestRules *rules, Error *error)
{
    if (!check_count("logit_bias", request->logit_bias_count, REQUEST_MAX_BIASES, error)) {
        return false;
    }
    for (size_t i = 0; i < request->logit_bias_count; i++) {
        StepBias bias = request->logit_bias[i];
        if (!check_token("logit_bias", bias.token, rules, error)) {
            return false;
        }
        if (isnan(bias.bias)) {
            return error_field(error, "logit_bias", "logit_bias for token %d is not a number",
                               bias.token);
        }
    }
    return true;
}

static bool check_logprobs(const char *field, int count, Error *error)
{
    if (count != STEP_NO_LOGPROBS && (count < 0 || count > STEP_MAX_TOP_LOGPROBS)) {
        return error_field(error, field, "%s must be from 0 to %d, not %d", field,
                           STEP_MAX_TOP_LOGPROBS, count);
    }
    return true;
}

static bool has_placeholders(const Request *request, size_t first, size_t end, int32_t token)
{
    if (first > request->prompt_length || end > request->prompt_length) {
        return false;
    }
    while (first < end && request->prompt[first] == token) {
        first++;
    }
    return first == end;
}

static bool check_images(const Request *request, const ImageRules *rules, Error *error)
{
    if (request->image_count > 0 && rules->max_tokens == 0) {
        return error_field(error, "images", "this model takes no images");
    }
    size_t end = 0;
    for (size_t i = 0; i < request->image_count; i++) {
        RequestImage image = request->images[i];
        int tokens = prompt_image_plan(image.image)->tokens;
        if (tokens > rules->max_tokens) {
            return error_field(error, "images", "images[%zu] has %d tokens; at most %d are allowed",
                               i, tokens, rules->max_tokens);
        }
        if (image.position < end ||
            !has_placeholders(request, image.position, image.position + tokens, rules->token)) {
            return error_field(
                error, "images",
                "images[%zu] needs the token %d at %d positions of its own, from %zu", i,
                rules->token, tokens, image.position);
        }
        end = image.position + tokens;
    }
    return check_count("images", request->image_count, REQUEST_MAX_IMAGES, error);
}

bool request_check(const Request *request, const RequestRules *rules, Error *error)
{
    const char *stops = "stop_token_ids";
    return check_lengths(request, rules, error) &&
           check_tokens("prompt", request->prompt, request->prompt_length, rules, error) &&
           check_images(request, &rules->images, error) &&
           check_count(stops, request->stop_token_count, REQUEST_MAX_STOP_TOKENS, error) &&
           check_tokens(stops, request->stop_token_ids, request->stop_token_count, rules, error) &&
           check_sampling(&request->sampling, error) && check_biases(request, rules, error) &&
           check_logprobs("top_logprobs", request->top_logprobs, error) &&
           check_logprobs("prompt_logprobs", request->prompt_logprobs, error);
}
