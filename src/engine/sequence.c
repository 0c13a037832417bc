#include "engine/sequence.h"

#include <stdlib.h>

#include "base/memory.h"
#include "kernels/sampling.h"

#define MAX_BIAS 100.0F

/* The list's entry for a token, added with no bias if it is new. */
static StepBias *bias_entry(BiasList *list, int32_t token)
{
    for (int i = 0; i < list->count; i++) {
        if (list->items[i].token == token) {
            return &list->items[i];
        }
    }
    list->items[list->count] = (StepBias){.token = token};
    return &list->items[list->count++];
}

static BiasList merge_biases(const Request *request, const Tokens *banned)
{
    BiasList list = {
        .items = memory_new(request->logit_bias_count + banned->count, sizeof *list.items),
    };
    for (size_t i = 0; i < request->logit_bias_count; i++) {
        StepBias given = request->logit_bias[i];
        bias_entry(&list, given.token)->bias += fminf(fmaxf(given.bias, -MAX_BIAS), MAX_BIAS);
    }
    for (size_t i = 0; i < banned->count; i++) {
        bias_entry(&list, banned->ids[i])->bias = -INFINITY;
    }
    return list;
}

static StepSample answer_sample(const Request *request, const RequestRules *rules)
{
    const Sampling *sampling = &request->sampling;
    bool greedy = sampling->temperature < SAMPLING_MIN_TEMPERATURE;
    bool keeps_all = sampling->top_k <= 0 || sampling->top_k >= rules->vocabulary;
    return (StepSample){
        .seed = request->seed,
        .target = STEP_NO_TARGET,
        .top_logprobs = MIN(request->top_logprobs, rules->vocabulary),
        .prompt_length = (int)request->prompt_length,
        .top_k = keeps_all ? 0 : sampling->top_k,
        .temperature = greedy ? 0.0F : sampling->temperature,
        .top_p = sampling->top_p,
        .min_p = sampling->min_p,
        .repetition_penalty = sampling->repetition_penalty,
        .frequency_penalty = sampling->frequency_penalty,
        .presence_penalty = sampling->presence_penalty,
    };
}

static int answer_limit(const Request *request, const RequestRules *rules)
{
    if (request->max_tokens != REQUEST_NO_MAX_TOKENS) {
        return request->max_tokens;
    }
    int room = rules->max_model_len - (int)request->prompt_length;
    if (rules->default_max_tokens == 0) {
        return room;
    }
    return MIN(room, MAX(rules->default_max_tokens, request->min_tokens));
}

Sequence *sequence_new(const Request *request, const RequestRules *rules, Listener listener)
{
    int prompt_length = (int)request->prompt_length;
    Sequence *sequence = memory_new(1, sizeof *sequence);
    *sequence = (Sequence){
        .prompt_length = prompt_length,
        .min_length = prompt_length + request->min_tokens,
        .max_length = prompt_length + answer_limit(request, rules),
        .prompt_logprobs = MIN(request->prompt_logprobs, rules->vocabulary),
        .sample = answer_sample(request, rules),
        .guide = request->guide,
        .priority = request->priority,
        .listener = listener,
        .length = prompt_length,
        .slot = SEQUENCE_NO_SLOT,
    };
    sequence->tokens = memory_new(sequence->max_length, sizeof *sequence->tokens);
    memcpy(sequence->tokens, request->prompt, prompt_length * sizeof *sequence->tokens);
    sequence->table.capacity = DIVIDE_UP(sequence_max_rows(sequence), PAGE_TOKENS);
    sequence->table.pages = memory_new(sequence->table.capacity, sizeof *sequence->table.pages);
    chain_init(&sequence->chain, sequence->tokens, prompt_length, sequence_max_rows(sequence));
    sequence->images = sequence_images_new(request, &rules->images, &sequence->chain);
    claim_init(&sequence->claim, sequence_max_rows(sequence));
    sequence->wanted = memory_new(prompt_length / PAGE_TOKENS + 1, sizeof *sequence->wanted);
    for (int i = 0; i < BOUNDARY_COUNT; i++) {
        sequence->boundaries[i] = (int)MIN(request->boundaries[i], request->prompt_length);
    }

    tokens_append(&sequence->stop_tokens, request->stop_token_ids, request->stop_token_count);
    if (!request->ignore_eos) {
        tokens_append(&sequence->stop_tokens, rules->end_tokens, rules->end_token_count);
    }
    sequence->biases = merge_biases(request, &(Tokens){0});
    if (request->min_tokens > 0) {
        sequence->early_biases = merge_biases(request, &sequence->stop_tokens);
    }
    return sequence;
}

void sequence_hash_prompt(Sequence *sequence, Digest identity, const char *salt)
{
    chain_seed(&sequence->chain, identity, salt);
    chain_key_pages(&sequence->chain, sequence->prompt_length / PAGE_TOKENS);
}

void sequence_prepare_drafts(Sequence *sequence, const Speculation *speculation)
{
    if (speculation->source == DRAFTS_FROM_REPEATS) {
        repeats_init(&sequence->drafts.repeats, sequence->tokens, sequence->length,
                     sequence->max_length, speculation->gram);
    }
}

void sequence_free(Sequence *sequence)
{
    assert(sequence->table.count == 0);
    free(sequence->table.pages);
    free(sequence->wanted);
    claim_free(&sequence->claim);
    chain_free(&sequence->chain);
    sequence_images_free(&sequence->images);
    repeats_free(&sequence->drafts.repeats);
    free(sequence->tokens);
    free(sequence->biases.items);
    free(sequence->early_biases.items);
    tokens_free(&sequence->stop_tokens);
    free(sequence);
}

FinishReason sequence_append(Sequence *sequence, int32_t token)
{
    assert(sequence->pending > 0 && sequence->length < sequence->max_length);
    sequence->pending--;
    sequence->tokens[sequence->length++] = token;
    if (sequence->guide && !sequence->guide->accept(sequence->guide, token)) {
        return FINISH_LENGTH;
    }
    if (sequence->length > sequence->min_length && tokens_contain(&sequence->stop_tokens, token)) {
        return FINISH_STOP;
    }
    return sequence->length == sequence->max_length ? FINISH_LENGTH : FINISH_NONE;
}

void sequence_send(const Sequence *sequence, Event event, double now)
{
    event.at = now;
    event.started_at = sequence->started_at;
    event.restored_at = sequence->restored_at;
    event.cached_tokens = sequence->cached_tokens;
    sequence->listener.event(sequence->listener.context, &event);
}
