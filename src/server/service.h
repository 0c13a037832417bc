/* What is being served: all that a route or a dialect may know. Read-only, on any thread. */
#pragma once

#include <time.h>

#include "base/json.h"
#include "engine/runtime.h"
#include "text/grammar/shelf.h"

typedef struct {
    const RequestRules *rules;
    const Tokenizer *tokenizer; /* NULL: prompts and answers are token ids */
    const ChatTemplate *chat_template;
    AnswerMemory *answers;           /* or NULL; it has a lock of its own */
    struct ResponseStore *responses; /* it has one too */
    GrammarShelf *grammars;          /* NULL if the tokenizer is; likewise */
    const struct Metrics *metrics;   /* for the event loop alone */
    const char *model;
    const char *const *names;
    size_t name_count;
    time_t started;
    bool force_usage; /* as if each stream asked for it, in every chunk */

    Sight sight;
    size_t max_images;                  /* of one request */
    bool drops_media;                   /* a text stands in for what the model cannot take */
    const struct ImageFetcher *fetcher; /* NULL unless some hosts are allowed */
    struct Downloads *downloads;        /* only in the copy that one body is read with */
} Service;

/* Larger where a conversation may carry images. */
size_t service_max_body_bytes(const Service *service);

/* A request may leave "model" out, but may not name another. */
bool service_check_model(const Service *service, const Json *body, Error *error);

/* Without a tokenizer, an error on the field that needs one. */
bool service_check_tokenizer(const Service *service, const char *field, Error *error);
