#include "server/job.h"

#include <stdlib.h>

#include "base/random.h"
#include "engine/answer.h"

Job job_new(const RequestRules *rules)
{
    return (Job){.n = 1, .request = request_new(rules), .skip_special_tokens = true};
}

void job_free(Job *job)
{
    for (size_t i = 0; i < job->prompt_count; i++) {
        prompt_free(&job->prompts[i]);
        if (job->echoes) {
            buffer_free(&job->echoes[i]);
        }
    }
    for (size_t i = 0; i < job->stop_count; i++) {
        buffer_free(&job->stops[i]);
    }
    if (job->dialect_state) {
        job->free_dialect_state(job->dialect_state);
    }
    attachments_free(&job->attachments);
    free(job->prompts);
    free(job->echoes);
    free(job->cache_salt);
    free(job->stops);
    free(job->biases);
    tokens_free(&job->stop_tokens);
    tokens_free(&job->marker_tokens);
    json_object_put(job->parser.tools);
    loan_return(job->constraint.grammar);
    loan_return(job->constraint.once_opened);
    tokens_free(&job->constraint.end_tokens);
    tokens_free(&job->constraint.reopening);
    tokens_free(&job->constraint.closing);
    *job = (Job){0};
}

size_t job_choice_count(const Job *job)
{
    return job->prompt_count * (size_t)job->n;
}

const Prompt *job_prompt(const Job *job, size_t choice)
{
    return &job->prompts[choice / (size_t)job->n];
}

Request job_request(const Job *job, size_t choice, const RequestRules *rules)
{
    Request request = job->request;
    request_set_prompt(&request, job_prompt(job, choice));
    request.images = job->attachments.placed;
    request.image_count = job->attachments.count;
    request.cache_salt = job->cache_salt;
    request.stop_token_ids = job->stop_tokens.ids;
    request.stop_token_count = job->stop_tokens.count;
    request.logit_bias = job->biases;
    request.logit_bias_count = job->bias_count;
    if (job->echo) {
        request.prompt_logprobs = request.top_logprobs;
    }

    /* A default gives way to the end of the context; only a limit that was asked for is refused. */
    int default_limit = MAX(job->default_max_tokens, request.min_tokens);
    if (request.max_tokens == REQUEST_NO_MAX_TOKENS && job->default_max_tokens > 0 &&
        request.prompt_length + (size_t)default_limit <= (size_t)rules->max_model_len) {
        request.max_tokens = default_limit;
    }

    /* Hashed, not added, so that requests with neighbouring seeds share no choice. */
    size_t sibling = choice % (size_t)job->n;
    if (sibling > 0) {
        request.seed = random_at(request.seed, sibling);
    }
    return request;
}

static bool check_stop_bytes(const Job *job, Error *error)
{
    size_t bytes = 0;
    for (size_t i = 0; i < job->stop_count; i++) {
        bytes += job->stops[i].size;
    }
    return bytes * job_choice_count(job) <= JOB_MAX_ALL_STOP_BYTES ||
           error_field(error, "stop",
                       "the bytes of stop, times the number of choices, must be at most %d",
                       JOB_MAX_ALL_STOP_BYTES);
}

bool job_check(const Job *job, const RequestRules *rules, Error *error)
{
    if (job_choice_count(job) > JOB_MAX_CHOICES) {
        return error_field(error, "n", "n times the number of prompts must be at most %d",
                           JOB_MAX_CHOICES);
    }
    if (!check_stop_bytes(job, error)) {
        return false;
    }
    size_t prompt_tokens = 0;
    for (size_t choice = 0; choice < job_choice_count(job); choice += (size_t)job->n) {
        Request request = job_request(job, choice, rules);
        if (!request_check(&request, rules, error)) {
            return false;
        }
        prompt_tokens += request.prompt_length * (size_t)job->n;
    }
    return prompt_tokens <= JOB_MAX_PROMPT_TOKENS ||
           error_field(error, "n", "n times the prompts' tokens must be at most %d",
                       JOB_MAX_PROMPT_TOKENS);
}
