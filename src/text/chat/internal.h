/* What the files of a prompt share. load.c builds a ChatTemplate, render.c makes a conversation's
 * text with it, prompt.c makes the tokens, images.c makes room for images, and boundaries.c finds
 * the messages among them. */
#pragma once

#include "text/chat/chat.h"
#include "text/chat/parser.h"
#include "text/template/template.h"

typedef struct {
    Buffer source;
    Template *compiled; /* NULL if the model has no such template */
} TemplateVariant;

typedef struct {
    char *variable; /* such as "bos_token" */
    char *spelling;
} NamedToken;

struct ChatTemplate {
    TemplateVariant usual;
    TemplateVariant tool_use; /* takes its place when a request has tools */
    NamedToken *tokens;
    size_t token_count;
    size_t token_capacity;
    const CallFormat *call_format; /* these three may be NULL */
    const ThinkTags *think_tags;
    Json *default_kwargs;
};

/* The origin of a message's text is ORIGIN_CLIENT with any of these bits. */
enum {
    ORIGIN_MAY_HOLD_MARKERS = 1 << 1,
    ORIGIN_ASSISTANT = 1 << 2,
    ORIGIN_DIALOGUE = 1 << 3, /* it is not one of the opening system messages */
    ORIGIN_AFTER_LAST_USER = 1 << 4,
    ORIGIN_IMAGE_LABEL = 1 << 5, /* it stands for an image; see ShownImages */
};

typedef struct {
    const MessageImage *image;
    Origin origin; /* of its message */
} ShownImage;

/* A conversation's images. A template writes the same token for each, and may put tools' results
 * in the order of their calls. So it is run once more with a label for each image: its index here,
 * and a space. */
typedef struct {
    ShownImage *items;
    size_t count;
    size_t capacity;
} ShownImages;

typedef struct {
    EncodeInput input;              /* valid UTF-8 */
    const TemplateOutput *rendered; /* the same text, if it is a chat's; or NULL */
    const char *field;              /* to blame for an error */
    ParserOptions parser;           /* for a chat's earlier calls; its format may be NULL */
} PromptText;

/* The spelling of the tokenizer's end token; NULL if the folder names none. */
const char *chat_template_end_token(const ChatTemplate *chat);

/* The text alone. Free `output` after an error too. */
bool chat_render(const ChatTemplate *chat, const Conversation *conversation, TemplateOutput *output,
                 Error *error);

/* A variable among these that only the conversation's own field may set, or NULL. */
const char *chat_find_own_field(const Json *kwargs);

/* `tags` may be NULL. `continued` is the message inside which the text ends, or NULL. */
ReasoningState prompt_find_reasoning(const ThinkTags *tags, const TemplateOutput *rendered,
                                     const Message *continued);

/* Fills an empty prompt, but for its boundaries. */
bool prompt_encode(const PromptOptions *options, const PromptText *source, Prompt *prompt,
                   Error *error);

/* Puts the images in the order of their labels, if the text has each label once. */
void images_sort_by_labels(ShownImages *images, const TemplateOutput *labelled);

/* These two are for a chat that was encoded with `ends`, which the first keeps in step. */
bool prompt_expand_images(const PromptOptions *options, const PromptText *source,
                          const ShownImages *images, Prompt *prompt, Error *error);
void prompt_find_boundaries(const Tokenizer *tokenizer, const PromptText *source,
                            const ShownImages *images, Prompt *prompt);
