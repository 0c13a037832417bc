/* Remembered answers. A client sends an answer back as text, and a model does not always sample the
 * tokens that the tokenizer would give for that text. State saved after the answer fits the sampled
 * tokens only, so they are kept here, under the salt and all the text up to the answer's end.
 * One with tool calls is also kept under the text before it and its meaning (text/chat/meaning.h).
 *
 * Any thread may call what is here. The least recently used answers are forgotten first. */
#pragma once

#include "base/digest.h"
#include "text/chat/formats.h"
#include "text/chat/parts.h"
#include "text/tokenizer/tokenizer.h"

enum {
    TEXT_BLOCK_BYTES = 64,
};

typedef struct {
    size_t max_bytes;
    /* In a plain prompt, a short answer's text turns up by chance: after "The" got " cat", the
     * prompt "The catalog" would be cut inside its word. */
    size_t min_plain_tokens;
} AnswerLimits;

/* About 16 million tokens. */
#define ANSWER_LIMITS ((AnswerLimits){.max_bytes = (size_t)64 << 20, .min_plain_tokens = 16})

typedef struct AnswerMemory AnswerMemory;

/* Names a text, and can be extended: a chain over its whole blocks, and the bytes after them. */
typedef struct {
    Digest blocks;
    char rest[TEXT_BLOCK_BYTES];
    size_t size;
} TextKey;

/* The end of a prompt's text. A zeroed one is nowhere, and nothing is remembered there. */
typedef struct {
    AnswerMemory *memory;
    TextKey key;
    bool is_chat;
} AnswerPlace;

/* The tokenizer must outlive it. NULL, which remembers nothing, unless tokenizer_can_resume(). */
AnswerMemory *answer_memory_create(const Tokenizer *tokenizer, AnswerLimits limits);

/* Takes NULL. */
void answer_memory_free(AnswerMemory *memory);

/* It is called on the thread that remembers an answer, so it must not wait. */
typedef void AnswerSink(void *context, const void *bytes, size_t size);

/* From now on, hands out each new entry as bytes. No other thread may use the memory yet. */
void answer_memory_export(AnswerMemory *memory, AnswerSink *sink, void *context);

/* After that, takes such bytes back, and does not hand them out again. They may be anything: false
 * unless they are an entry, made with a tokenizer that has the same tokens. */
bool answer_memory_import(AnswerMemory *memory, const void *bytes, size_t size);

typedef struct {
    const int32_t *ids; /* all that were sampled, a stop token included */
    size_t count;
    bool skip_special_tokens; /* as the client's text was made */
    Tokens markers;           /* as in ReplyOptions */
    /* NULL, or all that the answer was parsed into, if a stop token then ended it. */
    const Parts *parts;
    ReasoningState reasoning;    /* where the parser began */
    const ThinkTags *think_tags; /* the parser's */
} SampledAnswer;

/* For an answer that came to its own end, before the client can see that end. */
void answer_remember(const AnswerPlace *place, const SampledAnswer *answer);

/* An earlier answer in a prompt's text. */
typedef struct {
    size_t start; /* in bytes; never equal to `end` */
    size_t end;
    Tokens tokens;
    size_t shown_specials; /* how many special tokens of these the text spells */

    bool by_meaning; /* the text has its calls in another form, perhaps */
    Digest meaning;
    ReasoningState reasoning;
} RecalledAnswer;

typedef struct {
    RecalledAnswer *answers; /* by their starts, the longer first; they may overlap */
    size_t count;
    size_t capacity;
    AnswerPlace next; /* where an answer to this text will begin */
} Recall;

/* As meaning_read(), for the answer that begins at `start` of the query's text. */
typedef size_t MeaningReader(const void *context, size_t start, ReasoningState reasoning,
                             Digest *meaning);

typedef struct {
    const char *salt; /* NULL is "" */
    bool is_chat;     /* chats and plain completions share no answers */
    const char *text;
    size_t size;
    MeaningReader *read_meaning; /* NULL: answers are found by their text alone */
    const void *context;
} RecallQuery;

/* Every answer that was given to a start of this text, and with which the text goes on. Finds none
 * if `memory` is NULL. */
Recall answers_recall(AnswerMemory *memory, const RecallQuery *query);

void recall_free(Recall *recall);
