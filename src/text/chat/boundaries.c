/* Where a conversation's messages lie among its tokens. The origins of the rendered text tell, so
 * this works with any template and renders nothing again.
 *
 * A boundary a little early costs a later prompt a few tokens, while one a token late may be of no
 * use to it. So a message that left no text counts as ending where the one before it does. */
#include <string.h>

#include "text/chat/harmony.h"
#include "text/chat/internal.h"

typedef struct {
    const Tokenizer *tokenizer;
    const TemplateOutput *rendered;
    const Tokens *tokens;
    const Offsets *ends;
} Layout;

static size_t tokens_before(const Layout *layout, size_t offset)
{
    size_t count = 0;
    while (count < layout->ends->count && layout->ends->items[count] <= offset) {
        count++;
    }
    return count;
}

/* Templates close a message with a special token, and may rewrite whatever follows that. */
static size_t message_end(const Layout *layout, const TemplateSpan *span)
{
    if (!span) {
        return 0;
    }
    const TemplateOutput *rendered = layout->rendered;
    bool is_last = span + 1 == rendered->spans + rendered->span_count;
    size_t limit = tokens_before(layout, is_last ? rendered->text.size : span[1].start);
    size_t text_end = tokens_before(layout, span->end);
    for (size_t i = text_end; i < limit; i++) {
        if (tokenizer_is_special(layout->tokenizer, layout->tokens->ids[i])) {
            return i + 1;
        }
    }
    return text_end;
}

/* An image leaves none of its message's text, though it may begin or end that message. */
static void take_in_images(const ShownImages *images, Prompt *prompt)
{
    for (size_t i = 0; i < images->count; i++) {
        Origin origin = images->items[i].origin;
        size_t start = prompt->images[i].position;
        size_t end = start + (size_t)images->items[i].image->tokens;
        prompt->last_message_end = MAX(prompt->last_message_end, end);
        if (!(origin & ORIGIN_DIALOGUE)) {
            prompt->instructions_end = MAX(prompt->instructions_end, end);
            continue;
        }
        prompt->instructions_end = MIN(prompt->instructions_end, start);
        if (!(origin & ORIGIN_AFTER_LAST_USER)) {
            prompt->last_user_end = MAX(prompt->last_user_end, end);
        }
    }
}

void prompt_find_boundaries(const Tokenizer *tokenizer, const PromptText *source,
                            const ShownImages *images, Prompt *prompt)
{
    const TemplateOutput *rendered = source->rendered;
    const TemplateSpan *first_of_dialogue = NULL;
    const TemplateSpan *last_of_user = NULL;
    const TemplateSpan *last_of_message = NULL;
    for (size_t i = 0; i < rendered->span_count; i++) {
        const TemplateSpan *span = &rendered->spans[i];
        bool in_dialogue = span->origin & ORIGIN_DIALOGUE;
        if (in_dialogue && !first_of_dialogue) {
            first_of_dialogue = span;
        }
        if (in_dialogue && !(span->origin & ORIGIN_AFTER_LAST_USER)) {
            last_of_user = span;
        }
        if (in_dialogue || !first_of_dialogue) {
            last_of_message = span;
        }
    }
    Layout layout = {tokenizer, rendered, &prompt->tokens, source->input.ends};
    prompt->last_user_end = message_end(&layout, last_of_user);
    prompt->last_message_end = message_end(&layout, last_of_message);
    /* What a template writes before the dialogue, such as how to call tools, is shared too. */
    prompt->instructions_end = first_of_dialogue ? tokens_before(&layout, first_of_dialogue->start)
                                                 : prompt->last_message_end;
    take_in_images(images, prompt);
}

static bool ends_with(const char *text, size_t start, size_t end, const char *tag)
{
    size_t size = strlen(tag);
    return end - start >= size && memcmp(text + end - size, tag, size) == 0;
}

/* Harmony's prompts end before a header, unless the template has chosen the channel. */
static ReasoningState find_message(const char *text, size_t start, size_t end)
{
    if (ends_with(text, start, end, HARMONY_TAGS.open)) {
        return REASONING_OPEN;
    }
    return ends_with(text, start, end, HARMONY_MESSAGE) ? REASONING_CLOSED : REASONING_POSSIBLE;
}

/* Only the template and the message that is continued can open or close the block. */
ReasoningState prompt_find_reasoning(const ThinkTags *tags, const TemplateOutput *rendered,
                                     const Message *continued)
{
    if (!tags) {
        return REASONING_CLOSED;
    }
    size_t count = rendered->span_count;
    while (continued && count > 0 && (rendered->spans[count - 1].origin & ORIGIN_ASSISTANT)) {
        count--;
    }
    const char *text = buffer_text(&rendered->text);
    size_t start = count > 0 ? rendered->spans[count - 1].end : 0;
    if (tags_are_harmony(tags)) {
        return continued ? REASONING_CLOSED : find_message(text, start, rendered->text.size);
    }
    for (size_t end = rendered->text.size; end > start; end--) {
        if (ends_with(text, start, end, tags->open)) {
            return REASONING_OPEN;
        }
        if (ends_with(text, start, end, tags->close)) {
            return REASONING_CLOSED;
        }
        if (!continued && !strchr(" \n", text[end - 1])) {
            break;
        }
    }
    return continued && continued->content.size > 0 ? REASONING_CLOSED : REASONING_POSSIBLE;
}
