/* Sets of modules, as quantization configs and flags name them. Modules are asked for by their
 * short names, such as "model.layers.0.mlp.up_proj"; entries may also use the names that they have
 * beside a vision tower. */
#pragma once

#include "base/json.h"

/* From the weakest claim on a module to the strongest. */
typedef enum {
    MODULES_NONE,
    MODULES_ALL,
    MODULES_PATTERN, /* see module_matches() */
    MODULES_REGEX,   /* it must match at the name's start */
    MODULES_BELOW,   /* a name, and the modules below it */
    MODULES_NAME,
} ModulesKind;

typedef struct ModuleEntry ModuleEntry;

/* A zeroed set is empty and ready to use. */
typedef struct {
    Json *names; /* the kinds of the entries that are names, for looking up */
    ModuleEntry *entries;
    size_t count;
    size_t capacity;
} ModuleSet;

/* Only a regular expression can fail. */
bool module_set_add(ModuleSet *set, ModulesKind kind, const char *text, Error *error);

/* The strongest kind of entry that covers the module. */
ModulesKind module_set_find(const ModuleSet *set, const char *name);

void module_set_free(ModuleSet *set);

/* A shell pattern may match any run of a module's dotted parts, but never half of a part:
 * "mlp.gate" covers "model.layers.0.mlp.gate" and spares "mlp.gate_proj". */
bool module_matches(const char *pattern, const char *module);

/* True for a module that no matrix kernel runs, so that a checkpoint may hold it in any format: an
 * n-gram table, a drafter's, or a vision tower's. */
bool module_is_not_run(const char *module);
