/* Lets pytest reach the tokenizer, the chat prompt and the reply stream. Each line of stdin is a
 * JSON object with an "op"; each line of stdout is {"result": ...} or {"error": "..."}. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "text/chat/chat.h"
#include "text/chat/reply.h"

typedef struct {
    Tokenizer *tokenizer;
    ChatTemplate *chat;
} Loaded;

static const char *string_at(const Json *object, const char *key)
{
    return json_object_get_string(json_member(object, key));
}

static bool flag_at(const Json *object, const char *key)
{
    return json_object_get_boolean(json_member(object, key));
}

/* Borrowed. */
static Buffer view_of(Json *string)
{
    return (Buffer){.data = (char *)json_object_get_string(string),
                    .size = (size_t)json_object_get_string_len(string)};
}

static Json *take_text(Buffer *text)
{
    Json *string = json_object_new_string_len(buffer_text(text), (int)text->size);
    buffer_free(text);
    return string;
}

static Json *take_tokens(Tokens *tokens, bool ok)
{
    Json *array = ok ? json_object_new_array() : NULL;
    for (size_t i = 0; ok && i < tokens->count; i++) {
        json_object_array_add(array, json_object_new_int(tokens->ids[i]));
    }
    tokens_free(tokens);
    return array;
}

static Tokens tokens_at(const Json *object, const char *key)
{
    const Json *array = json_member(object, key);
    Tokens tokens = {0};
    for (size_t i = 0; i < json_object_array_length(array); i++) {
        tokens_push(&tokens, json_object_get_int(json_object_array_get_idx(array, i)));
    }
    return tokens;
}

static void unload(Loaded *loaded)
{
    tokenizer_free(loaded->tokenizer);
    chat_template_free(loaded->chat);
    *loaded = (Loaded){0};
}

static Json *load(Loaded *loaded, const Json *request, Error *error)
{
    unload(loaded);
    const char *folder = string_at(request, "folder");
    loaded->tokenizer = tokenizer_load(folder, error);
    if (loaded->tokenizer) {
        loaded->chat = chat_template_load(folder, string_at(request, "chat_template"), error);
    }
    bool ok = loaded->chat && chat_template_configure(loaded->chat, &(ChatSettings){0}, error);
    return ok ? json_object_new_int(tokenizer_size(loaded->tokenizer)) : NULL;
}

static bool encode_request(const Loaded *loaded, const Json *request, Tokens *tokens, Error *error)
{
    Buffer text = view_of(json_member(request, "text"));
    EncodeInput input = {
        .text = text.data,
        .size = text.size,
        .add_special_tokens = flag_at(request, "add_special_tokens"),
    };
    return tokenizer_encode(loaded->tokenizer, &input, tokens, error);
}

static Json *encode(Loaded *loaded, const Json *request, Error *error)
{
    Tokens tokens = {0};
    return take_tokens(&tokens, encode_request(loaded, request, &tokens, error));
}

static Json *take_decoded(const Loaded *loaded, Tokens *tokens, bool skip_special_tokens)
{
    Buffer text = {0};
    tokenizer_decode(loaded->tokenizer, tokens->ids, tokens->count, skip_special_tokens, &text);
    tokens_free(tokens);
    return take_text(&text);
}

static Json *decode(Loaded *loaded, const Json *request, Error *error)
{
    (void)error;
    Tokens tokens = tokens_at(request, "ids");
    return take_decoded(loaded, &tokens, flag_at(request, "skip_special_tokens"));
}

/* For texts whose tokens would be slow to send. */
static Json *round_trip(Loaded *loaded, const Json *request, Error *error)
{
    Tokens tokens = {0};
    if (!encode_request(loaded, request, &tokens, error)) {
        return take_tokens(&tokens, false);
    }
    return take_decoded(loaded, &tokens, false);
}

static Json *spellings(Loaded *loaded, const Json *request, Error *error)
{
    (void)request;
    (void)error;
    Json *array = json_object_new_array();
    for (int32_t id = 0; id < tokenizer_size(loaded->tokenizer); id++) {
        Buffer text = {0};
        tokenizer_spelling(loaded->tokenizer, id, &text);
        assert(tokenizer_find(loaded->tokenizer, buffer_text(&text)) == id);
        json_object_array_add(array, take_text(&text));
    }
    return array;
}

/* The piece that each token gives, and then what was held back. */
static Json *stream(Loaded *loaded, const Json *request, Error *error)
{
    (void)error;
    ReplyOptions options = {.skip_special_tokens = flag_at(request, "skip_special_tokens")};
    Reply *reply = reply_create(loaded->tokenizer, &options);
    Tokens tokens = tokens_at(request, "ids");
    Json *pieces = json_object_new_array();
    Buffer piece = {0};
    for (size_t i = 0; i < tokens.count; i++) {
        reply_push(reply, tokens.ids[i], &piece);
        json_object_array_add(pieces, take_text(&piece));
    }
    reply_finish(reply, &piece);
    json_object_array_add(pieces, take_text(&piece));
    tokens_free(&tokens);
    reply_free(reply);
    return pieces;
}

/* Its tokens, or with "boundaries" the text before each of those. */
static Json *prompt(Loaded *loaded, const Json *request, Error *error)
{
    Conversation conversation = {
        .tools = json_object_get(json_member(request, "tools")),
        .template_kwargs = json_object_get(json_member(request, "kwargs")),
        .add_generation_prompt = flag_at(request, "add_generation_prompt"),
        .continue_final_message = flag_at(request, "continue_final_message"),
    };
    const Json *messages = json_member(request, "messages");
    for (size_t i = 0; i < json_object_array_length(messages); i++) {
        const Json *json = json_object_array_get_idx(messages, i);
        Buffer content = view_of(json_member(json, "content"));
        Message *message =
            conversation_add(&conversation, string_at(json, "role"), content.data, content.size);
        message->name = string_copy(string_at(json, "name"));
        message->tool_call_id = string_copy(string_at(json, "tool_call_id"));
        message->tool_calls = json_object_get(json_member(json, "tool_calls"));
        if (json_member(json, "reasoning_content")) {
            buffer_append_text(&message->reasoning, string_at(json, "reasoning_content"));
        }
    }
    PromptOptions options = {.tokenizer = loaded->tokenizer};
    Prompt made = {0};
    bool ok = chat_prompt(loaded->chat, &options, &conversation, &made, error);
    conversation_free(&conversation);
    if (!ok || !flag_at(request, "boundaries")) {
        return take_tokens(&made.tokens, ok);
    }
    Json *texts = json_object_new_array();
    const size_t boundaries[] = {made.instructions_end, made.last_user_end, made.last_message_end};
    for (size_t i = 0; i < COUNT_OF(boundaries); i++) {
        Buffer text = {0};
        tokenizer_decode(loaded->tokenizer, made.tokens.ids, boundaries[i], false, &text);
        json_object_array_add(texts, take_text(&text));
    }
    prompt_free(&made);
    return texts;
}

static const struct {
    const char *name;
    Json *(*run)(Loaded *loaded, const Json *request, Error *error);
} OPS[] = {
    {"load", load},     {"encode", encode},       {"decode", decode}, {"round_trip", round_trip},
    {"stream", stream}, {"spellings", spellings}, {"prompt", prompt},
};

int main(void)
{
    Loaded loaded = {0};
    char *line = NULL;
    size_t capacity = 0;
    ssize_t size = 0;
    while ((size = getline(&line, &capacity, stdin)) > 0) {
        Error error = {.message = "unknown op"};
        Json *request = json_parse(line, (size_t)size, &error);
        Json *result = NULL;
        for (size_t i = 0; request && i < COUNT_OF(OPS); i++) {
            if (strcmp(OPS[i].name, string_at(request, "op")) == 0) {
                result = OPS[i].run(&loaded, request, &error);
            }
        }
        Json *response = json_object_new_object();
        json_object_object_add(response, result ? "result" : "error",
                               result ? result : json_object_new_string(error.message));
        puts(json_object_to_json_string_ext(response, JSON_C_TO_STRING_PLAIN));
        fflush(stdout);
        json_object_put(response);
        json_object_put(request);
    }
    free(line);
    unload(&loaded);
    return 0;
}
