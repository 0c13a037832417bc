/* The images of a conversation in the terminal, from their files to a request. */
#pragma once

#include "engine/runtime.h"

/* A zeroed one is empty. */
typedef struct {
    PromptImage **items; /* by their MessageImages' numbers; NULL once no message has one */
    size_t count;
    size_t capacity;
    size_t sent; /* those after so many wait for the next message */
} ChatImages;

/* Reads and decodes a file, for the next message. Every failure is ERROR_INVALID. */
bool chat_images_add(ChatImages *images, const Sight *sight, const char *path, Error *error);

/* Puts those that wait at the end of the message. */
void chat_images_send(ChatImages *images, Message *message);

/* For Request.images; release with free(). */
RequestImage *chat_images_place(const ChatImages *images, const Prompt *prompt);

/* For a message that is about to be removed. */
void chat_images_forget(ChatImages *images, const Message *message);

/* Leaves it empty. */
void chat_images_free(ChatImages *images);
