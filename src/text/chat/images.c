/* A template writes one token for an image. The prompt has it once for each of the image's. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/chat/internal.h"

static void read_labels(const TemplateOutput *labelled, Offsets *labels)
{
    const char *text = buffer_text(&labelled->text);
    for (size_t i = 0; i < labelled->span_count; i++) {
        const TemplateSpan *span = &labelled->spans[i];
        if (!(span->origin & ORIGIN_IMAGE_LABEL)) {
            continue;
        }
        for (size_t at = span->start; at < span->end; at += strcspn(text + at, " ") + 1) {
            offsets_push(labels, strtoul(text + at, NULL, 10));
        }
    }
}

void images_sort_by_labels(ShownImages *images, const TemplateOutput *labelled)
{
    Offsets labels = {0};
    read_labels(labelled, &labels);
    ShownImage *sorted = memory_new(images->count, sizeof *sorted);
    bool *seen = memory_new(images->count, sizeof *seen);
    bool has_each_once = labels.count == images->count;
    for (size_t i = 0; has_each_once && i < labels.count; i++) {
        size_t label = labels.items[i];
        has_each_once = label < images->count && !seen[label];
        if (has_each_once) {
            seen[label] = true;
            sorted[i] = images->items[label];
        }
    }
    if (has_each_once) {
        memcpy(images->items, sorted, images->count * sizeof *sorted);
    }
    free(seen);
    free(sorted);
    offsets_free(&labels);
}

/* Only the template's own text counts. An answer may have the same token, and so may instructions
 * if it is not a special one. */
static bool is_placeholder(const PromptOptions *options, const EncodeInput *input,
                           const Tokens *tokens, size_t index)
{
    if (tokens->ids[index] != options->image_token) {
        return false;
    }
    size_t size = 0;
    const char *spelling = tokenizer_bytes(options->tokenizer, options->image_token, &size);
    size_t end = input->ends->items[index];
    return size > 0 && end >= size && memcmp(input->text + end - size, spelling, size) == 0 &&
           input->guards[end - 1] == GUARD_NONE;
}

static bool check_placeholders(const PromptOptions *options, const PromptText *source,
                               const ShownImages *images, const Tokens *tokens, Error *error)
{
    size_t count = 0;
    for (size_t i = 0; i < tokens->count; i++) {
        count += is_placeholder(options, &source->input, tokens, i);
    }
    return count == images->count ||
           error_field(error, source->field,
                       "the chat template shows %zu images where the messages have %zu; put images "
                       "in a user's message, or use another template with --chat-template",
                       count, images->count);
}

bool prompt_expand_images(const PromptOptions *options, const PromptText *source,
                          const ShownImages *images, Prompt *prompt, Error *error)
{
    if (images->count == 0) {
        return true;
    }
    if (!check_placeholders(options, source, images, &prompt->tokens, error)) {
        return false;
    }
    Tokens tokens = {0};
    Offsets ends = {0};
    prompt->images = memory_new(images->count, sizeof *prompt->images);
    for (size_t i = 0; i < prompt->tokens.count; i++) {
        int repeats = 1;
        if (is_placeholder(options, &source->input, &prompt->tokens, i)) {
            const MessageImage *image = images->items[prompt->image_count].image;
            prompt->images[prompt->image_count++] = (PlacedImage){tokens.count, image->number};
            repeats = image->tokens;
        }
        for (int repeat = 0; repeat < repeats; repeat++) {
            tokens_push(&tokens, prompt->tokens.ids[i]);
            offsets_push(&ends, source->input.ends->items[i]);
        }
    }
    tokens_free(&prompt->tokens);
    offsets_free(source->input.ends);
    prompt->tokens = tokens;
    *source->input.ends = ends;
    return true;
}
