#include "model/overrides.h"

#include <string.h>

#include "model/blocks/blocks.h"
#include "model/config.h"

static const char *const ROPE_SECTIONS[] = {"rope_scaling", "rope_parameters", NULL};

/* These belong to no one type of RoPE, and may stand inside its section or beside it. */
static const char *const ROPE_BASICS[] = {"rope_theta", "partial_rotary_factor", "mrope_section",
                                          "mrope_interleaved", NULL};

static const char *const OTHER_THETAS[] = {"swa_rope_theta", "compress_rope_theta", NULL};

/* A kind of layer for which transformers saves a section of its own, and where the maker's config
 * has the same settings. These are the RopeDefaults of MiMo and DeepSeek. */
typedef struct {
    const char *name;
    const char *theta_key;
    SharedScaling sharing;
} Kind;

static const Kind KINDS[] = {
    {"full_attention", "rope_theta", ROPE_SCALES},
    {"sliding_attention", "swa_rope_theta", ROPE_SCALES},
    {"main", "rope_theta", ROPE_IGNORES_SCALING},
    {"compress", "compress_rope_theta", ROPE_SCALES_FREQUENCIES},
    {0},
};

static bool is_among(const char *const *keys, const char *key)
{
    while (*keys && strcmp(*keys, key) != 0) {
        keys++;
    }
    return *keys != NULL;
}

static bool is_object(const Json *json)
{
    return json_object_is_type(json, json_type_object);
}

static void merge(Json *object, const char *key, Json *value)
{
    Json *old = json_member(object, key);
    if (!is_object(old) || !is_object(value)) {
        json_object_object_add(object, key, json_object_get(value));
        return;
    }
    json_object_object_foreach(value, inner_key, inner_value)
    {
        merge(old, inner_key, inner_value);
    }
}

/* The one that rope_read() reads. */
static const char *rope_section_of(const Json *config)
{
    const Json *scaling = json_member(config, "rope_scaling");
    bool is_in_use = is_object(scaling) && json_object_object_length(scaling) > 0;
    return is_in_use ? "rope_scaling" : "rope_parameters";
}

static bool sets_type(const Json *changes)
{
    return !changes || json_member(changes, "rope_type") || json_member(changes, "type");
}

/* A new type, or null for none, drops the settings of the old one, but not the base frequency. */
static Json *basics_of(const Json *section)
{
    Json *basics = json_object_new_object();
    for (const char *const *key = ROPE_BASICS; *key; key++) {
        Json *value = json_member(section, *key);
        if (value) {
            json_object_object_add(basics, *key, json_object_get(value));
        }
    }
    return basics;
}

static const Kind *find_kind(const char *name)
{
    const Kind *kind = KINDS;
    while (kind->name && strcmp(kind->name, name) != 0) {
        kind++;
    }
    return kind->name ? kind : NULL;
}

/* NULL unless the config has a section for this kind of layer. */
static Json *section_of_kind(const Json *config, const Kind *kind)
{
    Json *section = json_member(json_member(config, rope_section_of(config)), kind->name);
    return is_object(section) ? section : NULL;
}

static bool has_kinds(const Json *config)
{
    const Kind *kind = KINDS;
    while (kind->name && !section_of_kind(config, kind)) {
        kind++;
    }
    return kind->name != NULL;
}

/* For one of ROPE_BASICS or OTHER_THETAS. It goes wherever a family may look for it. */
static void change_basic(Json *config, const char *key, Json *value)
{
    Json *shared = json_member(config, rope_section_of(config));
    merge(config, key, value);
    if (json_member(shared, key)) {
        merge(shared, key, value);
    }
    for (const Kind *kind = KINDS; kind->name; kind++) {
        Json *section = section_of_kind(config, kind);
        if (section && strcmp(key, kind->theta_key) == 0) {
            merge(section, "rope_theta", value);
        } else if (section && strcmp(key, "partial_rotary_factor") == 0) {
            merge(section, key, value);
        }
    }
}

/* A kind's own section scales the softmax unless it says otherwise. */
static void keep_softmax(Json *section, const Json *changes)
{
    Json *type = json_member(section, "rope_type");
    const char *name = json_object_get_string(type ? type : json_member(section, "type"));
    Json *factor = json_member(changes, "attn_factor");
    if (name && strcmp(name, "yarn") == 0 && !json_member(changes, "attention_factor") &&
        (factor || sets_type(changes))) {
        json_object_object_add(section, "attention_factor",
                               factor ? json_object_get(factor) : json_object_new_int(1));
    }
}

/* Gives a kind's section what that kind would take of a scaling for all. */
static void share_scaling(Json *sections, const Kind *kind, Json *changes)
{
    if (sets_type(changes)) {
        json_object_object_add(sections, kind->name, basics_of(json_member(sections, kind->name)));
    }
    if (!changes || kind->sharing == ROPE_IGNORES_SCALING) {
        return;
    }
    Json *section = json_member(sections, kind->name);
    json_object_object_foreach(changes, key, value)
    {
        if (!find_kind(key) && !is_among(ROPE_BASICS, key)) {
            merge(section, key, value);
        }
    }
    if (kind->sharing == ROPE_SCALES_FREQUENCIES) {
        keep_softmax(section, changes);
    }
}

/* What `changes` says of one kind wins over what it says of all. */
static void change_kinds(Json *config, Json *changes)
{
    Json *sections = json_member(config, rope_section_of(config));
    for (const char *const *key = ROPE_BASICS; *key; key++) {
        if (json_member(changes, *key)) {
            change_basic(config, *key, json_member(changes, *key));
        }
    }
    for (const Kind *kind = KINDS; kind->name; kind++) {
        if (section_of_kind(config, kind)) {
            share_scaling(sections, kind, changes);
        }
        Json *own = NULL;
        if (json_object_object_get_ex(changes, kind->name, &own) && !own) {
            json_object_object_add(sections, kind->name, basics_of(section_of_kind(config, kind)));
        } else if (own) {
            merge(sections, kind->name, own);
        }
    }
}

static void change_rope(Json *config, Json *changes)
{
    if (has_kinds(config) && (!changes || is_object(changes))) {
        change_kinds(config, changes);
        return;
    }
    const char *section = rope_section_of(config);
    if (sets_type(changes)) {
        Json *basics = basics_of(json_member(config, section));
        json_object_object_del(config, "rope_scaling");
        section = "rope_parameters";
        json_object_object_add(config, section, basics);
    }
    if (changes) {
        merge(config, section, changes);
    }
    if (json_member(changes, "rope_theta")) { /* DeepSeek reads it only beside the section */
        merge(config, "rope_theta", json_member(changes, "rope_theta"));
    }
}

/* The language model's settings are under text_config in one export, and at the top in another. */
static void change(Json *whole, Json *level, const char *key, Json *value)
{
    Json *text = json_member(whole, "text_config");
    text = is_object(text) ? text : whole;
    if (strcmp(key, "text_config") == 0 && is_object(value)) {
        json_object_object_foreach(value, inner_key, inner_value)
        {
            change(whole, text, inner_key, inner_value);
        }
    } else if (is_among(ROPE_SECTIONS, key)) {
        change_rope(text, value);
    } else if (is_among(ROPE_BASICS, key) || is_among(OTHER_THETAS, key)) {
        change_basic(text, key, value);
    } else {
        merge(level, key, value);
        if (level != text && strcmp(key, "model_type") != 0) {
            merge(text, key, value);
        }
    }
}

bool overrides_apply(const char *text, Json *config, Error *error)
{
    Json *overrides = config_parse(text, error);
    if (!overrides) {
        return error_prefix(error, "--hf-overrides");
    }
    json_object_object_foreach(overrides, key, value)
    {
        change(config, config, key, value);
    }
    json_object_put(overrides);
    return true;
}
