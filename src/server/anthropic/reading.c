/* From the body of /v1/messages to a job. */
#include "server/anthropic/reading.h"

#include <limits.h>
#include <string.h>

#include "server/anthropic/anthropic.h"
#include "server/content.h"
#include "server/openai/reading.h"

static const Unsupported UNSUPPORTED[] = {
    {"mcp_servers", "[]"}, {"container", NULL}, {"compaction", NULL}, {"thread", NULL}, {"n", "1"},
};

static const struct {
    const char *type;
    ToolChoice choice;
} TOOL_CHOICES[] = {
    {"auto", TOOLS_AUTO},
    {"none", TOOLS_NONE},
    {"any", TOOLS_REQUIRED},
    {"tool", TOOLS_NAMED},
};

static bool read_tool(const Json *tool, Conversation *conversation, void *unused, Error *error)
{
    (void)unused;
    const char *type = "custom";
    const char *name = NULL;
    if (!json_read_string(tool, "type", &type, error)) {
        return false;
    }
    if (strcmp(type, "custom") != 0) {
        return error_set(error, ERROR_INVALID,
                         "a tool of type %.40s is not supported; send only tools that have an "
                         "input_schema",
                         type);
    }
    return read_name(tool, "name", &name, error) &&
           conversation_add_tool(conversation, name, tool, json_member(tool, "input_schema"),
                                 error);
}

static bool read_choice_of_tool(const Json *body, Demands *demands, Error *error)
{
    Json *choice = json_member(body, "tool_choice");
    const char *type = choice ? member_text(choice, "type") : "auto";
    for (size_t i = 0; i < COUNT_OF(TOOL_CHOICES); i++) {
        if (strcmp(type, TOOL_CHOICES[i].type) == 0) {
            demands->tool_choice = TOOL_CHOICES[i].choice;
            bool ok = json_read_bool(choice, "disable_parallel_tool_use",
                                     &demands->one_call_at_most, error) &&
                      (demands->tool_choice != TOOLS_NAMED ||
                       read_name(choice, "name", &demands->tool_name, error));
            return ok || error_prefix(error, "tool_choice");
        }
    }
    return error_field(error, "tool_choice", "tool_choice.type must be auto, any, tool or none");
}

static bool read_thinking(const Json *body, Turn *turn, Error *error)
{
    Json *thinking = json_member(body, "thinking");
    const char *type = member_text(thinking, "type");
    if (strcmp(type, "disabled") == 0) {
        turn->thinking = THINKING_OFF;
    } else if (strcmp(type, "enabled") == 0 || strcmp(type, "adaptive") == 0) {
        turn->thinking = THINKING_ON;
        return json_read_int(thinking, "budget_tokens", 0, INT_MAX, &turn->demands.thinking_budget,
                             error);
    } else if (thinking) {
        return error_field(error, "thinking",
                           "thinking.type must be enabled, adaptive or disabled");
    }
    return true;
}

/* output_format is the older place of output_config.format. */
static bool read_output_config(const Json *body, Turn *turn, Error *error)
{
    Json *config = NULL;
    if (!read_container(body, "output_config", json_type_object, &config, error) ||
        !json_read_string(config, "effort", &turn->effort, error)) {
        return false;
    }
    const char *field = "output_config.format";
    Json *format = json_member(config, "format");
    if (!format) {
        field = "output_format";
        format = json_member(body, field);
    }
    if (!format) {
        return true;
    }
    turn->demands.output = OUTPUT_JSON_SCHEMA;
    turn->demands.source = json_member(format, "schema");
    turn->demands.output_field = field;
    return (strcmp(member_text(format, "type"), "json_schema") == 0 && turn->demands.source) ||
           error_field(error, field, "%s must have the type json_schema, and a schema", field);
}

static bool read_turn(const Json *body, Turn *turn, Error *error)
{
    return refuse_unsupported(body, UNSUPPORTED, COUNT_OF(UNSUPPORTED), error) &&
           anthropic_read_messages(body, turn, error) &&
           conversation_read_tools(&turn->conversation, body, read_tool, NULL, error) &&
           read_choice_of_tool(body, &turn->demands, error) && read_thinking(body, turn, error) &&
           read_output_config(body, turn, error);
}

/* Claude Code knows by these words that it should compact a chat. Returns false. */
static bool reword_overflow(const Service *service, const Job *job, Error *error)
{
    size_t length = job->prompt_count > 0 ? job->prompts->tokens.count : 0;
    size_t most = (size_t)service->rules->max_model_len - 1;
    if (length > most) {
        return error_field(error, "messages", "prompt is too long: %zu tokens > %zu maximum",
                           length, most);
    }
    return strstr(error->message, "maximum context length") &&
           error_prefix(error, "prompt is too long");
}

bool anthropic_read_job(const Service *service, const Json *body, Job *job, Error *error)
{
    Turn turn = turn_new(service, body, "messages", "max_tokens");
    turn.limit_gives_way = json_member(body, "max_tokens") != NULL;
    job->carry_reasoning =
        strcmp(member_text(json_member(body, "thinking"), "display"), "omitted") == 0;
    bool ok =
        read_turn(body, &turn, error) && read_settings(service, body, job, error) &&
        read_stop_strings(service, body, "stop_sequences", job, error) &&
        json_read_int(body, "max_tokens", 1, INT_MAX, &job->request.max_tokens, error) &&
        (turn_make_job(service, body, &turn, job, error) || reword_overflow(service, job, error));
    turn_free(&turn);
    return ok;
}

bool anthropic_count_tokens(const Service *service, const Json *body, Buffer *json, Error *error)
{
    Turn turn = turn_new(service, body, "messages", "max_tokens");
    bool ok =
        read_turn(body, &turn, error) && turn_count_tokens(service, body, &turn, NULL, json, error);
    turn_free(&turn);
    return ok;
}
