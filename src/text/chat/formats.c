#include "text/chat/formats.h"

#include <string.h>

#include "text/chat/harmony.h"

#define HARMONY_CALL_NAME "openai"
#define HARMONY_THINK_NAME "openai_gptoss"

#define NO_BLOCK .block_open = "", .block_close = ""
#define NO_PARAMETERS \
    .key_open = "", .string_open = "", .json_open = "", .untyped_open = "", .value_close = ""
#define VALUES_OPEN(text) .string_open = (text), .json_open = (text), .untyped_open = (text)

#define DSML(format_names, block, space, sign)                                                    \
    {                                                                                             \
        .names = (format_names), .syntax = ARGUMENTS_TAGGED, .after_content = "\n\n",             \
        .block_open = "<｜DSML｜" block ">\n", .between_calls = "\n",                             \
        .block_close = "\n</｜DSML｜" block ">", .call_open = "<｜DSML｜" space "invoke name=\"", \
        .name_close = "\">\n", .call_close = "</｜DSML｜" space "invoke>",                        \
        .key_open = "<｜DSML｜" space "parameter name=\"", .string_open = "\" string=\"true\">",  \
        .json_open = "\" string=\"false\">", .untyped_open = "\">",                               \
        .value_close = "</｜DSML｜" space "parameter>\n", .prelude = "",                          \
        .signs = {"｜DSML｜", (sign)},                                                            \
    }

/* Where several fit a name or a template, the sample decides; failing that, the last that lists the
 * name first, or the first whose signs are there. */
const CallFormat CALL_FORMATS[] = {
    {
        .names = " " HARMONY_CALL_NAME " ",
        .syntax = ARGUMENTS_JSON,
        .after_content = HARMONY_END HARMONY_START HARMONY_ROLE,
        NO_BLOCK,
        .between_calls = HARMONY_START HARMONY_ROLE,
        .call_open = HARMONY_CHANNEL HARMONY_COMMENTARY " " HARMONY_RECIPIENT HARMONY_FUNCTIONS,
        .name_close = " " HARMONY_CONSTRAIN "json" HARMONY_MESSAGE,
        .call_close = HARMONY_CALL,
        NO_PARAMETERS,
        .prelude = "",
        .signs = {HARMONY_CHANNEL, HARMONY_MESSAGE},
        .is_harmony = true,
    },
    {
        .names = " qwen3_coder qwen3_xml mimo ",
        .syntax = ARGUMENTS_TAGGED,
        .after_content = "\n\n",
        NO_BLOCK,
        .between_calls = "\n",
        .call_open = "<tool_call>\n<function=",
        .name_close = ">\n",
        .call_close = "</function>\n</tool_call>",
        .key_open = "<parameter=",
        VALUES_OPEN(">\n"),
        .value_close = "\n</parameter>\n",
        .prelude = "",
        .signs = {"<tool_call>", "<parameter="},
    },
    {
        /* MiMo before V2.6: Qwen's lines between the tags, but none round a value. */
        .names = " mimo qwen3_coder qwen3_xml ",
        .syntax = ARGUMENTS_TAGGED,
        .after_content = "",
        NO_BLOCK,
        .between_calls = "",
        .call_open = "<tool_call>\n<function=",
        .name_close = ">\n",
        .call_close = "</function>\n</tool_call>",
        .key_open = "<parameter=",
        VALUES_OPEN(">"),
        .value_close = "</parameter>\n",
        .prelude = "",
    },
    {
        .names = " mimo qwen3_coder qwen3_xml ",
        .syntax = ARGUMENTS_TAGGED,
        .after_content = "",
        NO_BLOCK,
        .between_calls = "",
        .call_open = "<tool_call><function=",
        .name_close = ">",
        .call_close = "</function></tool_call>",
        .key_open = "<parameter=",
        VALUES_OPEN(">"),
        .value_close = "</parameter>",
        .prelude = "",
    },
    {
        .names = " glm47 glm45 ",
        .syntax = ARGUMENTS_TAGGED,
        .after_content = "",
        NO_BLOCK,
        .between_calls = "",
        .call_open = "<tool_call>",
        .name_close = "",
        .call_close = "</tool_call>",
        .key_open = "<arg_key>",
        VALUES_OPEN("</arg_key><arg_value>"),
        .value_close = "</arg_value>",
        .prelude = "",
        .signs = {"<tool_call>", "<arg_key>"},
    },
    {
        .names = " glm45 glm47 ",
        .syntax = ARGUMENTS_TAGGED,
        .after_content = "\n",
        NO_BLOCK,
        .between_calls = "\n",
        .call_open = "<tool_call>",
        .name_close = "\n",
        .call_close = "</tool_call>",
        .key_open = "<arg_key>",
        VALUES_OPEN("</arg_key>\n<arg_value>"),
        .value_close = "</arg_value>\n",
        .prelude = "",
    },
    DSML(" deepseek_v32 ", "function_calls", "", "function_calls>"),
    DSML(" deepseek_v4 ", "tool_calls", "", "tool_calls>"),
    DSML(" deepseek_v41 ", " calls", " ", " calls>"),
    {
        .names = " hermes ",
        .syntax = ARGUMENTS_JSON,
        .after_content = "\n",
        NO_BLOCK,
        .between_calls = "\n",
        .call_open = "<tool_call>\n{\"name\": \"",
        .name_close = "\", \"arguments\": ",
        .call_close = "}\n</tool_call>",
        NO_PARAMETERS,
        .prelude = "",
        .signs = {"<tool_call>", "</tool_call>"},
    },
    {
        .names = " llama3_json llama4_json ",
        .syntax = ARGUMENTS_JSON,
        .after_content = "",
        NO_BLOCK,
        .between_calls = "; ",
        .call_open = "{\"name\": \"",
        .name_close = "\", \"parameters\": ",
        .call_close = "}",
        NO_PARAMETERS,
        .prelude = "<|python_tag|>",
    },
};

const size_t CALL_FORMAT_COUNT = COUNT_OF(CALL_FORMATS);

static const ThinkTags TIGHT_TAGS = {"<think>", "</think>", ""};
static const ThinkTags SPACED_TAGS = {"<think>", "</think>", "\n\n"};
const ThinkTags HARMONY_TAGS = {HARMONY_CHANNEL HARMONY_ANALYSIS HARMONY_MESSAGE,
                                HARMONY_END HARMONY_START HARMONY_ROLE, ""};
static const char THINK_NAMES[] = " qwen3 mimo glm45 glm47 deepseek_r1 deepseek_v3 deepseek_v4 "
                                  "deepseek_v41 kimi_k2 " HARMONY_THINK_NAME " ";

/* Where the name is in a list of names between spaces, or NULL. */
static const char *find_name(const char *names, const char *name)
{
    Buffer spaced = {0};
    buffer_printf(&spaced, " %s ", name);
    const char *found = strstr(names, spaced.data);
    buffer_free(&spaced);
    return found;
}

static bool fits_sample(const CallFormat *format, const char *sample)
{
    Buffer call = {0};
    buffer_printf(&call, "%s%s" SAMPLE_TOOL "%s", format->block_open, format->call_open,
                  format->name_close);
    if (format->syntax == ARGUMENTS_JSON) {
        buffer_append_text(&call, "{\"" SAMPLE_KEY "\": \"" SAMPLE_VALUE "\"}");
    } else {
        buffer_printf(&call, "%s" SAMPLE_KEY "%s" SAMPLE_VALUE "%s", format->key_open,
                      format->string_open, format->value_close);
    }
    buffer_printf(&call, "%s%s", format->call_close, format->block_close);
    bool fits = strstr(sample, call.data) != NULL;
    buffer_free(&call);
    return fits;
}

static bool has_signs(const CallFormat *format, const char *source)
{
    return format->signs[0] && strstr(source, format->signs[0]) && strstr(source, format->signs[1]);
}

static bool refuse_call_format(const char *name, Error *error)
{
    Buffer known = {0};
    for (size_t i = 0; i < CALL_FORMAT_COUNT; i++) {
        const char *first = CALL_FORMATS[i].names;
        if (i == 0 || strcmp(first, CALL_FORMATS[i - 1].names) != 0) {
            buffer_append(&known, first, 1 + strcspn(first + 1, " "));
        }
    }
    error_set(error, ERROR_INVALID,
              "--tool-call-parser %.40s is not supported; leave it out, or use one of:%s", name,
              known.data);
    buffer_free(&known);
    return false;
}

bool call_format_find(const TemplateEvidence *evidence, const char *name, const CallFormat **format,
                      Error *error)
{
    *format = NULL;
    for (const CallFormat *row = CALL_FORMATS; row < CALL_FORMATS + CALL_FORMAT_COUNT; row++) {
        const char *listed = name ? find_name(row->names, name) : NULL;
        if (name && !listed) {
            continue;
        }
        if (fits_sample(row, evidence->sample)) {
            *format = row;
            return true;
        }
        if (listed == row->names || (!*format && (listed || has_signs(row, evidence->source)))) {
            *format = row;
        }
    }
    return *format || !name || refuse_call_format(name, error);
}

bool think_tags_find(const TemplateEvidence *evidence, const char *name, const ThinkTags **tags,
                     Error *error)
{
    const char *source = evidence->source;
    *tags = NULL;
    if (name ? strcmp(name, "none") == 0 : !strstr(source, "think>")) {
        return true;
    }
    if (name && !find_name(THINK_NAMES, name)) {
        return error_set(error, ERROR_INVALID,
                         "--reasoning-parser %.40s is not supported; leave it out, or use one "
                         "of:%snone",
                         name, THINK_NAMES);
    }
    bool spaced = strstr(source, "</think>\\n\\n") || strstr(source, "</think>\n\n");
    *tags = spaced ? &SPACED_TAGS : &TIGHT_TAGS;
    if (name && strcmp(name, HARMONY_THINK_NAME) == 0) {
        *tags = &HARMONY_TAGS;
    }
    return true;
}

bool formats_find(const TemplateEvidence *evidence, const char *call_name, const char *think_name,
                  const CallFormat **format, const ThinkTags **tags, Error *error)
{
    if (!think_tags_find(evidence, think_name, tags, error)) {
        return false;
    }
    call_name = !call_name && tags_are_harmony(*tags) ? HARMONY_CALL_NAME : call_name;
    if (!call_format_find(evidence, call_name, format, error)) {
        return false;
    }
    bool is_harmony = *format && (*format)->is_harmony;
    if (is_harmony && !think_name) {
        *tags = &HARMONY_TAGS;
    }
    return is_harmony == tags_are_harmony(*tags) ||
           error_set(error, ERROR_INVALID,
                     "Harmony (gpt-oss) frames both calls and reasoning, so it needs "
                     "--tool-call-parser " HARMONY_CALL_NAME
                     " with --reasoning-parser " HARMONY_THINK_NAME "; or leave both out");
}
