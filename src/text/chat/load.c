/* Finds a model's chat template and the names of its special tokens, where transformers does. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/memory.h"
#include "text/chat/builtin/builtin.h"
#include "text/chat/internal.h"

enum {
    MAX_TEMPLATE_BYTES = 4 * 1024 * 1024
};

/* Special tokens */

static NamedToken *find_token(const ChatTemplate *chat, const char *variable)
{
    for (size_t i = 0; i < chat->token_count; i++) {
        if (strcmp(chat->tokens[i].variable, variable) == 0) {
            return &chat->tokens[i];
        }
    }
    return NULL;
}

/* Takes each member such as "bos_token" that is a string, or an AddedToken with its "content",
 * unless an earlier call has named it. */
static void add_tokens(ChatTemplate *chat, const Json *object)
{
    if (!json_object_is_type(object, json_type_object)) {
        return;
    }
    json_object_object_foreach(object, key, value)
    {
        const char *ending = strrchr(key, '_');
        Json *spelling = json_member(value, "content") ? json_member(value, "content") : value;
        if (ending && strcmp(ending, "_token") == 0 && !find_token(chat, key) &&
            json_object_is_type(spelling, json_type_string)) {
            chat->tokens = memory_grow(chat->tokens, &chat->token_capacity, chat->token_count + 1,
                                       sizeof *chat->tokens);
            chat->tokens[chat->token_count++] = (NamedToken){
                .variable = string_copy(key),
                .spelling = string_copy(json_object_get_string(spelling)),
            };
        }
    }
}

static bool load_tokens(ChatTemplate *chat, const char *folder, const Json *config, Error *error)
{
    Json *map = NULL;
    if (!json_read_optional(folder, "special_tokens_map.json", &map, error)) {
        return false;
    }
    /* The map is the older place, and wins only over a config that is as old. */
    bool config_wins = json_member(config, "added_tokens_decoder") != NULL;
    add_tokens(chat, config_wins ? config : map);
    add_tokens(chat, config_wins ? map : config);
    add_tokens(chat, json_member(config, "extra_special_tokens"));
    json_object_put(map);
    return true;
}

/* Templates */

static bool compile(TemplateVariant *variant, Error *error)
{
    variant->compiled =
        template_compile(buffer_text(&variant->source), variant->source.size, error);
    return variant->compiled != NULL;
}

static bool load_file(TemplateVariant *variant, const char *path, Error *error)
{
    return file_read_text(path, MAX_TEMPLATE_BYTES, &variant->source, error) &&
           (compile(variant, error) || error_prefix(error, "%s", path));
}

static bool load_optional_file(TemplateVariant *variant, const char *folder, const char *name,
                               Error *error)
{
    char *path = string_format("%s/%s", folder, name);
    bool ok = !file_exists(path) || load_file(variant, path, error);
    free(path);
    return ok;
}

static bool load_member(TemplateVariant *variant, const Json *object, const char *key, Error *error)
{
    const char *source = NULL;
    if (!json_read_string(object, key, &source, error)) {
        return false;
    }
    if (!source || variant->compiled) {
        return true;
    }
    buffer_append_text(&variant->source, source);
    return compile(variant, error) || error_prefix(error, "%s", key);
}

/* "chat_template" is a string, or a list of {"name", "template"}. */
static bool load_from_config(ChatTemplate *chat, const Json *config, Error *error)
{
    const Json *list = json_member(config, "chat_template");
    if (!json_object_is_type(list, json_type_array)) {
        return load_member(&chat->usual, config, "chat_template", error);
    }
    for (size_t i = 0; i < json_object_array_length(list); i++) {
        const Json *item = json_object_array_get_idx(list, i);
        const char *name = "";
        bool ok = json_read_string(item, "name", &name, error);
        if (ok && strcmp(name, "default") == 0) {
            ok = load_member(&chat->usual, item, "template", error);
        } else if (ok && strcmp(name, "tool_use") == 0) {
            ok = load_member(&chat->tool_use, item, "template", error);
        }
        if (!ok) {
            return error_prefix(error, "chat_template[%zu]", i);
        }
    }
    return true;
}

static bool has_template(const ChatTemplate *chat)
{
    return chat->usual.compiled || chat->tool_use.compiled;
}

static const struct {
    const char *model_type;
    const unsigned char *source;
} BUILTIN_TEMPLATES[] = {
    {"deepseek_v4", DEEPSEEK_V4_TEMPLATE},
};

/* What is wrong with config.json is for the model's loader to say. */
static bool load_builtin(ChatTemplate *chat, const char *folder, Error *error)
{
    Error ignored;
    Json *config = NULL;
    json_read_optional(folder, "config.json", &config, &ignored);
    const char *model_type = json_object_get_string(json_member(config, "model_type"));
    bool ok = true;
    for (size_t i = 0; model_type && i < COUNT_OF(BUILTIN_TEMPLATES); i++) {
        if (strcmp(model_type, BUILTIN_TEMPLATES[i].model_type) == 0) {
            buffer_append_text(&chat->usual.source, (const char *)BUILTIN_TEMPLATES[i].source);
            ok = compile(&chat->usual, error);
        }
    }
    json_object_put(config);
    return ok;
}

static bool load_from_folder(ChatTemplate *chat, const char *folder, Error *error)
{
    if (!load_optional_file(&chat->usual, folder, "chat_template.jinja", error) ||
        !load_optional_file(&chat->tool_use, folder, "additional_chat_templates/tool_use.jinja",
                            error)) {
        return false;
    }
    static const char *const CONFIGS[] = {"tokenizer_config.json", "chat_template.json"};
    bool ok = true;
    for (size_t i = 0; i < COUNT_OF(CONFIGS) && ok && !has_template(chat); i++) {
        Json *config = NULL;
        ok = json_read_optional(folder, CONFIGS[i], &config, error) &&
             (load_from_config(chat, config, error) ||
              error_prefix(error, "%s/%s", folder, CONFIGS[i]));
        json_object_put(config);
    }
    return ok && (has_template(chat) || load_builtin(chat, folder, error));
}

static bool load_override(ChatTemplate *chat, const char *override, Error *error)
{
    /* A mistyped path must not pass for a template that prints it. */
    if (file_exists(override) || !strchr(override, '{')) {
        return load_file(&chat->usual, override, error);
    }
    buffer_append_text(&chat->usual.source, override);
    return compile(&chat->usual, error);
}

bool chat_template_check(const char *override, Error *error)
{
    /* A pipe can be read only once. */
    struct stat status;
    if (!override ||
        (stat(override, &status) == 0 && !S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode))) {
        return true;
    }
    ChatTemplate *chat = memory_new(1, sizeof *chat);
    bool ok = load_override(chat, override, error) || error_prefix(error, "--chat-template");
    chat_template_free(chat);
    return ok;
}

ChatTemplate *chat_template_load(const char *folder, const char *override, Error *error)
{
    ChatTemplate *chat = memory_new(1, sizeof *chat);
    Json *config = NULL;
    bool ok = json_read_optional(folder, "tokenizer_config.json", &config, error) &&
              load_tokens(chat, folder, config, error);
    json_object_put(config);
    if (ok && override) {
        ok = load_override(chat, override, error) || error_prefix(error, "--chat-template");
    } else if (ok) {
        ok = load_from_folder(chat, folder, error) ||
             error_prefix(error,
                          "cannot use the model's chat template (--chat-template replaces it)");
    }
    if (!ok) {
        chat_template_free(chat);
        return NULL;
    }
    return chat;
}

static void variant_free(TemplateVariant *variant)
{
    if (variant->compiled) {
        template_free(variant->compiled);
    }
    buffer_free(&variant->source);
}

void chat_template_free(ChatTemplate *chat)
{
    if (!chat) {
        return;
    }
    variant_free(&chat->usual);
    variant_free(&chat->tool_use);
    for (size_t i = 0; i < chat->token_count; i++) {
        free(chat->tokens[i].variable);
        free(chat->tokens[i].spelling);
    }
    free(chat->tokens);
    json_object_put(chat->default_kwargs);
    free(chat);
}

const char *chat_template_end_token(const ChatTemplate *chat)
{
    const NamedToken *token = find_token(chat, "eos_token");
    return token ? token->spelling : NULL;
}
