/* The images of one request, from any dialect's parts to what the engine takes. Reading a part
 * plans its image. Decoding comes last, once the request is known to fit, and on other threads. */
#pragma once

#include "server/service.h"

enum {
    ATTACHMENTS_MAX_IMAGES = 1024,
    ATTACHMENTS_MAX_BYTES = 128 * 1024 * 1024, /* of their files */
    PLACE_BYTES = 96,
};

typedef struct {
    PromptImage *image;
    char place[PLACE_BYTES]; /* as "messages[2]: content[0]" */
} Attachment;

/* A zeroed one is empty. */
typedef struct {
    ImageSettings settings;
    const char *field; /* that holds the messages */
    Attachment *items; /* by their MessageImages' numbers */
    size_t count;
    size_t capacity;
    size_t bytes;
    size_t tokens;
    size_t vetted;        /* the first so many are known to decode */
    RequestImage *placed; /* after attachments_place() */
} Attachments;

/* With the server's settings, or the lower mm_processor_kwargs.max_pixels of the body. */
Attachments attachments_new(const Service *service, const Json *body, const char *field);

/* Adds a part's image to the end of the message. A remote one may only be listed in the service's
 * downloads. `place` is kept for later errors; this one's do not name it. If the service drops
 * media, one in a format that we do not read is left out, and `count` stays as it was. */
bool attachments_add(Attachments *attachments, const Service *service, const Json *part,
                     const char *place, Message *message, Error *error);

/* The prompt is that of the messages. */
void attachments_place(Attachments *attachments, const Prompt *prompt);

/* Of the patches that vetting them all would make; 0 if there is nothing to decode. */
size_t attachments_bytes_to_decode(const Attachments *attachments, const Sight *sight);

/* Moves `vetted` past the next image that needs decoding, or refuses that one. */
bool attachments_vet_next(Attachments *attachments, const Sight *sight, Error *error);

/* Leaves it empty. */
void attachments_free(Attachments *attachments);
