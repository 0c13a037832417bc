/* The pieces of a conversation that every dialect has, each under its own names: text, images,
 * tools and calls. They are built here alone, so that equal meaning gives an equal prompt. Errors
 * name no field: the caller knows where in the body it is. */
#pragma once

#include "server/turn.h"

/* Appends a string, or an array of parts that hold text, joined by newlines. Takes NULL. */
bool content_read(Json *json, Buffer *text, Error *error);

/* A message while its parts are read. Texts are joined by a newline; an image needs none. */
typedef struct {
    Turn *turn;
    Message *message;
    bool follows_text;
} ContentReader;

/* Appends one part, which may be an image. `place` is where the body has it, for later errors. */
bool content_read_part(ContentReader *reader, Json *part, const char *place, Error *error);

/* As content_read(), with images, for the member `key` of the object at `place`. */
bool content_read_member(Turn *turn, const Json *object, const char *key, const char *place,
                         Message *message, Error *error);

/* A member that is a string, or else "". */
const char *member_text(const Json *object, const char *key);

/* Borrowed, and not empty. */
bool read_name(const Json *object, const char *key, const char **name, Error *error);

/* Appends a member that must be a string, if it is there. */
bool read_text(const Json *object, const char *key, Buffer *text, Error *error);

/* Adds a function, with the `description` and `strict` that `source` has. `schema` may be NULL. */
bool conversation_add_tool(Conversation *conversation, const char *name, const Json *source,
                           Json *schema, Error *error);

/* Gives each of the body's `tools` to `read`. This one's errors are on that field. */
typedef bool ToolReader(const Json *tool, Conversation *conversation, void *context, Error *error);
bool conversation_read_tools(Conversation *conversation, const Json *body, ToolReader *read,
                             void *context, Error *error);

/* Takes over `arguments`: an object, a string of JSON, or NULL for none. `id` may be NULL. */
void message_add_call(Message *message, const char *id, const char *name, Json *arguments);

/* A client that does not want to see reasoning carries it in an opaque string, and sends that back.
 * Ours hide nothing: they are the text behind a prefix. Another server's yield nothing. */
void write_carried_reasoning(Buffer *json, const char *key, const char *text, size_t size);
void read_carried_reasoning(const Json *object, const char *key, Buffer *text);
