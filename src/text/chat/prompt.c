/* Text -> tokens, with the sampled ones in the place of earlier answers. */
#include <stdlib.h>

#include "text/chat/internal.h"
#include "text/chat/meaning.h"
#include "text/tokenizer/characters.h"

enum {
    /* A start of the text is tried first if there are more bytes than this for each position. */
    TRIAL_BYTES_PER_POSITION = 8,
    TRIAL_GROWTH = 4,
    /* An error gives the exact length of a prompt of up to this many contexts. */
    HOPELESS_CONTEXTS = 2,
};

/* A text while it is tokenized piece by piece. */
typedef struct {
    const Tokenizer *tokenizer;
    const PromptText *source;
    Tokens *tokens;
    size_t done; /* bytes */
} Progress;

static bool encode_until(Progress *progress, size_t end, Error *error)
{
    const PromptText *source = progress->source;
    EncodeInput piece = encode_input_slice(&source->input, progress->done, end);
    piece.add_special_tokens = piece.add_special_tokens && progress->done == 0;
    size_t first = progress->tokens->count;
    Error cause = {0};
    if (!tokenizer_encode(progress->tokenizer, &piece, progress->tokens, &cause)) {
        return error_field(error, source->field, "cannot tokenize the %s: %s", source->field,
                           cause.message);
    }
    for (size_t i = first; piece.ends && i < piece.ends->count; i++) {
        piece.ends->items[i] += progress->done;
    }
    progress->done = end;
    return true;
}

/* Tokenizing is slow enough that a huge text would hold a worker for many seconds. The error begins
 * with the words by which agents know that they should compact a chat. */
static bool refuse_hopeless(const PromptOptions *options, const PromptText *source, Error *error)
{
    size_t context = options->context;
    PromptText trial = *source;
    trial.input.ends = NULL;
    size_t size = context * TRIAL_BYTES_PER_POSITION * HOPELESS_CONTEXTS;
    for (; size > 0 && size < source->input.size; size *= TRIAL_GROWTH) {
        Tokens tokens = {0};
        Progress progress = {options->tokenizer, &trial, &tokens, 0};
        bool ok = encode_until(&progress, characters_valid_size(trial.input.text, size), error);
        size_t count = tokens.count;
        tokens_free(&tokens);
        if (!ok) {
            return false;
        }
        if (count > HOPELESS_CONTEXTS * context) {
            return error_field(error, source->field,
                               "This model's maximum context length is %zu tokens, but the prompt "
                               "has over %zu; shorten the %s",
                               context, HOPELESS_CONTEXTS * context, source->field);
        }
    }
    return true;
}

static size_t first_span_after(const TemplateOutput *rendered, size_t start)
{
    size_t first = 0;
    for (size_t limit = rendered->span_count; first < limit;) {
        size_t middle = first + (limit - first) / 2;
        if (rendered->spans[middle].end <= start) {
            first = middle + 1;
        } else {
            limit = middle;
        }
    }
    return first;
}

/* Whether the bytes are an assistant's message, with at most the template's own text in it. */
static bool is_assistants(const TemplateOutput *rendered, size_t start, size_t end)
{
    size_t first = first_span_after(rendered, start);
    size_t after = first;
    for (; after < rendered->span_count && rendered->spans[after].start < end; after++) {
        if (!(rendered->spans[after].origin & ORIGIN_ASSISTANT)) {
            return false;
        }
    }
    return after > first;
}

/* A MeaningReader, which reads no further than the next text of someone else. */
static size_t read_meaning(const void *context, size_t start, ReasoningState reasoning,
                           Digest *meaning)
{
    const PromptText *source = context;
    const TemplateOutput *rendered = source->rendered;
    size_t span = first_span_after(rendered, start);
    while (span < rendered->span_count && (rendered->spans[span].origin & ORIGIN_ASSISTANT)) {
        span++;
    }
    size_t end = source->input.size;
    if (span < rendered->span_count) {
        end = MAX(start, MIN(end, rendered->spans[span].start));
    }
    ParserOptions options = source->parser;
    options.reasoning = reasoning;
    return meaning_read(&options, source->input.text + start, end - start, meaning);
}

/* A client can make a model sample what it likes. So an answer must not reach into what others
 * wrote, nor turn a real control token into the text that spells it. */
static bool may_stand_in(const Progress *progress, const RecalledAnswer *answer)
{
    const PromptText *source = progress->source;
    if (answer->start < progress->done ||
        (source->rendered && !is_assistants(source->rendered, answer->start, answer->end))) {
        return false;
    }
    EncodeInput input = source->input;
    if (tokenizer_count_specials(progress->tokenizer, &input, answer->start, answer->end) == 0) {
        return true;
    }
    input.guards = NULL;
    size_t spelled =
        tokenizer_count_specials(progress->tokenizer, &input, answer->start, answer->end);
    /* A template may write a call with fewer markers than the model did, as Harmony's does. */
    return answer->by_meaning ? spelled <= answer->shown_specials
                              : spelled == answer->shown_specials;
}

static void put_answer(Progress *progress, const RecalledAnswer *answer)
{
    Offsets *ends = progress->source->input.ends;
    tokens_append(progress->tokens, answer->tokens.ids, answer->tokens.count);
    while (ends && ends->count < progress->tokens->count) {
        offsets_push(ends, answer->end);
    }
    progress->done = answer->end;
}

bool prompt_check_tokens(const PromptOptions *options, const Tokens *tokens, const char *field,
                         Error *error)
{
    for (size_t i = 0; options->vocabulary > 0 && i < tokens->count; i++) {
        int32_t token = tokens->ids[i];
        if (token >= options->vocabulary) {
            Buffer spelling = {0};
            tokenizer_spelling(options->tokenizer, token, &spelling);
            error_field(
                error, field,
                "the text needs the token id %d (%.80s), but the model's ids go from 0 to %d; "
                "change the %s, or serve the model with its own tokenizer",
                token, buffer_text(&spelling), options->vocabulary - 1, field);
            buffer_free(&spelling);
            return false;
        }
    }
    return true;
}

/* An answer's start was the end of an earlier prompt, so a cut there gives that prompt's tokens. */
bool prompt_encode(const PromptOptions *options, const PromptText *source, Prompt *prompt,
                   Error *error)
{
    assert(prompt->tokens.count == 0);
    if (!refuse_hopeless(options, source, error)) {
        return false;
    }
    RecallQuery query = {
        .salt = options->salt,
        .is_chat = source->rendered != NULL,
        .text = source->input.text,
        .size = source->input.size,
        .read_meaning = source->parser.format ? read_meaning : NULL,
        .context = source,
    };
    Recall recall = answers_recall(options->answers, &query);
    prompt->place = recall.next;
    Progress progress = {options->tokenizer, source, &prompt->tokens, 0};
    bool ok = true;
    for (size_t i = 0; ok && i < recall.count; i++) {
        if (may_stand_in(&progress, &recall.answers[i])) {
            ok = encode_until(&progress, recall.answers[i].start, error);
            put_answer(&progress, &recall.answers[i]);
        }
    }
    recall_free(&recall);
    return ok && encode_until(&progress, source->input.size, error) &&
           prompt_check_tokens(options, &prompt->tokens, source->field, error);
}

bool text_prompt(const PromptOptions *options, const char *text, size_t size,
                 bool add_special_tokens, Prompt *prompt, Error *error)
{
    size_t valid = characters_valid_size(text, size);
    if (valid < size) {
        return error_field(error, "prompt", "the prompt is not valid UTF-8 at byte %zu", valid);
    }
    PromptText source = {
        .input = {.text = text, .size = size, .add_special_tokens = add_special_tokens},
        .field = "prompt",
    };
    return prompt_encode(options, &source, prompt, error);
}

void prompt_free(Prompt *prompt)
{
    tokens_free(&prompt->tokens);
    free(prompt->images);
    *prompt = (Prompt){0};
}
