#include "server/generation.h"

#include <stdlib.h>

#include "base/memory.h"
#include "server/guide.h"

enum {
    MAX_ECHO_SPAN = 256, /* tokens; writing one span must not hold up the event loop */
};

/* Entries for each token; 0 if the job wants none. */
static size_t logprob_stride(const Generation *generation)
{
    int top = generation->job.request.top_logprobs;
    return top == STEP_NO_LOGPROBS ? 0 : 1 + (size_t)top;
}

static void add_token(Generation *generation, Choice *choice, int32_t token,
                      const StepOutcome *outcome)
{
    size_t at = choice->tokens.count;
    tokens_push(&choice->tokens, token);
    choice->text_ends = memory_grow(choice->text_ends, &choice->text_end_capacity, at + 1,
                                    sizeof *choice->text_ends);
    choice->text_ends[at] = choice->text.size;

    size_t stride = logprob_stride(generation);
    if (stride == 0) {
        return;
    }
    choice->logprobs = memory_grow(choice->logprobs, &choice->logprob_capacity, (at + 1) * stride,
                                   sizeof *choice->logprobs);
    const TokenLogprob missing = {.token = NO_TOKEN};
    TokenLogprob *entries = choice->logprobs + at * stride;
    entries[0] = outcome ? outcome->chosen : missing;
    for (int i = 0; i < (int)stride - 1; i++) {
        entries[1 + i] = outcome && i < outcome->top_count ? outcome->top[i] : missing;
    }
    generation->logprob_count += stride;
}

/* Tokens that are to be scored come later, as events; the first one has nothing to be scored by. */
static void begin_echo(Generation *generation, Choice *choice)
{
    const Prompt *prompt = choice->prompt;
    const Buffer *text = &generation->job.echoes[prompt - generation->job.prompts];
    buffer_append(&choice->text, buffer_text(text), text->size);
    choice->echoed = prompt->tokens.count;
    size_t known = logprob_stride(generation) > 0 ? 1 : prompt->tokens.count;
    for (size_t i = 0; i < known; i++) {
        add_token(generation, choice, prompt->tokens.ids[i], NULL);
    }
}

Generation *generation_create(const Service *service, Job *job)
{
    Generation *generation = memory_new(1, sizeof *generation);
    size_t count = job_choice_count(job);
    *generation = (Generation){
        .service = service,
        .job = *job,
        .created = time(NULL),
        .choices = memory_new(count, sizeof(Choice)),
        .choice_count = count,
        .unfinished = count,
    };
    *job = (Job){0};
    job = &generation->job;

    ReplyOptions options = {
        .stops = job->stops,
        .stop_count = job->stop_count,
        .include_stop = job->include_stop,
        .skip_special_tokens = job->skip_special_tokens,
        .markers = job->marker_tokens,
        .min_tokens = job->request.min_tokens,
    };
    for (size_t i = 0; i < count; i++) {
        Choice *choice = &generation->choices[i];
        *choice = (Choice){.index = i, .prompt = job_prompt(job, i), .stop_token = NO_TOKEN};
        if (service->tokenizer) {
            choice->reply = reply_create(service->tokenizer, &options);
        }
        if (job->parsed) {
            choice->parser = parser_create(&job->parser, &choice->parts);
        }
        choice->guide = guide_create(service, job);
        if (job->echo) {
            begin_echo(generation, choice);
        }
    }
    return generation;
}

void generation_free(Generation *generation)
{
    if (!generation) {
        return;
    }
    for (size_t i = 0; i < generation->choice_count; i++) {
        Choice *choice = &generation->choices[i];
        if (choice->reply) {
            reply_free(choice->reply);
        }
        guide_free(choice->guide);
        tokens_free(&choice->tokens);
        buffer_free(&choice->text);
        free(choice->text_ends);
        parser_free(choice->parser);
        parts_free(&choice->parts);
        free(choice->marks);
        free(choice->logprobs);
    }
    job_free(&generation->job);
    free(generation->choices);
    free(generation);
}

/* Returns why the choice ends with this token, or FINISH_NONE. */
static FinishReason add_text(const Job *job, Choice *choice, const Event *event)
{
    bool is_stop_token = event->finish == FINISH_STOP;
    bool shown = choice->reply && (!is_stop_token || job->include_stop);
    if (shown && reply_push(choice->reply, event->token, &choice->text)) {
        choice->stop_string = &job->stops[reply_stop_index(choice->reply)];
        /* Clients trust an answer that ends in "stop" to have its form, and this one is cut. */
        return job->constraint.is_form ? FINISH_LENGTH : FINISH_STOP;
    }
    if (is_stop_token && tokens_contain(&job->stop_tokens, event->token)) {
        choice->stop_token = event->token;
    }
    if (choice->reply && event->finish != FINISH_NONE) {
        reply_finish(choice->reply, &choice->text);
    }
    return event->finish;
}

/* The text from `start` on came with the event that was just taken. */
static void parse_text(Choice *choice, size_t start)
{
    parser_push(choice->parser, buffer_text(&choice->text) + start, choice->text.size - start);
    if (choice->finish != FINISH_NONE) {
        parser_finish(choice->parser);
    }
    size_t count = choice->tokens.count;
    if (count > 0) {
        choice->marks =
            memory_grow(choice->marks, &choice->mark_capacity, count, sizeof *choice->marks);
        choice->marks[count - 1] = parts_mark(&choice->parts);
    }
}

/* The engine saves no state where a stop string cuts an answer. */
static void remember(const Job *job, const Choice *choice)
{
    if (!choice->stop_string && choice->tokens.count > choice->echoed) {
        SampledAnswer answer = {
            .ids = choice->tokens.ids + choice->echoed,
            .count = choice->tokens.count - choice->echoed,
            .skip_special_tokens = job->skip_special_tokens,
            .markers = job->marker_tokens,
            .parts = choice->finish == FINISH_STOP ? &choice->parts : NULL,
            .reasoning = job->parser.reasoning,
            .think_tags = job->parser.think_tags,
        };
        answer_remember(&choice->prompt->place, &answer);
    }
}

bool generation_accept(Generation *generation, Choice *choice, const Event *event, Error *error)
{
    if (choice->finish != FINISH_NONE) {
        return true;
    }
    choice->cached_tokens = event->cached_tokens;
    size_t text_start = choice->text.size;
    if (event->kind == EVENT_END) {
        choice->finish = event->finish; /* of an answer with no token */
    } else if (event->kind == EVENT_TOKEN) {
        choice->finish = add_text(&generation->job, choice, event);
    }
    if (event->kind != EVENT_END) {
        add_token(generation, choice, event->token, event->logprobs);
    }
    if (choice->parser) {
        parse_text(choice, text_start);
    }
    if (choice->finish != FINISH_NONE) {
        remember(&generation->job, choice);
        generation->unfinished--;
    }
    return generation->logprob_count <= GENERATION_MAX_LOGPROBS ||
           error_field(error, "logprobs",
                       "the answer would hold over %d logprobs; ask for fewer in one request",
                       GENERATION_MAX_LOGPROBS);
}

static Span make_span(Choice *choice, size_t first, size_t end)
{
    size_t text_start = first > 0 ? choice->text_ends[first - 1] : 0;
    size_t text_end = end > 0 ? choice->text_ends[end - 1] : 0;
    return (Span){
        .choice = choice,
        .first = first,
        .end = end,
        .text = buffer_text(&choice->text) + text_start,
        .text_size = text_end - text_start,
        .is_last = choice->finish != FINISH_NONE && end == choice->tokens.count,
    };
}

/* An echo waits for the answer to begin, so that the spans do not depend on timing. */
static bool has_news(const Choice *choice)
{
    if (choice->finish != FINISH_NONE) {
        return !choice->stream_ended;
    }
    return choice->tokens.count > MAX(choice->streamed, choice->echoed);
}

bool generation_next_span(Generation *generation, Span *span)
{
    for (size_t tried = 0; tried < generation->choice_count; tried++) {
        Choice *choice = &generation->choices[generation->next_to_stream];
        generation->next_to_stream = (choice->index + 1) % generation->choice_count;
        if (has_news(choice)) {
            size_t first = choice->streamed;
            size_t end =
                first < choice->echoed ? MIN(first + MAX_ECHO_SPAN, choice->echoed) : first + 1;
            *span = make_span(choice, first, MIN(end, choice->tokens.count));
            choice->streamed = span->end;
            choice->stream_ended = span->is_last;
            return true;
        }
    }
    return false;
}

Span choice_whole_span(Choice *choice)
{
    Span span = make_span(choice, 0, choice->tokens.count);
    span.is_whole = true;
    return span;
}

const TokenLogprob *choice_logprobs(const Generation *generation, const Choice *choice,
                                    size_t token)
{
    return choice->logprobs + token * logprob_stride(generation);
}

const int32_t *span_answer(const Span *span, size_t *count)
{
    size_t first = MAX(span->first, span->choice->echoed);
    *count = span->end > first ? span->end - first : 0;
    return *count > 0 ? span->choice->tokens.ids + first : NULL;
}

static Usage usage_until(const Choice *choice, size_t end)
{
    return (Usage){
        .prompt_tokens = choice->prompt->tokens.count,
        .cached_tokens = (size_t)choice->cached_tokens,
        .completion_tokens = end - MIN(end, choice->echoed),
    };
}

Usage span_usage(const Span *span)
{
    return usage_until(span->choice, span->end);
}

Usage generation_usage(const Generation *generation)
{
    Usage total = {0};
    for (size_t i = 0; i < generation->choice_count; i++) {
        const Choice *choice = &generation->choices[i];
        Usage usage = usage_until(choice, choice->tokens.count);
        total.completion_tokens += usage.completion_tokens;
        if (i % (size_t)generation->job.n == 0) {
            total.prompt_tokens += usage.prompt_tokens;
            total.cached_tokens += usage.cached_tokens;
        }
    }
    return total;
}
