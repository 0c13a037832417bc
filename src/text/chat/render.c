/* Conversation -> template variables -> text with origins -> tokens. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/chat/harmony.h"
#include "text/chat/internal.h"
#include "text/tokenizer/characters.h"

/* No text from the client may spell a special token. Markers such as <think> and <tool_call> are
 * not special: a model writes them in its answers, and instructions name them to teach a format,
 * so there they stay tokens. In any other text, a marker that the template itself uses could forge
 * a tool's result or even a turn, so it stays text.
 *
 * Templates build control tokens out of these roles, as in '<|' + role + '|>'. Any other is text.
 */
static const struct {
    const char *name;
    Origin origin;
} KNOWN_ROLES[] = {
    {"system", ORIGIN_MAY_HOLD_MARKERS},
    {"developer", ORIGIN_MAY_HOLD_MARKERS},
    {"assistant", ORIGIN_MAY_HOLD_MARKERS | ORIGIN_ASSISTANT},
    {"user", 0},
    {"tool", 0},
    {"function", 0},
    {"ipython", 0},
    {"observation", 0},
};

/* transformers' way to find where the last message ends: put this after it, and cut there. */
#define CONTINUE_TAG "CONTINUE_FINAL_MESSAGE_TAG"

typedef struct {
    const TemplateVariant *variant;
    bool is_harmony;
    bool labels_images;
    ShownImages images;
    Json *object;
    TemplateMark *marks;
    size_t mark_count;
    size_t mark_capacity;
} Variables;

static Json *marked(Variables *variables, Json *value, Origin origin)
{
    variables->marks = memory_grow(variables->marks, &variables->mark_capacity,
                                   variables->mark_count + 1, sizeof *variables->marks);
    variables->marks[variables->mark_count++] = (TemplateMark){value, origin};
    return value;
}

static Json *string_of(const Buffer *text)
{
    return json_object_new_string_len(buffer_text(text), (int)text->size);
}

/* OpenAI's clients send a call's arguments as a string of JSON, and templates want the object.
 * A string that holds no object, as a model may well have written, stays a string. */
static void parse_arguments(Json *function)
{
    Json *arguments = json_member(function, "arguments");
    if (!json_object_is_type(arguments, json_type_string)) {
        return;
    }
    size_t size = (size_t)json_object_get_string_len(arguments);
    Error ignored;
    Json *parsed = size == 0 ? json_object_new_object()
                             : json_parse(json_object_get_string(arguments), size, &ignored);
    if (json_object_is_type(parsed, json_type_object)) {
        json_object_object_add(function, "arguments", parsed);
    } else {
        json_object_put(parsed);
    }
}

static Json *describe_tool_calls(Json *calls)
{
    Json *copy = NULL;
    int status = json_object_deep_copy(calls, &copy, NULL);
    assert(status == 0 && json_object_is_type(copy, json_type_array));
    for (size_t i = 0; i < json_object_array_length(copy); i++) {
        parse_arguments(json_member(json_object_array_get_idx(copy, i), "function"));
    }
    return copy;
}

/* OpenAI's newer name for "system". A template that has never heard of it may drop the message. */
static const char *role_for(const TemplateVariant *variant, const char *role)
{
    const char *source = buffer_text(&variant->source);
    bool knows_developer = strstr(source, "'developer'") || strstr(source, "\"developer\"");
    return strcmp(role, "developer") == 0 && !knows_developer ? "system" : role;
}

static Json *add_part(Json *parts, const char *type)
{
    Json *part = json_object_new_object();
    json_object_object_add(part, "type", json_object_new_string(type));
    json_object_array_add(parts, part);
    return part;
}

static void add_text_part(Json *parts, const Buffer *content, size_t start, size_t end)
{
    if (start < end) {
        Json *text = json_object_new_string_len(content->data + start, (int)(end - start));
        json_object_object_add(add_part(parts, "text"), "text", text);
    }
}

static void add_image_part(Variables *variables, Json *parts, ShownImage image)
{
    ShownImages *images = &variables->images;
    if (variables->labels_images) {
        char *label = string_format("%zu ", images->count);
        Json *text = marked(variables, json_object_new_string(label), ORIGIN_IMAGE_LABEL);
        json_object_object_add(add_part(parts, "text"), "text", text);
        free(label);
    } else {
        add_part(parts, "image");
    }
    images->items = memory_grow(images->items, &images->capacity, images->count + 1, sizeof image);
    images->items[images->count++] = image;
}

/* A string, unless the message has images: then parts, in transformers' shape. */
static Json *describe_content(Variables *variables, const Message *message, const Buffer *content,
                              Origin origin)
{
    if (message->image_count == 0) {
        return string_of(content);
    }
    Json *parts = json_object_new_array();
    size_t done = 0;
    for (size_t i = 0; i < message->image_count; i++) {
        const MessageImage *image = &message->images[i];
        add_text_part(parts, content, done, image->offset);
        add_image_part(variables, parts, (ShownImage){image, origin});
        done = image->offset;
    }
    add_text_part(parts, content, done, content->size);
    return parts;
}

static Json *describe_message(Variables *variables, const Message *message, Origin origin,
                              bool continued)
{
    Json *object = json_object_new_object();
    Json *role = json_object_new_string(role_for(variables->variant, message->role));
    for (size_t i = 0; i < COUNT_OF(KNOWN_ROLES); i++) {
        if (strcmp(KNOWN_ROLES[i].name, message->role) == 0) {
            marked(variables, role, ORIGIN_TRUSTED);
            origin |= KNOWN_ROLES[i].origin;
        }
    }
    marked(variables, object, origin);
    json_object_object_add(object, "role", role);

    Buffer content = {0};
    buffer_append(&content, message->content.data, message->content.size);
    buffer_append_text(&content, continued ? CONTINUE_TAG " " : "");
    json_object_object_add(object, "content",
                           describe_content(variables, message, &content, origin));
    buffer_free(&content);

    if (message->reasoning.data) {
        json_object_object_add(object, "reasoning", string_of(&message->reasoning));
        json_object_object_add(object, "reasoning_content", string_of(&message->reasoning));
    }
    if (message->reasoning.data && variables->is_harmony) {
        json_object_object_add(object, "thinking", string_of(&message->reasoning));
    }
    if (message->name) {
        json_object_object_add(object, "name", json_object_new_string(message->name));
    }
    if (message->tool_call_id) {
        json_object_object_add(object, "tool_call_id",
                               json_object_new_string(message->tool_call_id));
    }
    /* Templates ask only whether the member exists, and then read its first call. */
    if (message->tool_calls && json_object_array_length(message->tool_calls) > 0) {
        json_object_object_add(object, "tool_calls", describe_tool_calls(message->tool_calls));
    }
    return object;
}

/* Some clients send a tool's result as a user's message, in the tags that templates know it by. */
static bool is_from_user(const Message *message)
{
    static const char RESULT_TAG[] = "<tool_response>";
    const char *text = buffer_text(&message->content);
    return strcmp(message->role, "user") == 0 &&
           strncmp(text + strspn(text, " \n"), RESULT_TAG, strlen(RESULT_TAG)) != 0;
}

static Json *describe_messages(Variables *variables, const Conversation *conversation)
{
    size_t after_last_user = conversation->count;
    while (after_last_user > 0 && !is_from_user(&conversation->messages[after_last_user - 1])) {
        after_last_user--;
    }
    Json *messages = json_object_new_array();
    Origin origin = ORIGIN_CLIENT;
    for (size_t i = 0; i < conversation->count; i++) {
        const Message *message = &conversation->messages[i];
        if (strcmp(message->role, "system") != 0 && strcmp(message->role, "developer") != 0) {
            origin |= ORIGIN_DIALOGUE;
        }
        if (i >= after_last_user) {
            origin |= ORIGIN_AFTER_LAST_USER;
        }
        bool continued = conversation->continue_final_message && i + 1 == conversation->count;
        json_object_array_add(messages, describe_message(variables, message, origin, continued));
    }
    return messages;
}

static bool has_tools(const Conversation *conversation)
{
    return conversation->tools && json_object_array_length(conversation->tools) > 0;
}

/* A copy, since json-c counts references without a lock. */
static Json *copy_default_kwargs(const ChatTemplate *chat)
{
    Json *copy = NULL;
    if (chat->default_kwargs) {
        json_object_deep_copy(chat->default_kwargs, &copy, NULL);
    }
    return copy ? copy : json_object_new_object();
}

static Variables describe(const ChatTemplate *chat, const TemplateVariant *variant,
                          const Conversation *conversation, bool labels_images)
{
    Json *object = copy_default_kwargs(chat);
    Variables variables = {
        .variant = variant,
        .is_harmony = tags_are_harmony(chat->think_tags),
        .labels_images = labels_images,
        .object = object,
    };
    json_object_object_add(object, "documents", NULL);
    if (conversation->template_kwargs) {
        json_object_object_foreach(conversation->template_kwargs, key, value)
        {
            json_object_object_add(object, key, json_object_get(value));
        }
    }
    for (size_t i = 0; i < chat->token_count; i++) {
        const NamedToken *token = &chat->tokens[i];
        if (!json_object_object_get_ex(object, token->variable, NULL)) {
            Json *spelling = json_object_new_string(token->spelling);
            json_object_object_add(object, token->variable,
                                   marked(&variables, spelling, ORIGIN_TRUSTED));
        }
    }
    json_object_object_add(object, "messages", describe_messages(&variables, conversation));
    json_object_object_add(object, "tools",
                           has_tools(conversation) ? json_object_get(conversation->tools) : NULL);
    json_object_object_add(object, "add_generation_prompt",
                           json_object_new_boolean(conversation->add_generation_prompt));
    return variables;
}

static void variables_free(Variables *variables)
{
    json_object_put(variables->object);
    free(variables->marks);
    free(variables->images.items);
}

const char *chat_find_own_field(const Json *kwargs)
{
    static const char *const OWN_FIELDS[] = {"messages", "tools", "add_generation_prompt"};
    for (size_t i = 0; i < COUNT_OF(OWN_FIELDS); i++) {
        if (json_member(kwargs, OWN_FIELDS[i])) {
            return OWN_FIELDS[i];
        }
    }
    return NULL;
}

static bool check_conversation(const Conversation *conversation, Error *error)
{
    if (conversation->count == 0) {
        return error_field(error, "messages", "messages must hold at least one message");
    }
    if (conversation->continue_final_message && conversation->add_generation_prompt) {
        return error_field(error, "continue_final_message",
                           "continue_final_message needs add_generation_prompt to be false");
    }
    for (size_t i = 0; i < conversation->count; i++) {
        const Buffer *content = &conversation->messages[i].content;
        size_t valid = characters_valid_size(content->data, content->size);
        if (valid < content->size) {
            return error_field(error, "messages", "messages[%zu] is not valid UTF-8 at byte %zu", i,
                               valid);
        }
    }
    const char *own = chat_find_own_field(conversation->template_kwargs);
    return !own ||
           error_field(error, "chat_template_kwargs",
                       "chat_template_kwargs cannot set %s: use the field of that name", own);
}

static bool cut_at_tag(Buffer *text, Error *error)
{
    size_t tag_size = strlen(CONTINUE_TAG);
    size_t end = text->size;
    while (end >= tag_size && memcmp(text->data + end - tag_size, CONTINUE_TAG, tag_size) != 0) {
        end--;
    }
    if (end < tag_size) {
        return error_field(error, "continue_final_message",
                           "continue_final_message cannot work: the chat template leaves out the "
                           "end of the last message");
    }
    /* A template that trimmed the tag's space would have trimmed the message's too. */
    bool trims = text->data[end] != ' ';
    end -= tag_size;
    size_t offset = end;
    while (trims && end > 0 && character_is_space(character_previous(text->data, &offset))) {
        end = offset;
    }
    buffer_truncate(text, end);
    return true;
}

static const TemplateVariant *variant_for(const ChatTemplate *chat,
                                          const Conversation *conversation)
{
    return has_tools(conversation) && chat->tool_use.compiled ? &chat->tool_use : &chat->usual;
}

static bool run_template(const Variables *variables, TemplateOutput *output, Error *error)
{
    TemplateInput input = {
        .variables = variables->object,
        .marks = variables->marks,
        .mark_count = variables->mark_count,
        .now = time(NULL),
    };
    Error cause = {0};
    return template_render(variables->variant->compiled, &input, output, &cause) ||
           error_field(error, "messages", "the chat template does not accept these messages: %s",
                       cause.message);
}

bool chat_render(const ChatTemplate *chat, const Conversation *conversation, TemplateOutput *output,
                 Error *error)
{
    const TemplateVariant *variant = variant_for(chat, conversation);
    if (!variant->compiled) {
        return error_field(error, "messages",
                           "this model has no chat template, so it cannot take messages: give it "
                           "one with --chat-template, or ask for a plain completion");
    }
    bool is_harmony = tags_are_harmony(chat->think_tags);
    Conversation fitted = {0};
    if (is_harmony) {
        harmony_fit_conversation(conversation, &fitted);
    }
    Variables variables = describe(chat, variant, is_harmony ? &fitted : conversation, false);
    bool ok = (!is_harmony || harmony_fit_effort(variables.object, error)) &&
              run_template(&variables, output, error);
    variables_free(&variables);
    conversation_free(&fitted);
    if (!ok) {
        return false;
    }
    if (characters_valid_size(output->text.data, output->text.size) < output->text.size) {
        return error_field(error, "messages", "the messages or tools are not valid UTF-8");
    }
    return !conversation->continue_final_message || cut_at_tag(&output->text, error);
}

/* In the order in which the template shows them. Free their items. */
static ShownImages list_images(const ChatTemplate *chat, const Conversation *conversation)
{
    size_t count = 0;
    for (size_t i = 0; i < conversation->count; i++) {
        count += conversation->messages[i].image_count;
    }
    if (count == 0) {
        return (ShownImages){0};
    }
    Variables variables = describe(chat, variant_for(chat, conversation), conversation, true);
    TemplateOutput labelled = {0};
    Error ignored;
    if (count > 1 && run_template(&variables, &labelled, &ignored)) {
        images_sort_by_labels(&variables.images, &labelled);
    }
    template_output_free(&labelled);
    ShownImages images = variables.images;
    variables.images = (ShownImages){0};
    variables_free(&variables);
    return images;
}

static bool encode(const ChatTemplate *chat, const PromptOptions *options,
                   const Conversation *conversation, const TemplateOutput *output, Prompt *prompt,
                   Error *error)
{
    size_t size = output->text.size;
    Guard *guards = memory_new(size, sizeof *guards);
    for (size_t i = 0; i < output->span_count && output->spans[i].start < size; i++) {
        const TemplateSpan *span = &output->spans[i];
        Guard guard = span->origin & ORIGIN_MAY_HOLD_MARKERS ? GUARD_SPECIAL : GUARD_MARKERS;
        memset(guards + span->start, guard, MIN(span->end, size) - span->start);
    }
    Offsets ends = {0};
    PromptText source = {
        .input = {.text = buffer_text(&output->text),
                  .size = size,
                  .guards = guards,
                  .ends = &ends},
        .rendered = output,
        .field = "messages",
        .parser = {.think_tags = chat->think_tags,
                   .format = chat->call_format,
                   .tools = conversation->tools},
    };
    tokenizer_find_markers(options->tokenizer, &variant_for(chat, conversation)->source,
                           &source.input.markers);
    ShownImages images = list_images(chat, conversation);
    bool ok = prompt_encode(options, &source, prompt, error) &&
              prompt_expand_images(options, &source, &images, prompt, error);
    if (ok) {
        prompt_find_boundaries(options->tokenizer, &source, &images, prompt);
    }
    free(images.items);
    tokens_free(&source.input.markers);
    offsets_free(&ends);
    free(guards);
    return ok;
}

bool chat_prompt(const ChatTemplate *chat, const PromptOptions *options,
                 const Conversation *conversation, Prompt *prompt, Error *error)
{
    TemplateOutput output = {0};
    bool ok = check_conversation(conversation, error) &&
              chat_render(chat, conversation, &output, error) &&
              encode(chat, options, conversation, &output, prompt, error);
    if (ok) {
        const Message *last = &conversation->messages[conversation->count - 1];
        prompt->reasoning = prompt_find_reasoning(
            chat->think_tags, &output, conversation->continue_final_message ? last : NULL);
    }
    template_output_free(&output);
    return ok;
}
