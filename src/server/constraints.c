/* From a request's demands to the grammar of its whole answer: its reasoning, which is free, and
 * then its calls or its content. */
#include "server/constraints.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "server/body.h"
#include "text/chat/call_grammar.h"
#include "text/chat/harmony.h"
#include "text/chat/harmony_grammar.h"

/* All that a grammar depends on. */
typedef struct {
    const Demands *demands;
    const Tokenizer *tokenizer;
    const CallFormat *format; /* NULL if the answer holds no call */
    const ThinkTags *tags;
    ReasoningState reasoning;
} Recipe;

static bool forces_call(const Demands *demands)
{
    return demands->tool_choice == TOOLS_REQUIRED || demands->tool_choice == TOOLS_NAMED;
}

/* The model is free to call or not, but a call of a strict tool must fit its schema. */
static bool only_guards_calls(const Demands *demands)
{
    return demands->tool_choice == TOOLS_AUTO && demands->output == OUTPUT_FREE &&
           tools_have_strict(demands->tools);
}

static const char *blamed_field(const Demands *demands)
{
    return forces_call(demands) || only_guards_calls(demands) ? "tools" : demands->output_field;
}

static size_t text_size(const Json *string)
{
    return (size_t)json_object_get_string_len(string);
}

static const char *text_of(const Json *string)
{
    return json_object_get_string((Json *)string);
}

/* vLLM also takes a schema as a string of JSON. */
static bool build_schema(GrammarBuilder *builder, const Json *source, GrammarPart *part,
                         Error *error)
{
    if (!json_object_is_type(source, json_type_string)) {
        *part = grammar_json(builder, source);
        return true;
    }
    Json *schema = body_parse(text_of(source), text_size(source), error);
    if (!schema) {
        return false;
    }
    *part = grammar_json(builder, schema);
    json_object_put(schema);
    return true;
}

static bool build_choice(GrammarBuilder *builder, const Json *source, GrammarPart *part,
                         Error *error)
{
    size_t count =
        json_object_is_type(source, json_type_array) ? json_object_array_length(source) : 0;
    GrammarPart *parts = memory_new(count, sizeof *parts);
    bool ok = count > 0;
    for (size_t i = 0; ok && i < count; i++) {
        const Json *text = json_object_array_get_idx(source, i);
        ok = json_object_is_type(text, json_type_string);
        parts[i] = ok ? grammar_literal(builder, text_of(text), text_size(text)) : 0;
    }
    *part = ok ? grammar_choice(builder, parts, count) : 0;
    free(parts);
    return ok || error_set(error, ERROR_INVALID, "it must be an array of one or more strings");
}

static bool build_content(GrammarBuilder *builder, const Demands *demands, GrammarPart *part,
                          Error *error)
{
    const Json *source = demands->source;
    if (demands->output == OUTPUT_JSON_OBJECT) {
        *part = grammar_json_object(builder);
        return true;
    }
    if (demands->output == OUTPUT_JSON_SCHEMA) {
        return build_schema(builder, source, part, error);
    }
    if (demands->output == OUTPUT_CHOICE) {
        return build_choice(builder, source, part, error);
    }
    if (!json_object_is_type(source, json_type_string)) {
        return error_set(error, ERROR_INVALID, "it must be a string");
    }
    *part = (demands->output == OUTPUT_REGEX ? grammar_regex : grammar_ebnf)(
        builder, text_of(source), text_size(source));
    return true;
}

static CallWish wish_for_calls(const Recipe *recipe)
{
    const Demands *demands = recipe->demands;
    return (CallWish){
        .tokenizer = recipe->tokenizer,
        .format = recipe->format,
        .tools = demands->tools,
        .name = demands->tool_choice == TOOLS_NAMED ? demands->tool_name : NULL,
        .only_one = demands->one_call_at_most || demands->tool_choice == TOOLS_NAMED,
        .only_strict = !forces_call(demands),
    };
}

static bool build_reply(GrammarBuilder *builder, const Recipe *recipe, GrammarPart *part,
                        Error *error)
{
    const Demands *demands = recipe->demands;
    GrammarPart options[2];
    size_t count = 0;
    CallWish wish = wish_for_calls(recipe);
    if (only_guards_calls(demands)) {
        return grammar_text_or_calls(builder, &wish, part, error);
    }
    if ((recipe->format && !grammar_calls(builder, &wish, &options[count++], error)) ||
        (!forces_call(demands) && !build_content(builder, demands, &options[count++], error))) {
        return false;
    }
    *part = grammar_choice(builder, options, count);
    return true;
}

/* From inside the reasoning to the start of the reply. Text never matches a special token, so a
 * closing tag that is one has two spellings. */
static GrammarPart build_reasoning(GrammarBuilder *builder, const Recipe *recipe)
{
    const ThinkTags *tags = recipe->tags;
    const GrammarPart closings[] = {grammar_literal(builder, tags->close, strlen(tags->close)),
                                    grammar_markup(builder, recipe->tokenizer, tags->close)};
    const GrammarPart parts[] = {
        grammar_text_before(builder, tags->close, strlen(tags->close)),
        grammar_choice(builder, closings, COUNT_OF(closings)),
        grammar_literal(builder, tags->after_close, strlen(tags->after_close)),
    };
    return grammar_sequence(builder, parts, COUNT_OF(parts));
}

static bool build_messages(GrammarBuilder *builder, const Recipe *recipe, GrammarPart *start,
                           Error *error)
{
    const Demands *demands = recipe->demands;
    bool has_form = !forces_call(demands) && !only_guards_calls(demands);
    CallWish calls = wish_for_calls(recipe);
    GrammarPart call = 0;
    GrammarPart content = 0;
    if ((recipe->format && !grammar_calls(builder, &calls, &call, error)) ||
        (has_form && !build_content(builder, demands, &content, error))) {
        return false;
    }
    HarmonyWish wish = {
        .tokenizer = recipe->tokenizer,
        .reasoning = recipe->reasoning,
        .call = recipe->format ? &call : NULL,
        .content = has_form ? &content : NULL,
        .content_is_free = only_guards_calls(demands),
    };
    *start = grammar_harmony_answer(builder, &wish);
    return true;
}

static bool build_answer(GrammarBuilder *builder, const void *context, GrammarPart *start,
                         Error *error)
{
    const Recipe *recipe = context;
    if (tags_are_harmony(recipe->tags)) {
        return build_messages(builder, recipe, start, error);
    }
    if (!build_reply(builder, recipe, start, error)) {
        return false;
    }
    if (recipe->reasoning == REASONING_CLOSED) {
        return true;
    }
    GrammarPart parts[] = {build_reasoning(builder, recipe), *start};
    if (recipe->reasoning == REASONING_POSSIBLE) {
        const GrammarPart block[] = {grammar_markup(builder, recipe->tokenizer, recipe->tags->open),
                                     parts[0]};
        parts[0] = grammar_repeat(builder, grammar_sequence(builder, block, 2), 0, 1);
    }
    *start = grammar_sequence(builder, parts, COUNT_OF(parts));
    return true;
}

static void append_json(Buffer *key, const Json *json)
{
    buffer_printf(key, "%s\n", json_object_to_json_string_ext((Json *)json, 0));
}

/* A service has one call format and one pair of tags, so the key leaves them out. */
static bool borrow_grammar(const Service *service, const Recipe *recipe, GrammarLoan **loan,
                           Error *error)
{
    const Demands *demands = recipe->demands;
    Buffer key = {0};
    buffer_printf(&key, "%d %d %d %d\n", recipe->reasoning, demands->output, demands->tool_choice,
                  demands->one_call_at_most);
    append_json(&key, demands->source);
    append_json(&key, recipe->format ? demands->tools : NULL);
    buffer_append_text(&key, demands->tool_choice == TOOLS_NAMED ? demands->tool_name : "");
    Error cause = {0};
    *loan = shelf_borrow(service->grammars, &(GrammarOrder){&key, build_answer, recipe}, &cause);
    buffer_free(&key);
    const char *field = *cause.field ? cause.field : blamed_field(demands);
    return *loan || error_field(error, field, "%s: %s", field, cause.message);
}

/* Whether the reply's grammar might take a block of reasoning for the start of the reply, and so
 * leave what follows the block unbound. Where a tag marks calls, they are bound either way. */
static bool may_mistake_reasoning(const Recipe *recipe)
{
    const Demands *demands = recipe->demands;
    if (recipe->reasoning != REASONING_POSSIBLE || forces_call(demands) ||
        tags_are_harmony(recipe->tags)) {
        return false;
    }
    if (only_guards_calls(demands)) {
        return recipe->format && call_format_is_bare(recipe->format);
    }
    return demands->output != OUTPUT_JSON_OBJECT && demands->output != OUTPUT_JSON_SCHEMA;
}

static bool set_grammar(const Service *service, Recipe *recipe, Job *job, Error *error)
{
    const Demands *demands = recipe->demands;
    const char *field = forces_call(demands) ? "tool_choice" : blamed_field(demands);
    if (!service_check_tokenizer(service, field, error)) {
        return false;
    }
    /* It could keep an answer going where the grammar allows only its end. */
    if (job->request.min_tokens > 0) {
        return error_field(
            error, "min_tokens",
            "min_tokens cannot be kept where %s sets the answer's form; leave it out", field);
    }
    if (demands->tool_choice != TOOLS_NONE && demands->tools &&
        json_object_array_length(demands->tools) > 0) {
        recipe->format = chat_template_call_format(service->chat_template);
    }
    if (forces_call(demands) && !recipe->format) {
        return error_field(error, field,
                           "tool_choice asks for a call, which needs tools, and a model whose "
                           "format for calls is known");
    }
    Constraint *constraint = &job->constraint;
    Tokens *ends = &constraint->end_tokens;
    tokens_append(ends, service->rules->end_tokens, service->rules->end_token_count);
    tokens_append(ends, job->stop_tokens.ids, job->stop_tokens.count);
    constraint->is_form = !only_guards_calls(demands);
    if (!borrow_grammar(service, recipe, &constraint->grammar, error)) {
        return false;
    }
    if (!may_mistake_reasoning(recipe)) {
        return true;
    }
    Recipe opened = *recipe;
    opened.reasoning = REASONING_OPEN;
    constraint->tags = recipe->tags;
    return borrow_grammar(service, &opened, &constraint->once_opened, error);
}

/* No other channel's name begins with the same letter. */
static void find_reopening(const Service *service, Tokens *tokens)
{
    for (int32_t id = 0; id < service->rules->vocabulary; id++) {
        size_t size = 0;
        const char *bytes = tokenizer_bytes(service->tokenizer, id, &size);
        if (size > 0 && bytes[0] == HARMONY_ANALYSIS[0]) {
            tokens_push(tokens, id);
        }
    }
}

static bool set_budget(const Service *service, const Recipe *recipe, Constraint *constraint,
                       Error *error)
{
    constraint->tags = recipe->tags;
    constraint->budget = recipe->demands->thinking_budget;
    if (tags_are_harmony(recipe->tags)) {
        find_reopening(service, &constraint->reopening);
    }
    EncodeInput tag = {.text = recipe->tags->close, .size = strlen(recipe->tags->close)};
    PromptOptions options = {recipe->tokenizer, .vocabulary = service->rules->vocabulary};
    return tokenizer_encode(recipe->tokenizer, &tag, &constraint->closing, error) &&
           prompt_check_tokens(&options, &constraint->closing, "thinking_token_budget", error);
}

bool job_constrain(const Service *service, const Demands *demands, Job *job, Error *error)
{
    Recipe recipe = {demands, service->tokenizer, .reasoning = job->prompts[0].reasoning};
    recipe.tags = service->chat_template ? chat_template_think_tags(service->chat_template) : NULL;
    bool has_budget = recipe.tags && recipe.reasoning != REASONING_CLOSED &&
                      demands->thinking_budget != NO_THINKING_BUDGET;
    bool has_form =
        forces_call(demands) || demands->output != OUTPUT_FREE || only_guards_calls(demands);
    return (!has_budget || set_budget(service, &recipe, &job->constraint, error)) &&
           (!has_form || set_grammar(service, &recipe, job, error));
}
