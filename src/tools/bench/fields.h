/* What the benchmarks' reports are written with. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"
#include "base/version.h"
#include "tools/bench/target.h"

static inline void put_number(Json *object, const char *key, double value)
{
    json_object_object_add(object, key, json_object_new_double(value));
}

static inline void put_count(Json *object, const char *key, int64_t value)
{
    json_object_object_add(object, key, json_object_new_int64(value));
}

static inline void put_text(Json *object, const char *key, const char *value)
{
    json_object_object_add(object, key, json_object_new_string(value));
}

static inline void put_flag(Json *object, const char *key, bool value)
{
    json_object_object_add(object, key, json_object_new_boolean(value));
}

/* The first lines of a table, for a server. */
static inline void write_server(const Target *target, int label_width, Buffer *text)
{
    buffer_printf(text, "%-*s%s\n", label_width, "model", target->model);
    buffer_printf(text, "%-*s%s\n", label_width, "server", target->url);
    buffer_printf(text, "%-*s%s\n", label_width, "prompts", target->prompt_form);
}

/* An object that says what was measured. */
static inline Json *start_report(const Target *target)
{
    Json *object = json_object_new_object();
    put_text(object, "version", version_string());
    put_text(object, "model", target->model);
    if (target->runtime) {
        put_text(object, "device", target->runtime->device->name);
        if (target->runtime->replica_count > 1) {
            put_count(object, "engines", target->runtime->replica_count);
        }
        put_flag(object, "dummy_weights", target->dummy);
    } else {
        put_text(object, "url", target->url);
        put_text(object, "prompts", target->prompt_form);
    }
    return object;
}

/* Releases the object. */
static inline void finish_report(Json *object, Buffer *text)
{
    int style = JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE;
    buffer_printf(text, "%s\n", json_object_to_json_string_ext(object, style));
    json_object_put(object);
}
