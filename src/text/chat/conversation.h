/* The one conversation type, which every wire dialect and front end maps to. It owns all that it
 * points to. A zeroed Conversation is empty and ready to use. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"

/* A prompt needs only an image's place and length. Its pixels stay with the caller. */
typedef struct {
    size_t offset; /* the bytes of the content that come before it */
    size_t number; /* by which the caller knows it */
    int tokens;
} MessageImage;

typedef struct {
    char *role;
    Buffer content;     /* UTF-8; empty for a null content */
    Buffer reasoning;   /* an assistant's earlier thinking; absent while `data` is NULL */
    char *name;         /* or NULL */
    char *tool_call_id; /* or NULL */
    /* NULL, or an array in OpenAI's shape. Arguments given as a JSON string reach the template
     * parsed, as templates expect. */
    Json *tool_calls;
    MessageImage *images; /* in order */
    size_t image_count;
    size_t image_capacity;
} Message;

typedef struct {
    Message *messages;
    size_t count;
    size_t capacity;
    Json *tools;                 /* NULL, or an array in OpenAI's shape */
    Json *template_kwargs;       /* NULL, or an object of further variables for the template */
    bool add_generation_prompt;  /* end by opening an assistant's turn */
    bool continue_final_message; /* end inside the last message; excludes the one above */
} Conversation;

/* Appends a message with copies of the role and content. The caller may fill in its other fields;
 * the pointer holds until the next message is added. */
Message *conversation_add(Conversation *conversation, const char *role, const char *content,
                          size_t size);

/* Puts an image after the content that the message has so far. */
void message_add_image(Message *message, size_t number, int tokens);

/* Appends another message's content, with its images. */
void message_append(Message *message, const Message *more);

/* Drops `count` messages, starting with number `first`. */
void conversation_remove(Conversation *conversation, size_t first, size_t count);

/* Leaves the conversation empty and usable. */
void conversation_free(Conversation *conversation);
