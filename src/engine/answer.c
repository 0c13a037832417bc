#include "engine/answer.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "text/chat/parser.h"

struct Answer {
    Engine *engine;
    RequestId id;

    /* The reader's own. */
    Reply *reply;
    size_t tokens_read;
    AnswerPlace place;
    bool skip_special_tokens;
    Parser *parser; /* NULL unless the answer is in Harmony */
    Parts parts;
    Tokens markers;

    /* Written by the engine's thread. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    Tokens tokens; /* at most max_model_len */
    size_t shown;  /* of them; all but a stop token */
    FinishReason finish;
    Error error;
};

void request_set_prompt(Request *request, const Prompt *prompt)
{
    request->prompt = prompt->tokens.ids;
    request->prompt_length = prompt->tokens.count;
    request->boundaries[BOUNDARY_INSTRUCTIONS] = prompt->instructions_end;
    request->boundaries[BOUNDARY_LAST_USER] = prompt->last_user_end;
    request->boundaries[BOUNDARY_LAST_MESSAGE] = prompt->last_message_end;
}

static void take_event(void *context, const Event *event)
{
    Answer *answer = context;
    pthread_mutex_lock(&answer->lock);
    if (event->kind == EVENT_TOKEN) {
        tokens_push(&answer->tokens, event->token);
        answer->shown += event->finish != FINISH_STOP;
    } else if (event->kind == EVENT_END) {
        answer->finish = event->finish;
        if (event->finish == FINISH_ERROR) {
            answer->error = *event->error;
        }
    }
    pthread_cond_broadcast(&answer->changed);
    pthread_mutex_unlock(&answer->lock);
}

static void destroy(Answer *answer)
{
    pthread_cond_destroy(&answer->changed);
    pthread_mutex_destroy(&answer->lock);
    reply_free(answer->reply);
    parser_free(answer->parser);
    parts_free(&answer->parts);
    tokens_free(&answer->markers);
    tokens_free(&answer->tokens);
    free(answer);
}

Answer *answer_start(const Runtime *runtime, const Request *request, const Prompt *prompt,
                     const ReplyOptions *options, Error *error)
{
    Answer *answer = memory_new(1, sizeof *answer);
    answer->engine = runtime->engine;
    ReplyOptions reply = *options;
    const ThinkTags *tags = chat_template_think_tags(runtime->chat_template);
    if (prompt->place.is_chat && tags_are_harmony(tags)) {
        ParserOptions parsing = {.think_tags = tags, .reasoning = prompt->reasoning};
        answer->parser = parser_create(&parsing, &answer->parts);
        parser_find_specials(&parsing, runtime->tokenizer, &answer->markers);
        reply.markers = answer->markers;
    }
    answer->reply = reply_create(runtime->tokenizer, &reply);
    answer->place = prompt->place;
    answer->skip_special_tokens = options->skip_special_tokens;
    pthread_mutex_init(&answer->lock, NULL);
    pthread_cond_init(&answer->changed, NULL);
    answer->id = engine_submit(runtime->engine, request, (Listener){take_event, answer}, error);
    if (answer->id == 0) {
        destroy(answer);
        return NULL;
    }
    return answer;
}

static bool has_news(const Answer *answer)
{
    return answer->tokens_read < answer->shown || answer->finish != FINISH_NONE;
}

/* Replaces the text from `start` on by the content that it adds. */
static void keep_content(Answer *answer, Buffer *text, size_t start, bool is_last)
{
    const Parts *parts = &answer->parts;
    PartsMark before = parts_mark(parts);
    parser_push(answer->parser, buffer_text(text) + start, text->size - start);
    if (is_last) {
        parser_finish(answer->parser);
    }
    buffer_truncate(text, start);
    for (size_t i = before.ended; i < parts->count; i++) {
        size_t first = MAX(parts->items[i].start, before.text_size);
        if (parts->items[i].kind == PART_CONTENT) {
            buffer_append(text, parts->text.data + first, parts_end_of(parts, i) - first);
        }
    }
}

FinishReason answer_read(Answer *answer, Buffer *text)
{
    pthread_mutex_lock(&answer->lock);
    while (!has_news(answer)) {
        pthread_cond_wait(&answer->changed, &answer->lock);
    }
    bool has_token = answer->tokens_read < answer->shown;
    int32_t token = has_token ? answer->tokens.ids[answer->tokens_read++] : -1;
    FinishReason finish = has_token ? FINISH_NONE : answer->finish;
    pthread_mutex_unlock(&answer->lock);

    size_t start = text->size;
    if (!has_token) {
        reply_finish(answer->reply, text);
    } else if (reply_push(answer->reply, token, text)) {
        answer_cancel(answer);
    }
    bool is_stopped = reply_stop_index(answer->reply) >= 0;
    if (answer->parser) {
        keep_content(answer, text, start, is_stopped || !has_token);
    }
    if (is_stopped) {
        return FINISH_STOP;
    }
    if (finish == FINISH_STOP || finish == FINISH_LENGTH) {
        SampledAnswer sampled = {
            .ids = answer->tokens.ids,
            .count = answer->tokens.count,
            .skip_special_tokens = answer->skip_special_tokens,
            .markers = answer->markers,
        };
        answer_remember(&answer->place, &sampled);
    }
    return finish;
}

bool answer_ready(Answer *answer, double seconds)
{
    double until = clock_seconds() + seconds;
    struct timespec deadline = {.tv_sec = (time_t)until};
    deadline.tv_nsec = (long)((until - (double)deadline.tv_sec) * 1e9);
    pthread_mutex_lock(&answer->lock);
    int status = 0;
    while (!has_news(answer) && status == 0) {
        status =
            pthread_cond_clockwait(&answer->changed, &answer->lock, CLOCK_MONOTONIC, &deadline);
    }
    bool ready = has_news(answer);
    pthread_mutex_unlock(&answer->lock);
    return ready;
}

const Error *answer_error(const Answer *answer)
{
    return &answer->error;
}

void answer_cancel(Answer *answer)
{
    engine_cancel(answer->engine, answer->id);
}

void answer_close(Answer *answer)
{
    if (!answer) {
        return;
    }
    answer_cancel(answer);
    pthread_mutex_lock(&answer->lock);
    while (answer->finish == FINISH_NONE) {
        pthread_cond_wait(&answer->changed, &answer->lock);
    }
    pthread_mutex_unlock(&answer->lock);
    destroy(answer);
}
