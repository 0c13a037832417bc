/* include/nybble.h, as a thin skin over the runtime. */
#include "nybble.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/version.h"
#include "engine/answer.h"

/* The options as they were first released. No program knows fewer. */
#define FIRST_MODEL_OPTIONS_SIZE (offsetof(nyb_model_options, log_context) + sizeof(void *))
#define FIRST_STREAM_OPTIONS_SIZE (offsetof(nyb_stream_options, stop) + sizeof(char **))

struct nyb_model {
    Runtime *runtime;
    void (*log)(void *context, const char *line);
    void *log_context;
};

struct nyb_conversation {
    Conversation conversation;
};

struct nyb_stream {
    Answer *answer;
    Buffer piece;
    FinishReason finish;
    bool read_to_end;
};

const char *nyb_version(void)
{
    return version_string();
}

static void export_error(const Error *error, nyb_error *exported)
{
    static const nyb_error_code CODES[] = {
        [ERROR_NONE] = NYB_ERROR_SYSTEM,         [ERROR_INVALID] = NYB_ERROR_INVALID,
        [ERROR_NOT_FOUND] = NYB_ERROR_NOT_FOUND, [ERROR_BUSY] = NYB_ERROR_BUSY,
        [ERROR_SYSTEM] = NYB_ERROR_SYSTEM,
    };
    if (exported) {
        exported->code = CODES[error->kind];
        snprintf(exported->message, sizeof exported->message, "%s", error->message);
    }
}

/* Lays the options that the caller knows over `defaults`. Both start with their size. */
static bool import_options(void *defaults, const void *given, size_t first_size, Error *error)
{
    if (!given) {
        return true;
    }
    size_t size = *(const size_t *)given;
    if (size < first_size) {
        return error_set(error, ERROR_INVALID,
                         "options.size is not set: start from nyb_model_defaults() or "
                         "nyb_stream_defaults()");
    }
    if (size > *(size_t *)defaults) {
        return error_set(error, ERROR_INVALID,
                         "the options are from a newer nybble.h than this library, version %s",
                         version_string());
    }
    memcpy(defaults, given, size);
    return true;
}

/* Models */

static void forward_line(void *context, LogLevel level, const char *text)
{
    (void)level;
    const nyb_model *model = context;
    if (model->log) {
        model->log(model->log_context, text);
    }
}

static bool open_model(nyb_model *model, const char *name, const nyb_model_options *given,
                       Error *error)
{
    nyb_model_options options = nyb_model_defaults();
    if (!import_options(&options, given, FIRST_MODEL_OPTIONS_SIZE, error)) {
        return false;
    }
    if (!name) {
        return error_set(error, ERROR_INVALID, "the model's name is NULL");
    }
    model->log = options.log;
    model->log_context = options.log_context;
    RuntimeOptions runtime = {
        .model = name,
        .revision = options.revision,
        .quantization = options.quantization,
        .device = options.device,
        .dtype = options.dtype,
        .chat_template = options.chat_template,
        .threads = options.threads,
        .max_model_len = options.max_model_len,
        .max_num_seqs = options.max_num_seqs,
        .max_num_batched_tokens = options.max_num_batched_tokens,
        .gpu_memory_utilization = options.gpu_memory_utilization,
        .kv_cache_memory_bytes = options.kv_cache_memory_bytes,
        .data_parallel_size = options.data_parallel_size,
        .log = {.line = forward_line, .context = model},
    };
    model->runtime = runtime_open(&runtime, error);
    if (model->runtime && !model->runtime->tokenizer) {
        return error_set(error, ERROR_INVALID, "%s has no tokenizer.json", name);
    }
    return model->runtime != NULL;
}

nyb_model *nyb_model_open(const char *name, const nyb_model_options *options, nyb_error *error)
{
    nyb_model *model = memory_new(1, sizeof *model);
    Error problem = {0};
    if (!open_model(model, name, options, &problem)) {
        export_error(&problem, error);
        nyb_model_close(model);
        return NULL;
    }
    return model;
}

void nyb_model_close(nyb_model *model)
{
    if (model) {
        runtime_close(model->runtime);
        free(model);
    }
}

int32_t nyb_model_max_len(const nyb_model *model)
{
    return model->runtime->max_model_len;
}

static bool encode(const PromptOptions *options, const char *text, Prompt *prompt, Error *error)
{
    if (!text) {
        return error_set(error, ERROR_INVALID, "the text is NULL");
    }
    return text_prompt(options, text, strlen(text), true, prompt, error);
}

int64_t nyb_tokenize(const nyb_model *model, const char *text, int32_t *tokens, size_t capacity,
                     nyb_error *error)
{
    PromptOptions options = {.tokenizer = model->runtime->tokenizer};
    Prompt all = {0};
    Error problem = {0};
    int64_t count = -1;
    if (encode(&options, text, &all, &problem)) {
        count = (int64_t)all.tokens.count;
        for (size_t i = 0; i < MIN(all.tokens.count, capacity); i++) {
            tokens[i] = all.tokens.ids[i];
        }
    } else {
        export_error(&problem, error);
    }
    prompt_free(&all);
    return count;
}

/* Conversations */

nyb_conversation *nyb_conversation_new(void)
{
    nyb_conversation *conversation = memory_new(1, sizeof *conversation);
    conversation->conversation.add_generation_prompt = true;
    return conversation;
}

void nyb_conversation_add(nyb_conversation *conversation, const char *role, const char *content)
{
    assert(role && "a message needs a role");
    conversation_add(&conversation->conversation, role, content, content ? strlen(content) : 0);
}

void nyb_conversation_free(nyb_conversation *conversation)
{
    if (conversation) {
        conversation_free(&conversation->conversation);
        free(conversation);
    }
}

/* Streams */

/* NaN is not negative, so it goes on to be refused by the engine. */
static float chosen_or(float chosen, float usual)
{
    return chosen < 0.0F ? usual : chosen;
}

static Request make_request(const Runtime *runtime, const Prompt *prompt,
                            const nyb_stream_options *options)
{
    Request request = request_new(engine_rules(runtime->engine));
    request_set_prompt(&request, prompt);
    request.cache_salt = options->cache_salt;
    request.max_tokens = options->max_tokens < 0 ? REQUEST_NO_MAX_TOKENS : options->max_tokens;
    request.has_seed = options->seed >= 0;
    request.seed = (uint64_t)options->seed;

    Sampling *sampling = &request.sampling;
    sampling->top_k = options->top_k < 0 ? sampling->top_k : options->top_k;
    sampling->temperature = chosen_or(options->temperature, sampling->temperature);
    sampling->top_p = chosen_or(options->top_p, sampling->top_p);
    sampling->min_p = chosen_or(options->min_p, sampling->min_p);
    sampling->repetition_penalty =
        chosen_or(options->repetition_penalty, sampling->repetition_penalty);
    return request;
}

static Answer *start_answer(const Runtime *runtime, const Prompt *prompt,
                            const nyb_stream_options *options, Error *error)
{
    size_t stop_count = 0;
    while (options->stop && options->stop[stop_count]) {
        stop_count++;
    }
    Buffer *stops = memory_new(stop_count, sizeof *stops);
    for (size_t i = 0; i < stop_count; i++) {
        stops[i] = (Buffer){.data = (char *)options->stop[i], .size = strlen(options->stop[i])};
    }
    ReplyOptions reply = {.stops = stops, .stop_count = stop_count, .skip_special_tokens = true};
    Request request = make_request(runtime, prompt, options);
    Answer *answer = answer_start(runtime, &request, prompt, &reply, error);
    free(stops);
    return answer;
}

/* Answers the conversation, or if that is NULL the text. */
static nyb_stream *start_stream(const Runtime *runtime, const Conversation *conversation,
                                const char *text, const nyb_stream_options *given, nyb_error *error)
{
    nyb_stream_options options = nyb_stream_defaults();
    Error problem = {0};
    if (!import_options(&options, given, FIRST_STREAM_OPTIONS_SIZE, &problem)) {
        export_error(&problem, error);
        return NULL;
    }
    PromptOptions reading = {
        .tokenizer = runtime->tokenizer,
        .answers = runtime->answers,
        .salt = options.cache_salt,
        .context = (size_t)runtime->max_model_len,
    };
    Prompt prompt = {0};
    bool ok = conversation
                  ? chat_prompt(runtime->chat_template, &reading, conversation, &prompt, &problem)
                  : encode(&reading, text, &prompt, &problem);
    Answer *answer = ok ? start_answer(runtime, &prompt, &options, &problem) : NULL;
    prompt_free(&prompt);
    if (!answer) {
        export_error(&problem, error);
        return NULL;
    }
    nyb_stream *stream = memory_new(1, sizeof *stream);
    stream->answer = answer;
    return stream;
}

nyb_stream *nyb_chat(nyb_model *model, const nyb_conversation *conversation,
                     const nyb_stream_options *options, nyb_error *error)
{
    return start_stream(model->runtime, &conversation->conversation, NULL, options, error);
}

nyb_stream *nyb_complete(nyb_model *model, const char *text, const nyb_stream_options *options,
                         nyb_error *error)
{
    return start_stream(model->runtime, NULL, text, options, error);
}

const char *nyb_stream_next(nyb_stream *stream, size_t *size)
{
    buffer_truncate(&stream->piece, 0);
    while (stream->piece.size == 0 && stream->finish == FINISH_NONE) {
        stream->finish = answer_read(stream->answer, &stream->piece);
    }
    if (size) {
        *size = stream->piece.size;
    }
    stream->read_to_end = stream->piece.size == 0;
    return stream->read_to_end ? NULL : stream->piece.data;
}

nyb_finish nyb_stream_finish(const nyb_stream *stream, nyb_error *error)
{
    static const nyb_finish FINISHES[] = {
        [FINISH_NONE] = NYB_FINISH_NONE,     [FINISH_STOP] = NYB_FINISH_STOP,
        [FINISH_LENGTH] = NYB_FINISH_LENGTH, [FINISH_CANCELLED] = NYB_FINISH_CANCELLED,
        [FINISH_ERROR] = NYB_FINISH_ERROR,
    };
    FinishReason finish = stream->read_to_end ? stream->finish : FINISH_NONE;
    if (finish == FINISH_ERROR) {
        export_error(answer_error(stream->answer), error);
    }
    return FINISHES[finish];
}

void nyb_stream_cancel(nyb_stream *stream)
{
    answer_cancel(stream->answer);
}

void nyb_stream_close(nyb_stream *stream)
{
    if (stream) {
        answer_close(stream->answer);
        buffer_free(&stream->piece);
        free(stream);
    }
}
