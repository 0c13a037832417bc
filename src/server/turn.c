#include "server/turn.h"

#include <string.h>

#include "base/memory.h"
#include "server/content.h"
#include "server/downloads.h"
#include "server/generation.h"
#include "server/openai/reading.h"
#include "server/roles.h"
#include "server/writer.h"
#include "text/chat/chat.h"

static const Unsupported UNSUPPORTED[] = {
    {"chat_template", NULL},
    {"documents", "[]"},
    {"add_special_tokens", "false"},
};

/* Templates know the switch by one of these names. */
static const char *const THINKING_VARIABLES[] = {"enable_thinking", "thinking"};

Turn turn_new(const Service *service, const Json *body, const char *messages_field,
              const char *limit_field)
{
    return (Turn){
        .service = service,
        .attachments = attachments_new(service, body, messages_field),
        .demands = NO_DEMANDS,
        .messages_field = messages_field,
        .limit_field = limit_field,
    };
}

void turn_free(Turn *turn)
{
    conversation_free(&turn->conversation);
    attachments_free(&turn->attachments);
}

/* What the request says under one name holds for the other too, or a default of the server's under
 * that one would win. */
static void set_thinking(Json *variables, Thinking thinking)
{
    for (size_t i = COUNT_OF(THINKING_VARIABLES); i > 0; i--) {
        Json *given = json_member(variables, THINKING_VARIABLES[i - 1]);
        if (json_object_is_type(given, json_type_boolean)) {
            thinking = json_object_get_boolean(given) ? THINKING_ON : THINKING_OFF;
        }
    }
    for (size_t i = 0; thinking != THINKING_UNSAID && i < COUNT_OF(THINKING_VARIABLES); i++) {
        if (!json_member(variables, THINKING_VARIABLES[i])) {
            json_object_object_add(variables, THINKING_VARIABLES[i],
                                   json_object_new_boolean(thinking == THINKING_ON));
        }
    }
}

/* As in vLLM, the effort is a template variable, and turns thinking on or off unless that is said.
 */
static bool read_variables(const Json *body, Turn *turn, Error *error)
{
    Json *given = NULL;
    if (!read_container(body, "chat_template_kwargs", json_type_object, &given, error) ||
        !json_read_string(body, "reasoning_effort", &turn->effort, error)) {
        return false;
    }
    Json *variables = given ? json_object_get(given) : json_object_new_object();
    turn->conversation.template_kwargs = variables;
    Thinking thinking = turn->thinking;
    if (turn->effort) {
        json_object_object_add(variables, "reasoning_effort", json_object_new_string(turn->effort));
    }
    if (turn->effort && thinking == THINKING_UNSAID) {
        thinking = strcmp(turn->effort, "none") == 0 ? THINKING_OFF : THINKING_ON;
    }
    set_thinking(variables, thinking);
    return true;
}

static bool read_ending(const Json *body, Conversation *conversation, Error *error)
{
    if (!json_read_bool(body, "continue_final_message", &conversation->continue_final_message,
                        error)) {
        return false;
    }
    conversation->add_generation_prompt = !conversation->continue_final_message;
    return json_read_bool(body, "add_generation_prompt", &conversation->add_generation_prompt,
                          error);
}

/* Errors from below name the fields of a completion or a chat. Returns false. */
static bool blame_own_field(const Turn *turn, Error *error)
{
    const Error cause = *error;
    const char *field = NULL;
    if (strcmp(cause.field, "prompt") == 0 || strcmp(cause.field, "messages") == 0 ||
        strcmp(cause.field, "images") == 0) {
        field = turn->messages_field;
    } else if (strcmp(cause.field, "max_tokens") == 0) {
        field = turn->limit_field;
    } else {
        return false;
    }
    /* The way out comes last, and names the field. */
    const char *way_out = strrchr(cause.message, ';');
    const char *name = way_out ? strstr(way_out, cause.field) : NULL;
    if (!name) {
        return error_field(error, field, "%s", cause.message);
    }
    return error_field(error, field, "%.*s%s%s", (int)(name - cause.message), cause.message, field,
                       name + strlen(cause.field));
}

bool turn_make_prompt(const Service *service, const Json *body, Turn *turn, const Job *job,
                      Prompt *prompt, Error *error)
{
    if (service->downloads && downloads_are_due(service->downloads)) {
        return error_set(error, ERROR_BUSY, "the remote images have yet to be fetched");
    }
    PromptOptions options = prompt_options(service, job);
    Conversation *conversation = &turn->conversation;
    bool ok = service_check_tokenizer(service, turn->messages_field, error) &&
              refuse_unsupported(body, UNSUPPORTED, COUNT_OF(UNSUPPORTED), error) &&
              read_ending(body, conversation, error) && read_variables(body, turn, error) &&
              conversation_fit_roles(service, conversation, error) &&
              chat_prompt(service->chat_template, &options, conversation, prompt, error);
    return ok || blame_own_field(turn, error);
}

static bool check_tool_choice(const Demands *demands, Error *error)
{
    bool possible = demands->tool_choice == TOOLS_NONE || demands->tool_choice == TOOLS_AUTO;
    for (size_t i = 0; demands->tools && i < json_object_array_length(demands->tools); i++) {
        Json *function = json_member(json_object_array_get_idx(demands->tools, i), "function");
        possible |=
            demands->tool_choice == TOOLS_REQUIRED ||
            (demands->tool_name && strcmp(demands->tool_name, member_text(function, "name")) == 0);
    }
    return possible ||
           error_field(error, "tool_choice", "tool_choice asks for a tool that is not in tools");
}

bool turn_make_job(const Service *service, const Json *body, Turn *turn, Job *job, Error *error)
{
    Demands *demands = &turn->demands;
    job->prompts = memory_new(1, sizeof *job->prompts);
    job->prompt_count = 1;
    demands->tools = turn->conversation.tools;
    if (!check_tool_choice(demands, error) || !demands_read_extensions(body, demands, error) ||
        !turn_make_prompt(service, body, turn, job, job->prompts, error)) {
        return false;
    }
    job->attachments = turn->attachments;
    turn->attachments = (Attachments){0};
    attachments_place(&job->attachments, job->prompts);
    if (turn->limit_gives_way) {
        int64_t room = service->rules->max_model_len - (int64_t)job->prompts->tokens.count;
        job->request.max_tokens = (int)MIN(job->request.max_tokens, MAX(room, 1));
    }
    if (!chat_template_think_tags(service->chat_template)) {
        demands->thinking_budget = NO_THINKING_BUDGET;
    }
    return (job_check(job, service->rules, error) || blame_own_field(turn, error)) &&
           job_parse_answers(service, demands, job, error) &&
           job_constrain(service, demands, job, error);
}

bool turn_count_tokens(const Service *service, const Json *body, Turn *turn, const char *object,
                       Buffer *json, Error *error)
{
    Prompt prompt = {0};
    bool ok = turn_make_prompt(service, body, turn, NULL, &prompt, error);
    if (ok) {
        write_object(json, NULL);
        if (object) {
            write_string(json, "object", object);
        }
        write_integer(json, "input_tokens", (int64_t)prompt.tokens.count);
        write_object_end(json);
    }
    prompt_free(&prompt);
    return ok;
}
