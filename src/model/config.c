#include "model/config.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/buffer.h"

Json *config_parse(const char *text, Error *error)
{
    Json *json = json_parse(text, strlen(text), error);
    if (json && !json_object_is_type(json, json_type_object)) {
        error_set(error, ERROR_INVALID, "it must be a JSON object");
        json_object_put(json);
        return NULL;
    }
    return json;
}

Config config_begin(const Json *json, Error *error)
{
    error->kind = ERROR_NONE;
    return (Config){.json = json, .error = error};
}

bool config_failed(const Config *config)
{
    return config->error->kind != ERROR_NONE;
}

void config_refuse(const Config *config, const char *format, ...)
{
    if (config_failed(config)) {
        return;
    }
    char message[sizeof config->error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    error_set(config->error, ERROR_INVALID, "%s", message);
}

bool config_has(const Config *config, const char *key)
{
    return json_member(config->json, key) != NULL;
}

bool config_is_null(const Config *config, const char *key)
{
    return json_object_object_get_ex(config->json, key, NULL) && !config_has(config, key);
}

bool config_bool(const Config *config, const char *key, bool fallback)
{
    Error error;
    if (!json_read_bool(config->json, key, &fallback, &error)) {
        config_refuse(config, "%s", error.message);
    }
    return fallback;
}

int config_int(const Config *config, const char *key, int fallback, int min, int max)
{
    Error error;
    if (!json_read_int(config->json, key, min, max, &fallback, &error)) {
        config_refuse(config, "%s", error.message);
    }
    return fallback;
}

float config_float(const Config *config, const char *key, float fallback, double min, double max)
{
    Error error;
    if (!json_read_float(config->json, key, min, max, &fallback, &error)) {
        config_refuse(config, "%s", error.message);
    }
    return fallback;
}

const char *config_string(const Config *config, const char *key, const char *fallback)
{
    Error error;
    if (!json_read_string(config->json, key, &fallback, &error)) {
        config_refuse(config, "%s", error.message);
    }
    return fallback;
}

int config_multiple(const Config *config, const char *key, int fallback, int unit, int max)
{
    int size = config_int(config, key, fallback, 1, max);
    if (size % unit != 0) {
        config_refuse(config, "%s is %d, but the kernels need a multiple of %d", key, size, unit);
        return fallback;
    }
    return size;
}

int config_width(const Config *config, const char *key, int fallback)
{
    return config_multiple(config, key, fallback, MATRIX_COLUMN_UNIT, CONFIG_MAX_WIDTH);
}

Config config_section(const Config *config, const char *key)
{
    const Json *section = json_member(config->json, key);
    if (section && !json_object_is_type(section, json_type_object)) {
        config_refuse(config, "%s must be an object", key);
        section = NULL;
    }
    return (Config){.json = section, .error = config->error};
}

size_t config_count(const Config *config, const char *key)
{
    const Json *list = json_member(config->json, key);
    if (json_object_is_type(list, json_type_array)) {
        return json_object_array_length(list);
    }
    return list ? 1 : 0;
}

static Json *element_at(const Config *config, const char *key, size_t index)
{
    Json *list = json_member(config->json, key);
    bool is_array = json_object_is_type(list, json_type_array);
    return is_array ? json_object_array_get_idx(list, index) : list;
}

int config_int_at(const Config *config, const char *key, size_t index)
{
    int64_t value = 0;
    if (!json_to_int64(element_at(config, key, index), &value) || value < INT_MIN ||
        value > INT_MAX) {
        config_refuse(config, "%s must hold whole numbers", key);
        return 0;
    }
    return (int)value;
}

const char *config_string_at(const Config *config, const char *key, size_t index)
{
    Json *element = element_at(config, key, index);
    if (!json_object_is_type(element, json_type_string)) {
        config_refuse(config, "%s must hold strings", key);
        return "";
    }
    return json_object_get_string(element);
}

static bool lists_layer(const Config *config, const char *key, int layer)
{
    size_t listed = config_count(config, key);
    if (listed <= (size_t)layer) {
        config_refuse(config, "%s lists %zu layers, but num_hidden_layers is more", key, listed);
    }
    return listed > (size_t)layer;
}

int config_layer_kind(const Config *config, const char *key, int layer, const char *const *names)
{
    if (!lists_layer(config, key, layer)) {
        return 0;
    }
    const char *name = config_string_at(config, key, layer);
    for (int kind = 0; names[kind]; kind++) {
        if (strcmp(names[kind], name) == 0) {
            return kind;
        }
    }
    Buffer known = {0};
    for (int kind = 0; names[kind]; kind++) {
        buffer_printf(&known, "%s%s", kind > 0 ? ", " : "", names[kind]);
    }
    config_refuse(config, "%s has \"%s\", but only these are supported: %s", key, name,
                  buffer_text(&known));
    buffer_free(&known);
    return 0;
}

int config_layer_number(const Config *config, const char *key, int layer)
{
    return lists_layer(config, key, layer) ? config_int_at(config, key, layer) : 0;
}

void config_require_int(const Config *config, const char *key, int supported)
{
    int value = config_int(config, key, supported, INT_MIN, INT_MAX);
    if (value != supported) {
        config_refuse(config, "%s is %d, but only %d is supported", key, value, supported);
    }
}

void config_require_bool(const Config *config, const char *key, bool supported)
{
    if (config_bool(config, key, supported) != supported) {
        config_refuse(config, "%s is %s, which is not supported", key,
                      supported ? "false" : "true");
    }
}

void config_require_string(const Config *config, const char *key, const char *supported)
{
    const char *value = config_string(config, key, supported);
    if (strcmp(value, supported) != 0) {
        config_refuse(config, "%s is \"%s\", but only %s is supported", key, value, supported);
    }
}
