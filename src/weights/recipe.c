#include "weights/recipe.h"

#include <strings.h>

#include "weights/fp8.h"

/* ---- What the methods share ---- */

static const char *text_of(const Json *settings, const char *key)
{
    Json *member = json_member(settings, key);
    return json_object_is_type(member, json_type_string) ? json_object_get_string(member) : "";
}

static bool says(const Json *settings, const char *key, const char *value)
{
    return strcasecmp(text_of(settings, key), value) == 0;
}

static bool quantize(Recipe *recipe, Format format, ModulesKind kind, const char *modules,
                     Error *error)
{
    recipe->quantized = true;
    return module_set_add(&recipe->in_format[format], kind, modules, error);
}

typedef bool AddModules(ModuleSet *set, const char *text, Error *error);

static bool add_pattern(ModuleSet *set, const char *text, Error *error)
{
    return module_set_add(set, MODULES_PATTERN, text, error);
}

static bool read_list(const Json *settings, const char *key, AddModules *add, ModuleSet *set,
                      Error *error)
{
    const Json *list = json_member(settings, key);
    bool is_list = json_object_is_type(list, json_type_array);
    for (size_t i = 0; is_list && i < json_object_array_length(list); i++) {
        Json *entry = json_object_array_get_idx(list, i);
        is_list = json_object_is_type(entry, json_type_string);
        if (is_list && !add(set, json_object_get_string(entry), error)) {
            return error_prefix(error, "%s", key);
        }
    }
    return !list || is_list ||
           error_set(error, ERROR_INVALID, "%s must be a list of module names", key);
}

static bool check_encoding(const Json *settings, Error *error)
{
    const char *encoding = "csf";
    if (!json_read_string(settings, "weight_scale_encoding", &encoding, error)) {
        return false;
    }
    return strcmp(encoding, "csf") == 0 || strcmp(encoding, "csf_32x2_v1") == 0 ||
           error_set(error, ERROR_INVALID,
                     "weight_scale_encoding is \"%s\", which is not supported: use a checkpoint "
                     "with plain scales, csf or csf_32x2_v1",
                     encoding);
}

/* A tensor's shape does not tell every size of block from those that we take. */
static bool check_block(const Json *settings, const char *key, Error *error)
{
    Json *block = json_member(settings, key);
    bool is_pair =
        json_object_is_type(block, json_type_array) && json_object_array_length(block) == 2;
    return !block ||
           (is_pair && fp8_takes_block(json_object_get_int(json_object_array_get_idx(block, 0)),
                                       json_object_get_int(json_object_array_get_idx(block, 1)))) ||
           error_set(error, ERROR_INVALID,
                     "%s is neither [128, 128] nor [32, 32], " UNSUPPORTED_FORMAT_ADVICE, key);
}

/* ---- ModelOpt ---- */

/* Those of one format differ in their activations, and in FP8 in what a scale covers. */
static const struct {
    const char *name;
    Format format;
} ALGORITHMS[] = {
    {"NVFP4", FORMAT_NVFP4},
    {"W4A16_NVFP4", FORMAT_NVFP4},
    {"MXFP4", FORMAT_MXFP4},
    {"W4A16_MXFP4", FORMAT_MXFP4},
    {"W4A8_MXFP4_FP8", FORMAT_MXFP4},
    {"MXFP8", FORMAT_MXFP8},
    {"FP8", FORMAT_FP8},
    {"FP8_PER_CHANNEL_PER_TOKEN", FORMAT_FP8},
    {"FP8_PB_WO", FORMAT_FP8},
    {"FP8_BLOCK_SCALES", FORMAT_FP8},
};

/* Those whose names suggest that they would run, and why they do not. */
static const struct {
    const char *name;
    const char *nature;
} LOOKALIKES[] = {
    {"W4A8_NVFP4_FP8", "FP4 with an E4M3 scale for each 32 weights"},
    {"NVFP4_AWQ", "NVFP4 with AWQ's scales on its inputs"},
    {"NVFP4_SVDQUANT", "NVFP4 with a low-rank correction"},
};

static bool refuse_algorithm(const char *name, Error *error)
{
    for (size_t i = 0; i < COUNT_OF(LOOKALIKES); i++) {
        if (strcasecmp(name, LOOKALIKES[i].name) == 0) {
            return error_set(
                error, ERROR_INVALID,
                "quant_algo is \"%s\", %s, which is not supported: use an export whose quant_algo "
                "is NVFP4 or W4A16_NVFP4, or the 16-bit model with --quantization nvfp4",
                name, LOOKALIKES[i].nature);
        }
    }
    return error_set(error, ERROR_INVALID, "quant_algo is \"%s\", " UNSUPPORTED_FORMAT_ADVICE,
                     name);
}

/* One module's entry, or the whole model's if `module` is NULL. */
static bool read_algorithm(const Json *entry, const char *module, Recipe *recipe, Error *error)
{
    for (size_t i = 0; i < COUNT_OF(ALGORITHMS); i++) {
        if (!says(entry, "quant_algo", ALGORITHMS[i].name)) {
            continue;
        }
        Format format = ALGORITHMS[i].format;
        int group = format_group(format);
        if (format != FORMAT_FP8 &&
            !json_read_int(entry, "group_size", group, group, &group, error)) {
            return error_set(error, ERROR_INVALID, "group_size must be %d for %s", group,
                             ALGORITHMS[i].name);
        }
        return check_encoding(entry, error) &&
               quantize(recipe, format, module ? MODULES_BELOW : MODULES_ALL, module, error);
    }
    return refuse_algorithm(text_of(entry, "quant_algo"), error);
}

static bool read_layers(const Json *settings, Recipe *recipe, Error *error)
{
    Json *modules = json_member(settings, "quantized_layers");
    if (!json_object_is_type(modules, json_type_object)) {
        return error_set(error, ERROR_INVALID, "mixed precision needs a quantized_layers object");
    }
    json_object_object_foreach(modules, module, entry)
    {
        if (!module_is_not_run(module) && !read_algorithm(entry, module, recipe, error)) {
            return error_prefix(error, "%s", module);
        }
    }
    return true;
}

static bool read_modelopt(const Json *settings, Recipe *recipe, Error *error)
{
    if (json_member(settings, "quantization")) {
        settings = json_member(settings, "quantization");
    }
    const char *algorithm = json_member(settings, "quantized_layers") ? "MIXED_PRECISION" : NULL;
    if (!json_read_string(settings, "quant_algo", &algorithm, error)) {
        return false;
    }
    if (!algorithm) {
        return true; /* at most the KV cache is quantized */
    }
    recipe->method = RECIPE_MODELOPT;
    bool is_mixed = strcasecmp(algorithm, "MIXED_PRECISION") == 0;
    const char *exclusions = json_member(settings, "ignore") ? "ignore" : "exclude_modules";
    return (is_mixed ? read_layers(settings, recipe, error)
                     : read_algorithm(settings, NULL, recipe, error)) &&
           read_list(settings, exclusions, add_pattern, &recipe->excluded, error);
}

/* ---- compressed-tensors ---- */

static bool add_target(ModuleSet *set, const char *text, Error *error)
{
    if (strncmp(text, "re:", strlen("re:")) == 0) {
        return module_set_add(set, MODULES_REGEX, text + strlen("re:"), error);
    }
    return module_set_add(set, strcmp(text, "Linear") == 0 ? MODULES_ALL : MODULES_NAME, text,
                          error);
}

/* A target may be a regex, so this goes by the words in it. */
static bool targets_what_we_run(const Json *group)
{
    const Json *targets = json_member(group, "targets");
    if (!json_object_is_type(targets, json_type_array)) {
        return true;
    }
    for (size_t i = 0; i < json_object_array_length(targets); i++) {
        const char *text = json_object_get_string(json_object_array_get_idx(targets, i));
        if (!text ||
            !(strstr(text, "mtp") || strstr(text, "visual") || strstr(text, "ngram_embedding"))) {
            return true;
        }
    }
    return false;
}

static bool read_weights_format(const Json *weights, Format *format, Error *error)
{
    int bits = 8;
    int size = 0;
    if (!json_read_int(weights, "num_bits", 1, 64, &bits, error) ||
        !json_read_int(weights, "group_size", -1, INT32_MAX, &size, error)) {
        return false;
    }
    bool is_float = says(weights, "type", "float");
    if (!is_float || (bits != 4 && bits != 8)) {
        return error_set(error, ERROR_INVALID, "its weights are %s%d, " UNSUPPORTED_FORMAT_ADVICE,
                         is_float ? "FP" : "INT", bits);
    }
    if (bits == 8 && size <= 0) {
        *format = FORMAT_FP8;
        return check_block(weights, "block_structure", error);
    }
    Format fp4 = size == format_group(FORMAT_MXFP4) ? FORMAT_MXFP4 : FORMAT_NVFP4;
    *format = bits == 8 ? FORMAT_MXFP8 : fp4;
    return size == format_group(*format) ||
           error_set(error, ERROR_INVALID,
                     "its weights are FP%d with group_size %d, " UNSUPPORTED_FORMAT_ADVICE, bits,
                     size);
}

static bool read_group(const Json *group, Recipe *recipe, Error *error)
{
    const Json *weights = json_member(group, "weights");
    if (!weights) {
        return true; /* it is for activations or the KV cache */
    }
    recipe->method = RECIPE_COMPRESSED_TENSORS;
    if (!targets_what_we_run(group)) {
        return true;
    }
    Format format = FORMAT_FP8;
    if (!read_weights_format(weights, &format, error)) {
        return false;
    }
    recipe->quantized = true;
    return read_list(group, "targets", add_target, &recipe->in_format[format], error);
}

static bool is_filled(const Json *object)
{
    return json_object_is_type(object, json_type_object) && json_object_object_length(object) > 0;
}

static bool read_compressed_tensors(const Json *settings, Recipe *recipe, Error *error)
{
    const Json *sparsity = json_member(settings, "sparsity_config");
    if (is_filled(sparsity) && !says(sparsity, "format", "dense")) {
        return error_set(error, ERROR_INVALID,
                         "sparsity_config stores the weights as \"%s\", " UNSUPPORTED_FORMAT_ADVICE,
                         text_of(sparsity, "format"));
    }
    if (is_filled(json_member(settings, "transform_config"))) {
        return error_set(error, ERROR_INVALID,
                         "transform_config rotates the weights, " UNSUPPORTED_FORMAT_ADVICE);
    }
    Json *groups = json_member(settings, "config_groups");
    if (!json_object_is_type(groups, json_type_object)) {
        return !groups || error_set(error, ERROR_INVALID, "config_groups must be an object");
    }
    json_object_object_foreach(groups, name, group)
    {
        if (!read_group(group, recipe, error)) {
            return error_prefix(error, "compressed-tensors group %s", name);
        }
    }
    return read_list(settings, "ignore", add_target, &recipe->excluded, error);
}

/* ---- Block FP8, and MXFP4 experts ---- */

static bool read_exclusions(const Json *settings, Recipe *recipe, Error *error)
{
    return read_list(settings, "modules_to_not_convert", add_pattern, &recipe->excluded, error) &&
           read_list(settings, "ignored_layers", add_pattern, &recipe->excluded, error);
}

/* The head is spared, whether or not the config says so. */
static bool read_fp8(const Json *settings, Recipe *recipe, Error *error)
{
    recipe->method = RECIPE_FP8;
    return check_block(settings, "weight_block_size", error) &&
           quantize(recipe, FORMAT_FP8, MODULES_ALL, NULL, error) &&
           add_pattern(&recipe->excluded, "lm_head", error) &&
           read_exclusions(settings, recipe, error);
}

/* Beside them DeepSeek and MiMo have block FP8, in modules that only the tensors tell. */
static bool read_mxfp4_experts(const Json *settings, Recipe *recipe, Error *error)
{
    recipe->method = RECIPE_MXFP4_EXPERTS;
    /* ModelOpt adds this to the settings that it found, when it converts the experts. */
    Format format = says(settings, "moe_quant_algo", "NVFP4") ? FORMAT_NVFP4 : FORMAT_MXFP4;
    return check_block(settings, "weight_block_size", error) &&
           quantize(recipe, format, MODULES_PATTERN, "experts", error) &&
           read_exclusions(settings, recipe, error);
}

static bool has_mxfp4_experts(const Json *settings, const Json *config)
{
    return says(settings, "store_dtype", "mxfp4") || says(settings, "expert_dtype", "fp4") ||
           says(config, "expert_dtype", "fp4");
}

/* ---- Any method ---- */

Json *recipe_settings(const Json *config)
{
    Json *settings = json_member(config, "quantization_config");
    return settings ? settings
                    : json_member(json_member(config, "text_config"), "quantization_config");
}

Json *recipe_original_settings(const Json *settings)
{
    bool is_nvfp4 = says(settings, "quant_method", "nvfp4_csf");
    const Json *nested = is_nvfp4 ? json_member(settings, "source_quantization_config") : NULL;
    Json *original = NULL;
    json_object_deep_copy((Json *)(nested ? nested : settings), &original, NULL);
    if (nested || (!is_nvfp4 && !says(settings, "quant_method", "mxfp4_csf"))) {
        return original;
    }
    /* The other keys tell which method was replaced. */
    const char *method = "mxfp4";
    if (is_nvfp4 || json_member(original, "quant_algo")) {
        method = "modelopt";
    } else if (json_member(original, "config_groups")) {
        method = "compressed-tensors";
    } else if (has_mxfp4_experts(original, NULL)) {
        method = "fp8";
    }
    json_object_object_add(original, "quant_method", json_object_new_string(method));
    json_object_object_del(original, "checkpoint_root");
    json_object_object_del(original, "format_version");
    return original;
}

static bool read_settings(const Json *settings, const Json *config, Recipe *recipe, Error *error)
{
    if (!json_object_is_type(settings, json_type_object)) {
        return error_set(error, ERROR_INVALID, "it must be an object");
    }
    const char *method = "modelopt";
    if (!json_read_string(settings, "quant_method", &method, error) ||
        !check_encoding(settings, error)) {
        return false;
    }
    recipe->says_csf = json_member(settings, "weight_scale_encoding") != NULL;
    if (strncasecmp(method, "modelopt", strlen("modelopt")) == 0) {
        return read_modelopt(settings, recipe, error);
    }
    if (strcasecmp(method, "compressed-tensors") == 0) {
        return read_compressed_tensors(settings, recipe, error);
    }
    if (strcasecmp(method, "mxfp4") == 0 ||
        (strcasecmp(method, "fp8") == 0 && has_mxfp4_experts(settings, config))) {
        return read_mxfp4_experts(settings, recipe, error);
    }
    if (strcasecmp(method, "fp8") == 0) {
        return read_fp8(settings, recipe, error);
    }
    return error_set(error, ERROR_INVALID, "quant_method is \"%s\", " UNSUPPORTED_FORMAT_ADVICE,
                     method);
}

static bool read_separate_file(const char *folder, Recipe *recipe, Error *error)
{
    Json *file = NULL;
    bool ok = json_read_optional(folder, RECIPE_FILE_NAME, &file, error) &&
              (!file || read_settings(file, NULL, recipe, error) ||
               error_prefix(error, "%s/" RECIPE_FILE_NAME, folder));
    json_object_put(file);
    return ok;
}

bool recipe_read(const char *folder, const Json *config, Recipe *recipe, Error *error)
{
    *recipe = (Recipe){0};
    const Json *stored = recipe_settings(config);
    Json *settings = stored ? recipe_original_settings(stored) : NULL;
    bool ok = !settings || read_settings(settings, config, recipe, error) ||
              error_prefix(error, "%s/config.json: quantization_config", folder);
    json_object_put(settings);
    if (ok && !recipe_exists(recipe)) {
        ok = read_separate_file(folder, recipe, error);
    }
    if (!ok) {
        recipe_free(recipe);
    }
    return ok;
}

bool recipe_exists(const Recipe *recipe)
{
    return recipe->method != RECIPE_NONE;
}

bool recipe_uses(const Recipe *recipe, Format format)
{
    return recipe->in_format[format].count > 0 || recipe->in_format[format].names;
}

Format recipe_format(const Recipe *recipe, const char *module, Format unquantized)
{
    Format found = unquantized;
    ModulesKind strongest = MODULES_NONE;
    for (Format format = 0; format < FORMAT_COUNT; format++) {
        ModulesKind kind = module_set_find(&recipe->in_format[format], module);
        if (kind > strongest) {
            found = format;
            strongest = kind;
        }
    }
    return strongest && module_set_find(&recipe->excluded, module) ? unquantized : found;
}

void recipe_free(Recipe *recipe)
{
    for (Format format = 0; format < FORMAT_COUNT; format++) {
        module_set_free(&recipe->in_format[format]);
    }
    module_set_free(&recipe->excluded);
    *recipe = (Recipe){0};
}
