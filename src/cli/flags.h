/* The tables of commands and flags. The parser, --help, --print-config, the man page and the
 * shells' completions are all made from them. */
#pragma once

#include "cli/options.h"
#include "cli/values.h"

enum {
    SERVE = 1 << 0,
    CHAT = 1 << 1,
    BENCH = 1 << 2,
    CHECK = 1 << 3,
    EVAL = 1 << 4,
    INSPECT = 1 << 5,
    CONVERT = 1 << 6,
    WITH_CACHE = SERVE | CHAT | BENCH,
    WITH_MODEL = WITH_CACHE | EVAL | INSPECT,
};

typedef struct {
    const char *name;
    unsigned bit;
    CommandFunction *run;
    const char *operand; /* what its one plain argument is called */
    size_t operand_field;
    const char *summary;
    size_t second_field; /* of a second plain argument, if it takes one */
} Command;

/* Why something that vLLM takes is not done here. A refusal's reason names the way out. */
typedef struct {
    bool refuses; /* as ignoring it would mislead; otherwise it gets a notice */
    const char *reason;
} Excuse;

typedef struct {
    const char *name;
    /* NULL for a switch, which sets a bool. "X..." takes several values, and "JSON" an object,
     * whole or key by key. Shells complete "FILE", "DIR" and "MODEL". */
    const char *operand;
    const char *help;
    uint64_t commands; /* their bits */
    size_t field;
    Value value;
    const char *fallback; /* the default, as a user would type it */
    const char *alias;
    const char *opposite;    /* of a switch: its "no-" twin, where that is worth listing */
    const char *variable;    /* of the environment, which stands in for it */
    bool takes_array;        /* its several values may come as one JSON array */
    bool is_secret;          /* its value is never shown */
    bool is_never_shortened; /* which leaves its beginnings to another flag */

    /* For vLLM's flags that have no field here. */
    const Excuse *excuse;
    const char *met; /* the values that ask for what happens anyway, as "1|auto" or "true" */
} Flag;

/* Values that vLLM takes for a flag that we have too. They leave it at its default. */
typedef struct {
    const char *flag;
    const char *values;   /* as "one|two" */
    const Excuse *excuse; /* NULL if the default is what they ask for */
} VllmValues;

/* Each ends with a row of zeros. */
extern const Command COMMANDS[];
extern const Flag FLAGS[];
extern const Flag VLLM_FLAGS[]; /* all for serve */
extern const VllmValues VLLM_VALUES[];

/* What holds for the values of all flags, in lines. */
extern const char VALUE_NOTES[];

bool flag_takes_several(const Flag *flag);
bool flag_operand_is(const Flag *flag, const char *operand);
