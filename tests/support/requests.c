#include "support/requests.h"

#include <math.h>
#include <string.h>

#include "base/random.h"
#include "server/responses/store.h"
#include "text/chat/chat.h"
#include "text/tokenizer/characters.h"

enum {
    END_TOKEN = 256,
    VOCABULARY = 260, /* padded beyond the tokenizer, as real ones are */
    CONTEXT = 400,
    LONGEST_ANSWER = 12,
    MOST_CHOICES_PLAYED = 8,
    REMEMBERED_BYTES = 16 * 1024,
};

static const char *const NAMES[] = {"rig"};

#define TEMPLATE                                                                      \
    "{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.content }}"         \
    "{% for c in m.tool_calls %}{{ c | tojson }}{% endfor %}<end>{% endfor %}{{ x }}" \
    "{% if add_generation_prompt %}assistant:{% endif %}"

static Tokenizer *make_tokenizer(Error *error)
{
    Buffer json = {0};
    buffer_printf(&json,
                  "{\"added_tokens\":[{\"id\":%d,\"content\":\"<end>\",\"special\":true}],"
                  "\"pre_tokenizer\":{\"type\":\"ByteLevel\",\"add_prefix_space\":false},"
                  "\"decoder\":{\"type\":\"ByteLevel\"},"
                  "\"model\":{\"type\":\"BPE\",\"merges\":[],\"vocab\":{",
                  END_TOKEN);
    for (int byte = 0, moved = 0; byte < 256; byte++) {
        bool printable = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
        buffer_printf(&json, "%s\"\\u%04x\":%d", byte > 0 ? "," : "",
                      printable ? byte : 256 + moved++, byte);
    }
    buffer_append_text(&json, "}}}");
    Tokenizer *tokenizer = tokenizer_parse(json.data, json.size, error);
    buffer_free(&json);
    return tokenizer;
}

void request_rig_open(RequestRig *rig, bool in_harmony)
{
    Error error = {0};
    rig->rules = (RequestRules){
        .vocabulary = VOCABULARY,
        .max_model_len = CONTEXT,
        .sampling = SAMPLING_NEUTRAL,
    };
    rig->service = (Service){
        .rules = &rig->rules,
        .tokenizer = make_tokenizer(&error),
        .chat_template = chat_template_load("/no/such/folder", TEMPLATE, &error),
        .model = NAMES[0],
        .names = NAMES,
        .name_count = COUNT_OF(NAMES),
    };
    assert(rig->service.tokenizer && rig->service.chat_template);
    ChatSettings settings = {.tool_call_parser = "hermes", .reasoning_parser = "qwen3"};
    if (in_harmony) {
        settings = (ChatSettings){.tool_call_parser = "openai"};
    }
    bool configured =
        chat_template_configure((ChatTemplate *)rig->service.chat_template, &settings, &error);
    assert(configured);
    rig->service.grammars = shelf_create(rig->service.tokenizer, VOCABULARY, REMEMBERED_BYTES);
    rig->service.responses = store_create((StoreLimits){REMEMBERED_BYTES, 4});
    rig->service.answers =
        answer_memory_create(rig->service.tokenizer, (AnswerLimits){.max_bytes = REMEMBERED_BYTES});
}

void request_rig_close(RequestRig *rig)
{
    shelf_free(rig->service.grammars);
    store_free(rig->service.responses);
    answer_memory_free(rig->service.answers);
    tokenizer_free((Tokenizer *)rig->service.tokenizer);
    chat_template_free((ChatTemplate *)rig->service.chat_template);
}

static void check_json(const char *text, size_t size)
{
    Error error = {0};
    Json *json = json_parse(text, size, &error);
    assert(json && characters_valid_size(text, size) == size && !memchr(text, '\n', size));
    json_object_put(json);
}

/* Either all events have names, which their JSON repeats, or the last is [DONE]. */
static void check_events(const Buffer *events)
{
    const char *prefix = "data: ";
    const char *at = events->data;
    bool are_named = strncmp(at, "event: ", strlen("event: ")) == 0;
    while (strcmp(at, are_named ? "" : "data: [DONE]\n\n") != 0) {
        if (are_named) {
            const char *name = at + strlen("event: ");
            size_t length = strcspn(name, "\n");
            at = name + length + 1;
            assert(strncmp(at + strlen("data: {\"type\":\""), name, length) == 0);
        }
        const char *end = strstr(at, "\n\n");
        assert(end && strncmp(at, prefix, strlen(prefix)) == 0);
        at += strlen(prefix);
        check_json(at, (size_t)(end - at));
        at = end + 2;
    }
}

static void send_token(Generation *generation, Choice *choice, Event event, Random *random)
{
    static const float LOGPROBS[] = {0.0F, -1e-30F, -0.1F, -1e30F, -INFINITY, NAN};
    StepOutcome outcome = {
        .chosen = {event.token, LOGPROBS[random_below(random, COUNT_OF(LOGPROBS))]},
        .top_count = (int32_t)random_below(random, STEP_MAX_TOP_LOGPROBS + 1),
    };
    for (int i = 0; i < outcome.top_count; i++) {
        outcome.top[i] = (TokenLogprob){(int32_t)random_below(random, VOCABULARY), -(float)i};
    }
    event.logprobs = generation->job.request.top_logprobs == STEP_NO_LOGPROBS ? NULL : &outcome;
    Error error = {0};
    bool accepted = generation_accept(generation, choice, &event, &error);
    assert(accepted);
}

/* Random tokens would never spell these. */
static void send_phrases(Generation *generation, Choice *choice, Random *random)
{
    static const char *const PHRASES[] = {
        "<think>r",
        "</think>",
        "<tool_call>{\"name\": \"f\", \"arguments\": {\"input\": \"x\"}}</tool_call>",
        "<tool_call>{\"name\": \"f\", \"arguments\": {\"input\": ",
    };
    static const char *const MESSAGES[COUNT_OF(PHRASES)] = {
        "<|channel|>analysis<|message|>r",
        "<|end|><|start|>assistant<|channel|>commentary<|message|>c",
        "<|channel|>commentary to=functions.f<|message|>{\"input\": \"x\"}<|call|>",
        "<|channel|>commentary to=functions.f<|message|>{\"input\": ",
    };
    const char *const *phrases =
        tags_are_harmony(generation->job.parser.think_tags) ? MESSAGES : PHRASES;
    for (uint32_t count = random_below(random, 4); count > 0; count--) {
        for (const char *at = phrases[random_below(random, COUNT_OF(PHRASES))]; *at; at++) {
            send_token(generation, choice, (Event){EVENT_TOKEN, .token = *at}, random);
        }
    }
}

static void play_engine(Generation *generation, Choice *choice, Random *random)
{
    const RequestRules *rules = generation->service->rules;
    Request request = job_request(&generation->job, choice->index, rules);
    Error error = {0};
    bool valid = request_check(&request, rules, &error);
    assert(valid);
    for (size_t i = 1; i < request.prompt_length && request.prompt_logprobs >= 0; i++) {
        send_token(generation, choice, (Event){EVENT_SCORE, .token = request.prompt[i]}, random);
    }
    if (generation->job.parsed) {
        send_phrases(generation, choice, random);
    }
    FinishReason finish = random_below(random, 2) ? FINISH_STOP : FINISH_LENGTH;
    int length = request.max_tokens == 0 ? 0 : 1 + (int)random_below(random, LONGEST_ANSWER);
    for (int i = 1; i <= length; i++) {
        bool is_letter = random_below(random, 2); /* so that stop strings turn up */
        uint32_t token =
            is_letter ? 'a' + random_below(random, 2) : random_below(random, VOCABULARY);
        Event event = {EVENT_TOKEN, i == length ? finish : FINISH_NONE, .token = (int32_t)token};
        send_token(generation, choice, event, random);
    }
    send_token(generation, choice, (Event){EVENT_END, .finish = finish}, random);
}

static void check_replies(const Dialect *dialect, Generation *generation)
{
    Buffer texts[MOST_CHOICES_PLAYED] = {0};
    Buffer output = {0};
    for (Span span; generation_next_span(generation, &span);) {
        buffer_append(&texts[span.choice->index], span.text, span.text_size);
        dialect->stream_span(generation, &span, &output);
    }
    dialect->stream_end(generation, &output);
    check_events(&output);
    for (size_t i = 0; i < generation->choice_count; i++) {
        const Choice *choice = &generation->choices[i];
        assert(choice->stream_ended && texts[i].size == choice->text.size);
        assert(memcmp(buffer_text(&texts[i]), buffer_text(&choice->text), texts[i].size) == 0);
        buffer_free(&texts[i]);
    }
    buffer_truncate(&output, 0);
    dialect->write_whole(generation, &output);
    check_json(output.data, output.size);
    buffer_free(&output);
}

bool request_rig_run(const RequestRig *rig, const char *path, const char *body, size_t size)
{
    const Route *route = route_find(path);
    Prepared prepared = {0};
    Error error = {0};
    bool accepted = route_prepare(route, &rig->service, body, size, &prepared, &error);
    Generation *generation = prepared.generation;
    if (!accepted) {
        assert(error.kind == ERROR_INVALID || error.kind == ERROR_NOT_FOUND);
        route_write_error(route, 400, &error, &prepared.json);
    }
    if (!generation) {
        check_json(prepared.json.data, prepared.json.size);
    } else if (generation->choice_count <= MOST_CHOICES_PLAYED) {
        Random random = {.seed = size};
        for (size_t i = 0; i < generation->choice_count; i++) {
            play_engine(generation, &generation->choices[i], &random);
        }
        assert(generation->unfinished == 0);
        check_replies(route->dialect, generation);
    }
    generation_free(generation);
    buffer_free(&prepared.json);
    return accepted;
}
