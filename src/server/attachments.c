#include "server/attachments.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "server/downloads.h"

Attachments attachments_new(const Service *service, const Json *body, const char *field)
{
    ImageSettings settings = service->sight.settings;
    Json *wanted = json_member(json_member(body, "mm_processor_kwargs"), "max_pixels");
    int64_t pixels = 0;
    if (wanted && json_to_int64(wanted, &pixels) && pixels > 0 && pixels < settings.max_pixels) {
        settings.max_pixels = MAX((int)pixels, settings.min_pixels);
    }
    return (Attachments){.settings = settings, .field = field};
}

typedef struct {
    const char *text;
    size_t size;
    bool is_base64; /* or else a URL */
} Source;

/* Where each dialect has it: in a member of the part, or in a member of that. */
static const struct {
    const char *outer;
    const char *inner;
    bool is_base64;
} SOURCES[] = {
    {"image_url", "url", false},
    {"image_url", NULL, false},
    {"source", "data", true},
    {"source", "url", false},
};

static bool find_source(const Json *part, Source *source, Error *error)
{
    for (size_t i = 0; i < COUNT_OF(SOURCES); i++) {
        Json *outer = json_member(part, SOURCES[i].outer);
        Json *text = SOURCES[i].inner ? json_member(outer, SOURCES[i].inner) : outer;
        if (json_object_is_type(text, json_type_string)) {
            *source = (Source){json_object_get_string(text),
                               (size_t)json_object_get_string_len(text), SOURCES[i].is_base64};
            return true;
        }
    }
    return error_set(error, ERROR_INVALID,
                     "an image needs a URL in image_url, or a source with data or a url; this "
                     "server keeps no files, so a file_id cannot name one");
}

/* `*bytes` becomes `own`, a download's, or NULL for an image that has yet to be fetched. */
static bool read_source(const Service *service, Source source, Buffer *own, const Buffer **bytes,
                        Error *error)
{
    *bytes = own;
    if (source.is_base64) {
        return image_read_base64(source.text, source.size, own, error);
    }
    if (image_is_data_url(source.text, source.size)) {
        return image_read_data_url(source.text, source.size, own, error);
    }
    if (!service->fetcher) {
        return error_set(error, ERROR_INVALID,
                         "this server takes images only as data URLs or base64; for http and "
                         "https, start it with --allowed-media-domains HOST");
    }
    return downloads_find(service->downloads, source.text, source.size, bytes, error);
}

static bool open_image(Attachments *attachments, const Service *service, const Buffer *bytes,
                       Message *message, Error *error)
{
    ImageFile file = {(const uint8_t *)buffer_text(bytes), bytes->size};
    if (service->drops_media && image_is_of_other_format(file)) {
        attachments->count--;
        return true;
    }
    attachments->bytes += bytes->size;
    if (attachments->bytes > ATTACHMENTS_MAX_BYTES) {
        return error_set(error, ERROR_INVALID, "a request's images may have %d bytes in all",
                         ATTACHMENTS_MAX_BYTES);
    }
    PromptImage *image = prompt_image_open(&attachments->settings, file, error);
    if (!image) {
        return false;
    }
    size_t number = attachments->count - 1;
    int tokens = prompt_image_plan(image)->tokens;
    attachments->items[number].image = image;
    attachments->tokens += (size_t)tokens;
    message_add_image(message, number, tokens);
    /* Short of this, the prompt is made, so that it can be counted. */
    return attachments->tokens <= RUNTIME_MAX_MODEL_LEN ||
           error_set(error, ERROR_INVALID,
                     "This model's maximum context length is %d tokens, but the images have over "
                     "%d; send fewer",
                     service->rules->max_model_len, RUNTIME_MAX_MODEL_LEN);
}

bool attachments_add(Attachments *attachments, const Service *service, const Json *part,
                     const char *place, Message *message, Error *error)
{
    if (attachments->count >= service->max_images) {
        return error_set(error, ERROR_INVALID,
                         "a request may have at most %zu image%s (--limit-mm-per-prompt)",
                         service->max_images, service->max_images == 1 ? "" : "s");
    }
    attachments->items = memory_grow(attachments->items, &attachments->capacity,
                                     attachments->count + 1, sizeof *attachments->items);
    Attachment *attachment = &attachments->items[attachments->count++];
    attachment->image = NULL;
    snprintf(attachment->place, sizeof attachment->place, "%s", place);

    Source source = {0};
    Buffer own = {0};
    const Buffer *bytes = NULL;
    bool ok = find_source(part, &source, error) &&
              read_source(service, source, &own, &bytes, error) &&
              (!bytes || open_image(attachments, service, bytes, message, error));
    buffer_free(&own);
    return ok;
}

void attachments_place(Attachments *attachments, const Prompt *prompt)
{
    assert(prompt->image_count == attachments->count);
    if (attachments->count == 0) {
        return;
    }
    attachments->placed = memory_new(attachments->count, sizeof *attachments->placed);
    for (size_t i = 0; i < attachments->count; i++) {
        PlacedImage at = prompt->images[i];
        attachments->placed[i] = (RequestImage){at.position, attachments->items[at.number].image};
    }
}

size_t attachments_bytes_to_decode(const Attachments *attachments, const Sight *sight)
{
    size_t patches = 0;
    for (size_t i = 0; i < attachments->count; i++) {
        const ImagePlan *plan = prompt_image_plan(attachments->items[i].image);
        if (!sound_images_contain(sight->sound, &plan->key)) {
            patches += (size_t)plan->rows * (size_t)plan->columns;
        }
    }
    return patches * image_patch_bytes(&attachments->settings);
}

bool attachments_vet_next(Attachments *attachments, const Sight *sight, Error *error)
{
    for (bool is_new = false; !is_new && attachments->vetted < attachments->count;
         attachments->vetted++) {
        const Attachment *attachment = &attachments->items[attachments->vetted];
        is_new = !sound_images_contain(sight->sound, &prompt_image_plan(attachment->image)->key);
        if (is_new && !sight_vet(sight, attachment->image, error)) {
            snprintf(error->field, sizeof error->field, "%s", attachments->field);
            return error_prefix(error, "%s", attachment->place);
        }
    }
    return true;
}

void attachments_free(Attachments *attachments)
{
    for (size_t i = 0; i < attachments->count; i++) {
        prompt_image_release(attachments->items[i].image);
    }
    free(attachments->items);
    free(attachments->placed);
    *attachments = (Attachments){0};
}
