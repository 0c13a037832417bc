#include "cli/chat_images.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"

/* It stops just past the limit, which is for planning to report. */
static bool read_file(const char *path, Buffer *bytes, Error *error)
{
    FILE *file = fopen(path, "rbe");
    if (!file) {
        return error_errno(error, "cannot open it");
    }
    while (!feof(file) && !ferror(file) && bytes->size <= IMAGE_MAX_BYTES) {
        char block[BUFSIZ];
        buffer_append(bytes, block, fread(block, 1, sizeof block, file));
    }
    bool ok = !ferror(file) || error_errno(error, "cannot read it");
    fclose(file);
    return ok;
}

static PromptImage *open_image(const Sight *sight, const char *path, Error *error)
{
    Buffer bytes = {0};
    PromptImage *image = NULL;
    if (read_file(path, &bytes, error)) {
        ImageFile file = {(const uint8_t *)buffer_text(&bytes), bytes.size};
        image = prompt_image_open(&sight->settings, file, error);
    }
    buffer_free(&bytes);
    if (image && !sight_vet(sight, image, error)) {
        prompt_image_release(image);
        return NULL;
    }
    return image;
}

bool chat_images_add(ChatImages *images, const Sight *sight, const char *path, Error *error)
{
    if (!sight->takes_images) {
        return error_set(error, ERROR_INVALID, "images are not supported, as %s", sight->why_not);
    }
    PromptImage *image = open_image(sight, path, error);
    if (!image) {
        error->kind = ERROR_INVALID;
        return error_prefix(error, "%s", path);
    }
    images->items =
        memory_grow(images->items, &images->capacity, images->count + 1, sizeof(PromptImage *));
    images->items[images->count++] = image;
    return true;
}

void chat_images_send(ChatImages *images, Message *message)
{
    for (; images->sent < images->count; images->sent++) {
        const ImagePlan *plan = prompt_image_plan(images->items[images->sent]);
        message_add_image(message, images->sent, plan->tokens);
    }
}

RequestImage *chat_images_place(const ChatImages *images, const Prompt *prompt)
{
    RequestImage *placed = memory_new(prompt->image_count, sizeof *placed);
    for (size_t i = 0; i < prompt->image_count; i++) {
        PlacedImage at = prompt->images[i];
        placed[i] = (RequestImage){at.position, images->items[at.number]};
    }
    return placed;
}

void chat_images_forget(ChatImages *images, const Message *message)
{
    for (size_t i = 0; i < message->image_count; i++) {
        PromptImage **image = &images->items[message->images[i].number];
        prompt_image_release(*image);
        *image = NULL;
    }
}

void chat_images_free(ChatImages *images)
{
    for (size_t i = 0; i < images->count; i++) {
        prompt_image_release(images->items[i]);
    }
    free(images->items);
    *images = (ChatImages){0};
}
