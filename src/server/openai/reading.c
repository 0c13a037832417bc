#include "server/openai/reading.h"

#include <float.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/tokenizer/characters.h"
#include "text/tokenizer/tokenizer.h"

enum {
    MAX_ID_DIGITS = 9,
    NO_SEED = -1, /* as vLLM and llama.cpp read it */
};

static const Unsupported UNSUPPORTED[] = {
    {"structural_tag", NULL},    {"use_beam_search", "false"},   {"prompt_logprobs", NULL},
    {"logprob_token_ids", "[]"}, {"allowed_token_ids", NULL},    {"bad_words", "[]"},
    {"logits_processors", "[]"}, {"repetition_detection", NULL}, {"truncate_prompt_tokens", NULL},
};

bool refuse_unsupported(const Json *body, const Unsupported *fields, size_t count, Error *error)
{
    for (size_t i = 0; i < count; i++) {
        const char *neutral = fields[i].neutral;
        Json *value = json_member(body, fields[i].field);
        if (value && (!neutral || strcmp(json_object_to_json_string_ext(value, 0), neutral) != 0)) {
            return error_field(error, fields[i].field, "%s is not supported; leave it out%s%s",
                               fields[i].field, neutral ? ", or send " : "",
                               neutral ? neutral : "");
        }
    }
    return true;
}

bool read_container(const Json *object, const char *key, json_type type, Json **value, Error *error)
{
    *value = json_member(object, key);
    return !*value || json_object_is_type(*value, type) ||
           error_field(error, key, "%s must be an %s", key, json_type_to_name(type));
}

bool read_token_ids(const Service *service, const Json *array, const char *field, Tokens *tokens,
                    Error *error)
{
    int vocabulary = service->rules->vocabulary;
    for (size_t i = 0; i < json_object_array_length(array); i++) {
        int64_t id = 0;
        if (!json_to_int64(json_object_array_get_idx(array, i), &id) || id < 0 ||
            id >= vocabulary) {
            return error_field(error, field, "item %zu of %s must be a token id, from 0 to %d", i,
                               field, vocabulary - 1);
        }
        tokens_push(tokens, (int32_t)id);
    }
    return true;
}

PromptOptions prompt_options(const Service *service, const Job *job)
{
    PromptOptions options = {.tokenizer = service->tokenizer,
                             .vocabulary = service->rules->vocabulary,
                             .image_token = service->sight.image_token};
    if (job) {
        /* A text's score must not depend on what was asked before. */
        bool is_scored = job->echo && job->request.top_logprobs != STEP_NO_LOGPROBS;
        options.answers = is_scored ? NULL : service->answers;
        options.salt = job->cache_salt;
        options.context = (size_t)service->rules->max_model_len;
    }
    return options;
}

bool read_text_prompt(const Service *service, const Json *body, const Job *job, Json *text,
                      Prompt *prompt, Error *error)
{
    PromptOptions options = prompt_options(service, job);
    bool add_special_tokens = true;
    return service_check_tokenizer(service, "prompt", error) &&
           json_read_bool(body, "add_special_tokens", &add_special_tokens, error) &&
           text_prompt(&options, json_object_get_string(text),
                       (size_t)json_object_get_string_len(text), add_special_tokens, prompt, error);
}

static bool to_float(const Json *json, float *value)
{
    if (!json_object_is_type(json, json_type_int) && !json_object_is_type(json, json_type_double)) {
        return false;
    }
    double number = json_object_get_double(json);
    *value = (float)MAX(-FLT_MAX, MIN(FLT_MAX, number));
    return number == number;
}

/* Only the types are checked here: the ranges are the engine's. */
static bool read_sampling(const Json *body, Sampling *sampling, Error *error)
{
    const struct {
        const char *key;
        float *value;
    } numbers[] = {
        {"temperature", &sampling->temperature},
        {"top_p", &sampling->top_p},
        {"min_p", &sampling->min_p},
        {"repetition_penalty", &sampling->repetition_penalty},
        {"frequency_penalty", &sampling->frequency_penalty},
        {"presence_penalty", &sampling->presence_penalty},
    };
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        Json *number = json_member(body, numbers[i].key);
        if (number && !to_float(number, numbers[i].value)) {
            return error_field(error, numbers[i].key, "%s must be a number", numbers[i].key);
        }
    }
    return json_read_int(body, "top_k", -1, INT_MAX, &sampling->top_k, error);
}

static bool read_seed(const Json *body, Request *request, Error *error)
{
    Json *seed = json_member(body, "seed");
    int64_t value = NO_SEED;
    if (seed && !json_to_int64(seed, &value)) {
        return error_field(error, "seed", "seed must be a whole number");
    }
    request->has_seed = value != NO_SEED;
    request->seed = value < 0 ? (uint64_t)value : json_object_get_uint64(seed);
    return true;
}

static bool read_priority(const Json *body, Request *request, Error *error)
{
    Json *priority = json_member(body, "priority");
    return !priority || json_to_int64(priority, &request->priority) ||
           error_field(error, "priority", "priority must be a whole number; the lower goes first");
}

/* An empty salt is more likely an unset variable than a wish to share with everyone. */
static bool read_salt(const Json *body, Job *job, Error *error)
{
    const char *salt = NULL;
    if (!json_read_string(body, "cache_salt", &salt, error)) {
        return false;
    }
    if (salt && (!*salt || strlen(salt) > JOB_MAX_SALT_BYTES)) {
        return error_field(error, "cache_salt", "cache_salt must be 1 to %d bytes, or be left out",
                           JOB_MAX_SALT_BYTES);
    }
    job->cache_salt = string_copy(salt);
    return true;
}

static bool read_biases(const Json *body, Job *job, Error *error)
{
    const char *field = "logit_bias";
    Json *biases = NULL;
    if (!read_container(body, field, json_type_object, &biases, error)) {
        return false;
    }
    if (!biases) {
        return true;
    }
    job->biases = memory_new((size_t)json_object_object_length(biases), sizeof *job->biases);
    json_object_object_foreach(biases, key, value)
    {
        StepBias *bias = &job->biases[job->bias_count++];
        size_t digits = strspn(key, "0123456789");
        if (digits == 0 || digits > MAX_ID_DIGITS || key[digits] || !to_float(value, &bias->bias)) {
            return error_field(error, field, "%s must map token ids to numbers, as {\"42\": -100}",
                               field);
        }
        bias->token = (int32_t)strtol(key, NULL, 10);
    }
    return true;
}

static bool add_stop(Job *job, const char *field, Json *text, Error *error)
{
    if (!json_object_is_type(text, json_type_string)) {
        return error_field(error, field, "%s must be a string or an array of strings", field);
    }
    Buffer *stop = &job->stops[job->stop_count++];
    *stop = (Buffer){0};
    append_json_text(stop, text);
    if (stop->size == 0 || stop->size > JOB_MAX_STOP_BYTES ||
        characters_valid_size(stop->data, stop->size) < stop->size) {
        return error_field(error, field, "each stop string must be 1 to %d bytes of UTF-8",
                           JOB_MAX_STOP_BYTES);
    }
    return true;
}

bool read_stop_strings(const Service *service, const Json *body, const char *field, Job *job,
                       Error *error)
{
    Json *stop = json_member(body, field);
    bool is_array = json_object_is_type(stop, json_type_array);
    size_t count = is_array ? json_object_array_length(stop) : stop != NULL;
    if (count == 0) {
        return true;
    }
    if (job->stop_count + count > JOB_MAX_STOPS) {
        return error_field(error, field, "%s may hold at most %d strings", field, JOB_MAX_STOPS);
    }
    job->stops = memory_resize(job->stops, job->stop_count + count, sizeof *job->stops);
    for (size_t i = 0; i < count; i++) {
        if (!add_stop(job, field, is_array ? json_object_array_get_idx(stop, i) : stop, error)) {
            return false;
        }
    }
    return service_check_tokenizer(service, field, error);
}

static bool read_stop_tokens(const Service *service, const Json *body, Job *job, Error *error)
{
    Json *ids = NULL;
    return read_container(body, "stop_token_ids", json_type_array, &ids, error) &&
           (!ids || read_token_ids(service, ids, "stop_token_ids", &job->stop_tokens, error));
}

static bool read_switches(const Json *body, Job *job, Error *error)
{
    Json *stream_options = NULL;
    if (!read_container(body, "stream_options", json_type_object, &stream_options, error)) {
        return false;
    }
    const struct {
        const Json *object;
        const char *key;
        bool *value;
    } switches[] = {
        {body, "stream", &job->stream},
        {body, "ignore_eos", &job->request.ignore_eos},
        {body, "include_stop_str_in_output", &job->include_stop},
        {body, "skip_special_tokens", &job->skip_special_tokens},
        {body, "return_token_ids", &job->show_token_ids},
        {body, "return_tokens_as_token_ids", &job->spell_tokens_as_ids},
        {stream_options, "include_usage", &job->final_usage},
        {stream_options, "continuous_usage_stats", &job->continuous_usage},
    };
    for (size_t i = 0; i < COUNT_OF(switches); i++) {
        if (!json_read_bool(switches[i].object, switches[i].key, switches[i].value, error)) {
            return false;
        }
    }
    job->continuous_usage = job->continuous_usage && job->final_usage;
    return true;
}

bool read_settings(const Service *service, const Json *body, Job *job, Error *error)
{
    Request *request = &job->request;
    bool ok = refuse_unsupported(body, UNSUPPORTED, COUNT_OF(UNSUPPORTED), error) &&
              json_read_int(body, "n", 1, JOB_MAX_N, &job->n, error) &&
              json_read_int(body, "min_tokens", 0, INT_MAX, &request->min_tokens, error) &&
              read_sampling(body, &request->sampling, error) && read_seed(body, request, error) &&
              read_biases(body, job, error) &&
              read_stop_strings(service, body, "stop", job, error) &&
              read_stop_tokens(service, body, job, error) && read_switches(body, job, error) &&
              read_salt(body, job, error) && read_priority(body, request, error);
    if (service->force_usage) {
        job->final_usage = true;
        job->continuous_usage = true;
    }
    if (!service->tokenizer) {
        job->show_token_ids = true;
        job->spell_tokens_as_ids = true;
    }
    return ok;
}
