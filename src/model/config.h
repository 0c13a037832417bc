/* Reads the settings of a config file, one line each.
 *
 * The first error sticks, and a setting that is at fault reads as its fallback. So a family reads
 * straight through, and whoever gave it the Config asks config_failed() once, at the end. */
#pragma once

#include "base/json.h"
#include "kernels/matrix.h"

enum {
    CONFIG_MAX_WIDTH = 1 << 19,
};

typedef struct {
    const Json *json;
    Error *error;
} Config;

/* Settings that were given as text, which must be a JSON object. */
Json *config_parse(const char *text, Error *error);

/* Clears the error. A `json` of NULL has no settings. */
Config config_begin(const Json *json, Error *error);

bool config_failed(const Config *config);

/* Does nothing after an earlier failure. The message should name the key. */
void config_refuse(const Config *config, const char *format, ...) PRINTF_LIKE(2);

/* Present, and not null. */
bool config_has(const Config *config, const char *key);

/* Present, and null. To transformers that is often not the same as absent. */
bool config_is_null(const Config *config, const char *key);

/* Each gives `fallback` for a setting that is absent or null. */
bool config_bool(const Config *config, const char *key, bool fallback);
int config_int(const Config *config, const char *key, int fallback, int min, int max);
float config_float(const Config *config, const char *key, float fallback, double min, double max);
const char *config_string(const Config *config, const char *key, const char *fallback);

/* A size that the kernels take in whole units. */
int config_multiple(const Config *config, const char *key, int fallback, int unit, int max);

/* A size that some matrix has as its columns. */
int config_width(const Config *config, const char *key, int fallback);

/* The settings nested under `key`, which share the error. Empty if there are none. */
Config config_section(const Config *config, const char *key);

/* Lists. One that is absent is empty, and a lone value is a list of one. */
size_t config_count(const Config *config, const char *key);
int config_int_at(const Config *config, const char *key, size_t index);
const char *config_string_at(const Config *config, const char *key, size_t index);

/* Which of `names` a list of strings gives this layer. They end at a NULL. */
int config_layer_kind(const Config *config, const char *key, int layer, const char *const *names);

/* Likewise for a list of numbers. */
int config_layer_number(const Config *config, const char *key, int layer);

/* Each refuses any value but the one that is supported. An absent setting has that value. */
void config_require_int(const Config *config, const char *key, int supported);
void config_require_bool(const Config *config, const char *key, bool supported);
void config_require_string(const Config *config, const char *key, const char *supported);
