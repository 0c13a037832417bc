/* How models write tool calls and reasoning, as data. The reply parser reads by these tables, and
 * the grammars that force a call are written from them. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

typedef enum {
    ARGUMENTS_JSON,   /* one JSON object */
    ARGUMENTS_TAGGED, /* a list of parameters, each a string as it is, or any other value as JSON */
} ArgumentSyntax;

/* The exact text that a model is trained to write; no member is NULL. An answer with calls is
 *
 *     [content after_content] block_open call {between_calls call} block_close
 *     call      = call_open NAME name_close (OBJECT | {parameter}) call_close
 *     parameter = key_open KEY (string_open TEXT | json_open JSON) value_close
 *
 * TEXT cannot hold value_close, even without the white space around that; a string in JSON can. */
typedef struct {
    const char *names; /* vLLM's for it, each between spaces */
    ArgumentSyntax syntax;
    /* A call is a message, whose header has more spellings than the one below (harmony.h). Such a
     * format always comes with HARMONY_TAGS. */
    bool is_harmony;
    const char *after_content;
    const char *block_open;
    const char *between_calls;
    const char *block_close;
    const char *call_open;
    const char *name_close;
    const char *call_close;

    /* Empty for ARGUMENTS_JSON. */
    const char *key_open;
    const char *string_open;
    const char *json_open;
    const char *untyped_open; /* leaves the type to the schema; read, but not canonical */
    const char *value_close;

    const char *prelude;  /* may come before a call; read, but not canonical */
    const char *signs[2]; /* a template that spells both teaches this format; NULL if none tell */
} CallFormat;

typedef struct {
    const char *open;
    const char *close;
    const char *after_close; /* the white space that the template puts before the content */
} ThinkTags;

/* Where an answer begins. */
typedef enum {
    REASONING_CLOSED,   /* in its content: the prompt closed the block, or the model has none */
    REASONING_POSSIBLE, /* it may open a block, with only white space before the tag */
    REASONING_OPEN,     /* inside the block */
} ReasoningState;

extern const CallFormat CALL_FORMATS[];
extern const size_t CALL_FORMAT_COUNT;

/* With these, an answer is a run of messages, and REASONING_POSSIBLE is the start of a header. */
extern const ThinkTags HARMONY_TAGS;

static inline bool tags_are_harmony(const ThinkTags *tags)
{
    return tags == &HARMONY_TAGS;
}

/* Whether no tag marks a call, which is then a JSON object at the start of the content. */
static inline bool call_format_is_bare(const CallFormat *format)
{
    return format->call_open[0] == '{';
}

/* What a chat template tells of its model. */
typedef struct {
    const char *source;
    const char *sample; /* its text for an answer with the call below; may be empty */
} TemplateEvidence;

#define SAMPLE_TOOL "sample_tool"
#define SAMPLE_KEY "sample_key"
#define SAMPLE_VALUE "sample_value"

/* `name` is NULL, or the value of --tool-call-parser or --reasoning-parser. The result is NULL for
 * a model that has no such format. The only error is an unknown name. */
bool call_format_find(const TemplateEvidence *evidence, const char *name, const CallFormat **format,
                      Error *error);
bool think_tags_find(const TemplateEvidence *evidence, const char *name, const ThinkTags **tags,
                     Error *error);

/* Both of those. Harmony frames calls and reasoning alike, so one name of it chooses both, and it
 * is an error beside the name of another format. */
bool formats_find(const TemplateEvidence *evidence, const char *call_name, const char *think_name,
                  const CallFormat **format, const ThinkTags **tags, Error *error);
