/* The command line. A flag that was not given holds the default that flags.c sets, or else zero.
 *
 *     flags, vllm_flags    the tables: our flags, and those of vLLM's that have no meaning here
 *     spelling             from a name as it was typed to its row, or to a suggestion
 *     given                what the environment, config_file and the command line say of each row
 *     options, values      from that to the fields below
 *     media_flags          what counts here of vLLM's two objects of settings for images
 *     help, manual/        the tables as --help, --print-config, a man page and completions */
#pragma once

#include "base/arena.h"
#include "engine/runtime.h"
#include "tools/bench/agents.h"

enum {
    EXIT_USAGE = 2, /* the command line is wrong; EXIT_FAILURE is for all that fails later */
    OPTIONS_MAX_LIST = 64,
};

typedef struct {
    const char *items[OPTIONS_MAX_LIST];
    size_t count;
} TextList;

typedef struct {
    int items[OPTIONS_MAX_LIST];
    size_t count;
} NumberList;

typedef struct {
    bool given;
    uint64_t value;
} Seed;

typedef struct {
    const char *host;
    int port; /* 0 picks a free one */
    TextList api_keys;
    TextList model_names;
    double shutdown_timeout;
    bool force_usage;
    bool echo_request_ids;
    TextList origins;
    TextList methods;
    TextList headers;
    bool allow_credentials;
    TextList media_hosts;
    bool drops_media;
    const char *media_limits; /* as given, or NULL */
    int max_images;           /* from that; negative if it names none */
} ServeFlags;

typedef struct {
    const char *prompt; /* NULL asks for a conversation */
    const char *system; /* or NULL */
    double temperature; /* negative if not given */
    int max_tokens;     /* 0 if not given */
    Seed seed;
    TextList images; /* files, for the first message */
} ChatFlags;

typedef struct {
    NumberList concurrency; /* empty for "none" */
    NumberList prefill;     /* empty for "none" */
    int context;
    int decode_tokens;
    int repeats;
    AgentsPlan agents; /* in place of all that, if it has any */
    NumberList needle; /* likewise */
    const char *url;   /* of a server to measure, in place of an engine of our own; or NULL */
    TextList api_keys; /* of that server */
} BenchFlags;

typedef struct {
    const char *text; /* a file */
    int window;
    int max_tokens; /* 0 if not given */
    const char *reference;
    const char *reference_quantization;
    const char *reference_dtype;
    const char *reference_prefill_activations;
} EvalFlags;

typedef struct {
    const char *target; /* a folder; the source is runtime.model */
    bool csf;
    bool no_csf;
} ConvertFlags;

typedef struct Options Options;

/* Returns the program's exit status. */
typedef int CommandFunction(const Options *options);

struct Options {
    CommandFunction *run;
    RuntimeOptions runtime; /* ready for runtime_open(), with the console's log */
    ServeFlags serve;
    ChatFlags chat;
    BenchFlags bench;
    EvalFlags eval;
    ConvertFlags convert;
    TextList module_formats;
    const char *processor_settings; /* --mm-processor-kwargs as given, or NULL */
    size_t device_memory;           /* inspect: 0 if not given */
    const char *op_filter;          /* check: only ops whose name holds this; or NULL */
    bool quick_check;
    bool json;
    const char *config_file;
    bool print_config;
    Arena texts; /* of all the strings above */
};

/* Sets `run` to NULL if it has answered --help, --version or --print-config itself, on stdout.
 * Notices go to `log`. Free the options even if it fails. */
bool options_parse(int count, char **arguments, Log log, Options *options, Error *error);

void options_free(Options *options);

/* One file each. They begin with SIGINT as the program found it. */
CommandFunction command_serve;
CommandFunction command_chat;
CommandFunction command_bench;
CommandFunction command_inspect;
CommandFunction command_eval;
CommandFunction command_convert;
CommandFunction command_check;
