#include "model/description.h"

#include <stdlib.h>

#include "base/memory.h"
#include "model/generation.h"
#include "model/overrides.h"

static const Family *const FAMILIES[] = {
    &LLAMA_FAMILY,         &QWEN3_FAMILY,     &QWEN3_MOE_FAMILY,   &QWEN3_5_FAMILY,
    &QWEN3_5_MOE_FAMILY,   &QWEN4_EXP_FAMILY, &GPT_OSS_FAMILY,     &MIMO_V2_FAMILY,
    &MIMO_V2_FLASH_FAMILY, &GLM5_NEXT_FAMILY, &DEEPSEEK_V4_FAMILY,
};

static bool is_named(const Family *family, const char *model_type)
{
    return strcmp(family->model_type, model_type) == 0 ||
           (family->text_type && strcmp(family->text_type, model_type) == 0);
}

static const Family *find_family(const Config *config)
{
    const char *model_type = config_string(config, "model_type", NULL);
    Buffer known = {0};
    for (size_t index = 0; index < COUNT_OF(FAMILIES); index++) {
        if (model_type && is_named(FAMILIES[index], model_type)) {
            buffer_free(&known);
            return FAMILIES[index];
        }
        buffer_printf(&known, "%s%s", index > 0 ? ", " : "", FAMILIES[index]->model_type);
    }
    if (model_type) {
        config_refuse(config, "model_type \"%s\" is not supported; these are: %s", model_type,
                      buffer_text(&known));
    } else {
        config_refuse(config, "model_type is missing; it must be one of: %s", buffer_text(&known));
    }
    buffer_free(&known);
    return NULL;
}

static const char *dtype_of(const Config *config, const char *fallback)
{
    return config_string(config, "dtype", config_string(config, "torch_dtype", fallback));
}

/* Only dummy weights go by it: a checkpoint's tensors say what they are. */
static Format read_dtype(const Config *text, const Config *whole)
{
    const char *dtype = dtype_of(text, dtype_of(whole, ""));
    if (strcmp(dtype, "float32") == 0) {
        return FORMAT_F32;
    }
    return strcmp(dtype, "float16") == 0 ? FORMAT_F16 : FORMAT_BF16;
}

static bool mentions_end_token(const Config *config)
{
    return config_has(config, "eos_token_id") || config_is_null(config, "eos_token_id");
}

Config description_text_config(const Family *family, const Config *whole)
{
    bool is_nested = family->text_type && config_has(whole, "text_config");
    return is_nested ? config_section(whole, "text_config") : *whole;
}

/* A few settings stand at either level, depending on who saved the model. */
static void describe(Description *description, const Family *family, const Config *whole)
{
    Config text = description_text_config(family, whole);
    Blueprint *blueprint = &description->blueprint;
    blueprint->split.ranks = MAX(blueprint->split.ranks, 1);
    family->describe(&text, blueprint);
    if (config_bool(&text, "tie_word_embeddings", false) ||
        config_bool(whole, "tie_word_embeddings", false)) {
        blueprint->head->tied_to = blueprint->embedding;
    }
    description->family = family;
    description->has_tower = family->describe_tower && config_has(whole, "vision_config");
    description->plain_format = read_dtype(&text, whole);
    description->info = (ModelInfo){
        .family = family->model_type,
        .vocabulary = blueprint->vocabulary,
        .max_positions = blueprint->max_positions,
        .routed_layers = blueprint->routed_layers,
        .experts = blueprint->experts,
        .top_k = blueprint->top_k,
    };
    generation_read_end_tokens(&text, &description->info);
    generation_read_end_tokens(whole, &description->info);
}

static bool read_configs(Description *description, const char *folder, const Json *json,
                         const char *path, Error *error)
{
    Config config = config_begin(json, error);
    const Family *family = find_family(&config);
    if (family) {
        describe(description, family, &config);
    }
    if (!family || config_failed(&config)) {
        return error_prefix(error, "%s", path);
    }
    ModelInfo *info = &description->info;
    if (!generation_read(folder, info, error)) {
        return false;
    }
    bool says_nothing = info->end_tokens.count == 0 && !mentions_end_token(&config);
    if (says_nothing && family->end_token != MODEL_NO_END_TOKEN &&
        family->end_token < info->vocabulary) {
        tokens_push(&info->end_tokens, family->end_token);
    }
    return recipe_read(folder, json, &description->recipe, error);
}

bool description_read(const char *folder, Description *description, Error *error)
{
    return description_read_with(folder, NULL, description, error);
}

bool description_read_with(const char *folder, const char *overrides, Description *description,
                           Error *error)
{
    char *path = string_format("%s/config.json", folder);
    Json *json = json_read_file(path, error);
    char *source = string_format("%s%s", path, overrides ? " with --hf-overrides" : "");
    bool ok = json && (!overrides || overrides_apply(overrides, json, error)) &&
              read_configs(description, folder, json, source, error);
    if (ok) {
        description->config_text =
            string_copy(json_object_to_json_string_ext(json, JSON_C_TO_STRING_PLAIN));
    }
    json_object_put(json);
    free(source);
    free(path);
    return ok;
}

void description_free(Description *description, Device *device)
{
    parameters_free(&description->blueprint.parameters, device);
    recipe_free(&description->recipe);
    tokens_free(&description->info.end_tokens);
    free(description->config_text);
}
