/* nybble's engine as a library: open a model, start a chat or a completion, and pull its text piece
 * by piece. docs/library.md shows how to link it.
 *
 * All text is UTF-8. A function that can fail takes a nyb_error last, which may be NULL. Nothing
 * here prints or touches signals. Any number of threads may use one model at once, and their
 * streams are batched together. */
#ifndef NYBBLE_H
#define NYBBLE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct nyb_model nyb_model;
typedef struct nyb_conversation nyb_conversation;
typedef struct nyb_stream nyb_stream;

/* Such as "0.1.0". */
const char *nyb_version(void);

/* Errors */

typedef enum {
    NYB_ERROR_INVALID = 1,   /* an argument or a file is wrong, or not supported */
    NYB_ERROR_NOT_FOUND = 2, /* there is no such model or file */
    NYB_ERROR_BUSY = 3,      /* too many streams are waiting; try again later */
    NYB_ERROR_SYSTEM = 4     /* the disk, the network, memory or the device failed */
} nyb_error_code;

typedef struct {
    nyb_error_code code;
    char message[1024];
} nyb_error;

/* Models */

/* Start from nyb_model_defaults(). Options only ever grow at the end, and `size` tells a newer
 * library which of them your program knows. Each means what the flag of the same name means to
 * `nybble serve`; zero or NULL is the flag's default. */
typedef struct {
    size_t size;
    const char *revision;
    const char *quantization; /* "nvfp4" or "mxfp4" */
    const char *device;       /* "cpu" or "cuda" */
    const char *dtype;
    const char *chat_template;
    int32_t threads;
    int32_t max_model_len;
    int32_t max_num_seqs;
    int32_t max_num_batched_tokens;
    double gpu_memory_utilization;
    size_t kv_cache_memory_bytes;
    void (*log)(void *context, const char *line); /* notices and warnings, from any thread */
    void *log_context;
    int32_t data_parallel_size;
} nyb_model_options;

static inline nyb_model_options nyb_model_defaults(void)
{
    nyb_model_options options;
    memset(&options, 0, sizeof options);
    options.size = sizeof options;
    return options;
}

/* `name` is a folder, or a Hugging Face id that is downloaded if need be. `options` may be NULL.
 * Returns NULL on an error. */
nyb_model *nyb_model_open(const char *name, const nyb_model_options *options, nyb_error *error);

/* Close the model's streams first. Takes NULL. */
void nyb_model_close(nyb_model *model);

/* The most tokens that a prompt and its answer may have together. */
int32_t nyb_model_max_len(const nyb_model *model);

/* The tokens that nyb_complete() would read for `text`, if it holds no earlier answer. Stores the
 * first `capacity` of them, and returns how many there are in all, or -1 on an error. */
int64_t nyb_tokenize(const nyb_model *model, const char *text, int32_t *tokens, size_t capacity,
                     nyb_error *error);

/* Conversations */

nyb_conversation *nyb_conversation_new(void);

/* Appends a copy of a message. The usual roles are "system", "user" and "assistant". */
void nyb_conversation_add(nyb_conversation *conversation, const char *role, const char *content);

/* Takes NULL. */
void nyb_conversation_free(nyb_conversation *conversation);

/* Streams */

/* Start from nyb_stream_defaults(); this grows as nyb_model_options does. Each option means what
 * the request field of the same name means. A negative number is the default: the model's own
 * setting, a random seed, or as many tokens as fit. */
typedef struct {
    size_t size;
    int32_t max_tokens;
    int32_t top_k;
    float temperature;
    float top_p;
    float min_p;
    float repetition_penalty;
    int64_t seed;
    const char *const *stop; /* NULL, or strings with a NULL after the last */
    const char *cache_salt;  /* only streams with equal salts share cached state; may be NULL */
} nyb_stream_options;

static inline nyb_stream_options nyb_stream_defaults(void)
{
    nyb_stream_options options = {sizeof options, -1,    -1, -1.0F, -1.0F,
                                  -1.0F,          -1.0F, -1, NULL,  NULL};
    return options;
}

/* Each starts an answer in the background, and keeps none of its arguments but the model. `options`
 * may be NULL. They return NULL on an error.
 *
 * nyb_chat() applies the model's chat template, and a control token spelled in a message stays
 * text. nyb_complete() continues `text` as it is, control tokens and all. */
nyb_stream *nyb_chat(nyb_model *model, const nyb_conversation *conversation,
                     const nyb_stream_options *options, nyb_error *error);
nyb_stream *nyb_complete(nyb_model *model, const char *text, const nyb_stream_options *options,
                         nyb_error *error);

/* Waits for the next piece of text: one or more whole characters and a NUL, valid until the next
 * call. Returns NULL at the end. `size` may be NULL; it tells a NUL that the model wrote from the
 * one after the piece. Only one thread at a time may read a stream. */
const char *nyb_stream_next(nyb_stream *stream, size_t *size);

typedef enum {
    NYB_FINISH_NONE = 0,   /* there is more to read */
    NYB_FINISH_STOP = 1,   /* the model ended its answer, or wrote a stop string */
    NYB_FINISH_LENGTH = 2, /* max_tokens, or the context is full */
    NYB_FINISH_CANCELLED = 3,
    NYB_FINISH_ERROR = 4 /* the engine failed, and the model takes no more streams */
} nyb_finish;

/* Why nyb_stream_next() returned NULL. Fills `error` for NYB_FINISH_ERROR. */
nyb_finish nyb_stream_finish(const nyb_stream *stream, nyb_error *error);

/* Ends the answer soon, from any thread. What was already generated can still be read. */
void nyb_stream_cancel(nyb_stream *stream);

/* Cancels the answer if it is still running. Takes NULL. */
void nyb_stream_close(nyb_stream *stream);

#ifdef __cplusplus
}
#endif

#endif
