#include "weights/module_set.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fnmatch.h>
#include <pcre2.h>
#include <stdlib.h>

#include "base/memory.h"
#include "weights/checkpoint.h"

/* Far above what a name needs, so that a config's regex cannot stall a start. */
#define REGEX_LIMIT "(*LIMIT_MATCH=20000)"

struct ModuleEntry {
    ModulesKind kind;
    char *pattern;
    pcre2_code *regex;
};

/* For the caller to free. */
static char *with_prefix(const char *module, const char *from, const char *to)
{
    size_t length = strlen(from);
    return strncmp(module, from, length) == 0 ? string_format("%s%s", to, module + length)
                                              : string_copy(module);
}

static char *short_name(const char *module)
{
    return with_prefix(module, LANGUAGE_MODEL_PREFIX, MODEL_PREFIX);
}

bool module_matches(const char *pattern, const char *module)
{
    char *name = short_name(pattern);
    char *dotted_pattern = string_format("*.%s.*", name);
    char *dotted_module = string_format(".%s.", module);
    bool matches = fnmatch(dotted_pattern, dotted_module, 0) == 0;
    free(dotted_module);
    free(dotted_pattern);
    free(name);
    return matches;
}

bool module_is_not_run(const char *module)
{
    return module_matches("ngram_embedding", module) || module_matches("mtp", module) ||
           module_matches("visual", module);
}

static pcre2_code *compile(const char *text, Error *error)
{
    char *limited = string_format(REGEX_LIMIT "%s", text);
    int code;
    PCRE2_SIZE offset;
    pcre2_code *regex = pcre2_compile((PCRE2_SPTR)limited, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED,
                                      &code, &offset, NULL);
    free(limited);
    if (!regex) {
        error_set(error, ERROR_INVALID, "\"%.200s\" is not a regular expression", text);
    }
    return regex;
}

bool module_set_add(ModuleSet *set, ModulesKind kind, const char *text, Error *error)
{
    if (kind == MODULES_NAME || kind == MODULES_BELOW) {
        char *name = short_name(text);
        set->names = set->names ? set->names : json_object_new_object();
        json_object_object_add(set->names, name, json_object_new_int(kind));
        free(name);
        return true;
    }
    ModuleEntry entry = {.kind = kind};
    if (kind == MODULES_PATTERN) {
        entry.pattern = string_copy(text);
    } else if (kind == MODULES_REGEX) {
        entry.regex = compile(text, error);
        if (!entry.regex) {
            return false;
        }
    }
    set->entries = memory_grow(set->entries, &set->capacity, set->count + 1, sizeof *set->entries);
    set->entries[set->count++] = entry;
    return true;
}

static bool regex_matches(const pcre2_code *regex, const char *module)
{
    char *long_name = with_prefix(module, MODEL_PREFIX, LANGUAGE_MODEL_PREFIX);
    const char *names[] = {module, long_name};
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    bool matches = false;
    for (size_t i = 0; !matches && i < COUNT_OF(names); i++) {
        matches =
            pcre2_match(regex, (PCRE2_SPTR)names[i], PCRE2_ZERO_TERMINATED, 0, 0, match, NULL) >= 0;
    }
    pcre2_match_data_free(match);
    free(long_name);
    return matches;
}

static ModulesKind find_name(const Json *names, const char *module)
{
    ModulesKind found = json_object_get_int(json_member(names, module));
    char *above = string_copy(module);
    while (!found && strchr(above, '.')) {
        *strrchr(above, '.') = '\0';
        if (json_object_get_int(json_member(names, above)) == MODULES_BELOW) {
            found = MODULES_BELOW;
        }
    }
    free(above);
    return found;
}

ModulesKind module_set_find(const ModuleSet *set, const char *name)
{
    char *module = short_name(name);
    ModulesKind found = find_name(set->names, module);
    for (size_t i = 0; i < set->count; i++) {
        const ModuleEntry *entry = &set->entries[i];
        if (entry->kind > found && (!entry->pattern || module_matches(entry->pattern, module)) &&
            (!entry->regex || regex_matches(entry->regex, module))) {
            found = entry->kind;
        }
    }
    free(module);
    return found;
}

void module_set_free(ModuleSet *set)
{
    for (size_t i = 0; i < set->count; i++) {
        free(set->entries[i].pattern);
        pcre2_code_free(set->entries[i].regex);
    }
    free(set->entries);
    json_object_put(set->names);
    *set = (ModuleSet){0};
}
