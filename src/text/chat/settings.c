/* What the command line says of chats, and what a template tells of its model's formats. */
#include <string.h>

#include "text/chat/harmony.h"
#include "text/chat/internal.h"

static const char SAMPLE_TOOLS[] =
    "[{\"type\": \"function\", \"function\": {\"name\": \"" SAMPLE_TOOL "\", \"description\": "
    "\"A tool.\", \"parameters\": {\"type\": \"object\", \"properties\": {\"" SAMPLE_KEY
    "\": {\"type\": \"string\", \"description\": \"A key.\"}}, \"required\": []}}}]";

static const char SAMPLE_CALLS[] =
    "[{\"id\": \"call12345\", \"type\": \"function\", \"function\": {\"name\": \"" SAMPLE_TOOL
    "\", \"arguments\": {\"" SAMPLE_KEY "\": \"" SAMPLE_VALUE "\"}}}]";

/* Templates build their tags from pieces, so what one writes tells more than its source. */
static void render_sample(const ChatTemplate *chat, TemplateOutput *output)
{
    Error ignored;
    Conversation conversation = {.tools = json_parse(SAMPLE_TOOLS, strlen(SAMPLE_TOOLS), &ignored)};
    conversation_add(&conversation, "user", "?", 1);
    conversation_add(&conversation, "assistant", "", 0)->tool_calls =
        json_parse(SAMPLE_CALLS, strlen(SAMPLE_CALLS), &ignored);
    chat_render(chat, &conversation, output, &ignored);
    conversation_free(&conversation);
}

static bool read_default_kwargs(ChatTemplate *chat, const char *text, Error *error)
{
    chat->default_kwargs = json_parse(text, strlen(text), error);
    if (!chat->default_kwargs) {
        return error_prefix(error, "--default-chat-template-kwargs");
    }
    if (!json_object_is_type(chat->default_kwargs, json_type_object)) {
        return error_set(error, ERROR_INVALID,
                         "--default-chat-template-kwargs must be a JSON object");
    }
    const char *own = chat_find_own_field(chat->default_kwargs);
    return !own ||
           error_set(error, ERROR_INVALID, "--default-chat-template-kwargs cannot set %s", own);
}

bool chat_settings_check(const ChatSettings *settings, Error *error)
{
    ChatTemplate chat = {0};
    bool ok =
        formats_find(&(TemplateEvidence){"", ""}, settings->tool_call_parser,
                     settings->reasoning_parser, &chat.call_format, &chat.think_tags, error) &&
        (!settings->default_kwargs || read_default_kwargs(&chat, settings->default_kwargs, error));
    json_object_put(chat.default_kwargs);
    return ok;
}

bool chat_template_configure(ChatTemplate *chat, const ChatSettings *settings, Error *error)
{
    TemplateOutput sample = {0};
    render_sample(chat, &sample);
    const TemplateVariant *variant = chat->tool_use.compiled ? &chat->tool_use : &chat->usual;
    TemplateEvidence evidence = {buffer_text(&variant->source), buffer_text(&sample.text)};
    bool ok = formats_find(&evidence, settings->tool_call_parser, settings->reasoning_parser,
                           &chat->call_format, &chat->think_tags, error);
    template_output_free(&sample);
    return ok && (!settings->default_kwargs ||
                  read_default_kwargs(chat, settings->default_kwargs, error));
}

void chat_template_find_end_tokens(const ChatTemplate *chat, const Tokenizer *tokenizer,
                                   Tokens *tokens)
{
    /* gpt-oss's first generation_config.json, and the copies made of it, lack <|call|>. */
    const char *spellings[] = {chat_template_end_token(chat), HARMONY_RETURN, HARMONY_CALL};
    size_t count = tags_are_harmony(chat->think_tags) ? COUNT_OF(spellings) : 1;
    for (size_t i = 0; i < count; i++) {
        int32_t token = tokenizer_find(tokenizer, spellings[i]);
        if (token >= 0 && !tokens_contain(tokens, token)) {
            tokens_push(tokens, token);
        }
    }
}

const CallFormat *chat_template_call_format(const ChatTemplate *chat)
{
    return chat->call_format;
}

const ThinkTags *chat_template_think_tags(const ChatTemplate *chat)
{
    return chat->think_tags;
}
