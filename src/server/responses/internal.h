/* What the files of this dialect share.
 *
 *     history   the input's items, with those that the store supplies
 *     items     from those to the conversation type
 *     tools     every kind of tool as a function
 *     reading   the rest of a request
 *     writing   the response and its items
 *     events    the same as a stream */
#pragma once

#include "server/generation.h"
#include "server/turn.h"

enum {
    RESPONSES_MAX_REFERRED_BYTES = 32 * 1024 * 1024, /* of responses that references lead to */
};

#define RESPONSE_ID_PREFIX "resp_"
#define CUSTOM_PARAMETER "input" /* a custom tool is shown as a function of this one string */

/* A job's dialect_state. */
typedef struct {
    Buffer settings; /* the members in which a response repeats its request, as JSON */
    Buffer input;    /* to be stored; empty if nothing is */
    Json *tools;     /* but plain functions, by the name the model sees: {name, namespace, type} */
    int64_t event_count;
} ResponseState;

/* A new array of the whole input: the previous response's items, then the request's. */
Json *responses_gather_input(const Service *service, const Json *body, Error *error);

/* Errors count items from `first_own`, the first that the request itself sent. */
bool responses_read_items(const Json *items, size_t first_own, Turn *turn, Error *error);

/* Reads `tools` and `tool_choice`. `names` becomes ResponseState.tools. */
bool responses_read_tools(const Json *body, Turn *turn, Json *names, Error *error);

/* The name by which the model knows a tool. `group` is its namespace, or "". Free it. */
char *responses_tool_name(const char *group, const char *name);

bool responses_read_job(const Service *service, const Json *body, Job *job, Error *error);

/* An item's id is its kind, its response's id and its number, with '_' between them. */
void write_item_id(const Generation *generation, const PartDelta *part, const char *key,
                   Buffer *json);

bool is_custom_call(const Generation *generation, const PartDelta *part);

/* These write a part that has ended, or else one that is still empty. */
void write_item(const Generation *generation, const PartDelta *part, const char *key, Buffer *json);
void write_item_text(const PartDelta *part, const char *key, Buffer *json);
void write_custom_input(const PartDelta *part, const char *key, Buffer *json);

/* A response with no output: in progress, or failed if there is an error. */
void write_unfinished_response(const Generation *generation, const Error *error, Buffer *json);

/* Stores it too, if the request wants that. */
void write_finished_response(const Generation *generation, const char *key, Buffer *json);
