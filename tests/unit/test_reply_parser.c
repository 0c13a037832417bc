#include "support/parsing.h"
#include "support/testing.h"
#include "text/chat/chat.h"
#include "text/chat/json_scan.h"
#include "text/chat/meaning.h"
#include "text/tokenizer/characters.h"

#define HERMES(json) "<tool_call>\n" json "\n</tool_call>"
#define QWEN(parameters) "<tool_call>\n<function=f>\n" parameters "</function>\n</tool_call>"
#define PARAMETER(key, value) "<parameter=" key ">\n" value "\n</parameter>\n"
#define DSML(calls) "<｜DSML｜tool_calls>\n" calls "</｜DSML｜tool_calls>"
#define INVOKE(parameters) "<｜DSML｜invoke name=\"f\">\n" parameters "</｜DSML｜invoke>\n"
#define TYPED(attributes, value) "<｜DSML｜parameter " attributes ">" value "</｜DSML｜parameter>\n"
#define CALL_OF_G HERMES("{\"name\": \"g\", \"arguments\": {}}")
#define ANALYSIS "<|channel|>analysis<|message|>"
#define PREAMBLE "<|channel|>commentary<|message|>"
#define FINAL "<|channel|>final<|message|>"
#define NEXT "<|end|><|start|>assistant"
#define TO(name) "<|channel|>commentary to=functions." name " <|constrain|>json<|message|>"

static const CallFormat *format_named(const char *name)
{
    const CallFormat *format = NULL;
    Error error = {0};
    assert_ok(call_format_find(&(TemplateEvidence){"", ""}, name, &format, &error), error);
    return format;
}

/* `expected` is an outline, or NULL if the whole text is content. */
static void assert_parts(ParserOptions options, const char *text, const char *expected)
{
    Buffer input = {0};
    Buffer outline = {0};
    Buffer as_content = {0};
    buffer_append_text(&input, text);
    buffer_printf(&as_content, "C[%s]", text);
    options.think_tags = options.think_tags ? options.think_tags : parsing_tags(options.format);
    options.tools = parsing_tools();
    for (uint64_t seed = 0; seed < 20; seed++) {
        Random random = {.seed = seed};
        buffer_truncate(&outline, 0);
        parsing_run(&options, &input, seed > 0 ? &random : NULL, &outline);
        assert_string_equal(buffer_text(&outline), expected ? expected : as_content.data);
    }
    json_object_put(options.tools);
    buffer_free(&input);
    buffer_free(&outline);
    buffer_free(&as_content);
}

static void assert_calls(const char *format, const char *text, const char *expected)
{
    assert_parts((ParserOptions){.format = format_named(format)}, text, expected);
}

static void test_reasoning(void **state)
{
    (void)state;
    ParserOptions possible = {.reasoning = REASONING_POSSIBLE, .format = format_named("hermes")};
    ParserOptions open = {.reasoning = REASONING_OPEN};
    assert_parts(possible, "\n<think>\na \n</think>\n\nb \n", "R[\na \n]C[\n\nb \n]");
    assert_parts(possible, "<think></think>b</think>", "C[b</think>]");
    assert_parts(possible, " a<think>b</think>", NULL);
    assert_parts(possible, " <thin", NULL);
    assert_parts(possible, "<think>" CALL_OF_G "</think>\n\n" CALL_OF_G, "R[" CALL_OF_G "]g({})");
    assert_parts(open, "a<</think>b", "R[a<]C[b]");
    assert_parts(open, "a</thin", "R[a</thin]");
    assert_parts((ParserOptions){0}, "<think>a</think>" CALL_OF_G, NULL);
    open.content_is_constrained = true;
    assert_parts(open, "a</think>\n\nyes", "R[a]C[yes]");
}

static void test_hermes(void **state)
{
    (void)state;
    assert_calls("hermes",
                 "a \n\n" HERMES(
                     "{\"name\": \"f\", \"arguments\": {\"s\":\"}</tool_call>\"}}") "\n" CALL_OF_G
                                                                                    "\n",
                 "C[a \n]f({\"s\":\"}</tool_call>\"})g({})");
    assert_calls("hermes", "<tool_call>{\"arguments\":{\"n\":1},\"name\":\"new\"}</tool_call> b ",
                 "new({\"n\":1})C[ b ]");
    assert_calls("hermes", "<tool_call>{\"name\":\"g\"}\n", "g({})");
    assert_calls("hermes", "<tool_call>" CALL_OF_G, "C[<tool_call>]g({})");
    assert_calls("hermes", "a\n" HERMES("{\"arguments\": {}}"), NULL);
    assert_calls("hermes", HERMES("{\"name\": \"f\", \"arguments\": \"{}\"}"), NULL);
    assert_calls(
        "hermes", HERMES("{\"name\": \"f\", \"arguments\": {\"n\": NaN}}") CALL_OF_G,
        "!f({\"n\": )C[" HERMES("{\"name\": \"f\", \"arguments\": {\"n\": NaN}}") "]g({})");
    assert_calls("hermes", HERMES("{\"name\": \"g\", \"arguments\": {}}}"),
                 "!g({)C[" HERMES("{\"name\": \"g\", \"arguments\": {}}}") "]");
}

static void test_llama(void **state)
{
    (void)state;
    assert_calls(
        "llama3_json",
        "<|python_tag|>{\"type\": \"function\", \"name\": \"f\", \"parameters\": {\"n\": 1}}; "
        "{\"name\": \"g\", \"parameters\": {}}",
        "f({\"n\": 1})g({})");
    assert_calls("llama3_json", "{\"name\": \"Bob\", \"parameters\": {}}", NULL);
    assert_calls("llama3_json", "{\"parameters\": {}, \"name\": \"Bob\"}", NULL);
    assert_calls("llama3_json", "{\"name\": \"g\"}", NULL);
    assert_calls("llama3_json", "Write {\"name\": \"g\", \"parameters\": {}}", NULL);
}

static void test_tagged_formats(void **state)
{
    (void)state;
    assert_calls("qwen3_coder", "a\n\n" QWEN(PARAMETER("s", "\n \"é\\\x01</p>\n")) "\n" QWEN(""),
                 "C[a]f({\"s\": \"\\n \\\"é\\\\\\u0001</p>\\n\"})f({})");
    assert_calls("qwen3_coder", "<tool_call><function=f><parameter=s>x</parameter></function>",
                 "f({\"s\": \"x\"})");
    assert_calls("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=s>\nx",
                 "!f({\"s\": \"x)C[<tool_call>\n<function=f>\n<parameter=s>\nx]");
    assert_calls("mimo", QWEN(PARAMETER("s", "x")), "f({\"s\": \"\\nx\\n\"})");
    assert_calls("glm47",
                 "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>1</arg_value><arg_key>s</arg_key>"
                 "<arg_value> 1\n</arg_value>\n</tool_call><tool_call>g</tool_call>",
                 "f({\"n\": 1, \"s\": \" 1\\n\"})g({})");
    assert_calls("glm47", "Use <tool_call> to call tools", NULL);
    assert_calls("deepseek_v4",
                 "a\n\n" DSML(INVOKE(TYPED("name=\"n\" string=\"true\"", "1")
                                         TYPED("name=\"s\" string=\"false\"", "[1]"))
                                  INVOKE(TYPED("name=\"n\"", "2") TYPED("name=\"s\"", "3"))) "b",
                 "C[a]f({\"n\": \"1\", \"s\": [1]})f({\"n\": 2, \"s\": \"3\"})C[b]");
    assert_calls("deepseek_v4", INVOKE(""), NULL);
    assert_calls(
        "deepseek_v41",
        "<｜DSML｜ calls>\n<｜DSML｜ invoke name=\"g\">\n</｜DSML｜ invoke>\n</｜DSML｜ calls>",
        "g({})");
}

static void assert_messages(const char *text, const char *expected)
{
    assert_parts((ParserOptions){.reasoning = REASONING_POSSIBLE, .format = format_named("openai")},
                 text, expected);
}

static void test_harmony_channels(void **state)
{
    (void)state;
    assert_messages(ANALYSIS " a\n" NEXT FINAL "\nb <|return|>", "R[ a\n]C[\nb ]");
    assert_messages("<|start|>assistant" FINAL "b", "C[b]");
    assert_messages("<|channel|>final <|constrain|> JSON<|message|>{}", "C[{}]");
    assert_messages(ANALYSIS "a" NEXT ANALYSIS NEXT ANALYSIS "b" NEXT PREAMBLE "c" NEXT FINAL "d",
                    "R[a\nb]C[c\nd]");
    assert_messages(ANALYSIS "a<|end|>" FINAL "b", "R[a]C[b]");
    assert_messages(ANALYSIS "a<|start|>assistant" FINAL "b", "R[a]C[b]");
    assert_messages(ANALYSIS "a " FINAL "b", "R[a ]C[b]");
    assert_messages(" ", NULL);
    assert_messages("No header <|end|> here", NULL);
    assert_messages(ANALYSIS "f <| x, <|end|> and <|channel|>, say." NEXT FINAL
                             "<|start|>user<|message|>b",
                    "R[f <| x, <|end|> and <|channel|>, say.]C[<|start|>user<|message|>b]");

    ParserOptions options = {&HARMONY_TAGS, .reasoning = REASONING_OPEN};
    assert_parts(options, "a" NEXT FINAL "b", "R[a]C[b]");
    assert_parts(options, "a" NEXT TO("g") "{}<|call|>", "R[a]C[" TO("g") "{}]");
    options.content_is_constrained = true;
    assert_parts(options, "a" NEXT FINAL "b" NEXT FINAL "c<|return|>", "R[a]C[b" NEXT FINAL "c]");
    options.reasoning = REASONING_CLOSED;
    assert_parts(options, "b<|end|> ", NULL);
}

static void test_a_cut_header_is_left_out(void **state)
{
    (void)state;
    static const char *const TOKENS[] = {
        "<|end|>", "<|start|>", "assis", "tant", "<|channel|>",   "comment", "ary",
        " to=",    "functions", ".f",    " ",    "<|constrain|>", "json"};
    Buffer text = {0};
    buffer_append_text(&text, ANALYSIS "a");
    for (size_t i = 0; i < COUNT_OF(TOKENS); i++) {
        buffer_append_text(&text, TOKENS[i]);
        assert_messages(text.data, "R[a]");
    }
    assert_messages("<|channel|>analysis", "");
    buffer_free(&text);
}

static void test_harmony_calls(void **state)
{
    (void)state;
    static const char *const HEADERS[] = {
        "<|channel|>commentary to=functions.f <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.f<|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.f<|message|>",
        " to=functions.f<|channel|>commentary json<|message|>",
        " to=functions.f<|channel|>commentary <|constrain|> json<|message|>",
        "<|channel|>analysis to=functions.f code<|message|>",
        "<|channel|>commentary to=functions.f<|channel|>commentary<|message|>",
        "<|channel|>commentary to=f<|message|>",
    };
    for (size_t i = 0; i < COUNT_OF(HEADERS); i++) {
        Buffer text = {0};
        buffer_printf(&text, "%s{\"n\": 1}", HEADERS[i]);
        assert_messages(text.data, "f({\"n\": 1})");
        buffer_truncate(&text, 0);
        buffer_printf(&text, ANALYSIS "a" NEXT PREAMBLE "b\n" NEXT "%s {}\n<|call|>", HEADERS[i]);
        assert_messages(text.data, "R[a]C[b\n]f({})");
        buffer_free(&text);
    }
    assert_messages(TO("f") "{\"s\":\"" NEXT FINAL "\"}", "f({\"s\":\"" NEXT FINAL "\"})");
    assert_messages("<|channel|>analysis to=browser.open<|message|>{}", "browser.open({})");
    assert_messages(TO("g") "<|call|><|start|>assistant" TO("f") "{}", "g({})f({})");
    assert_messages(TO("f"), NULL);
    assert_messages("<|channel|>analysis to=python code<|message|>print(1)", NULL);
    assert_messages(TO("f") "{}}", "!f({)C[" TO("f") "{}}]");
    assert_messages(ANALYSIS "a" NEXT TO("f") "{\"n\": x}" NEXT FINAL "b",
                    "R[a]!f({\"n\": )C[" TO("f") "{\"n\": x}\nb]");
}

static void test_the_schema_types_a_value(void **state)
{
    (void)state;
    static const char *const CASES[][3] = {
        {"s", "5", "\"5\""},
        {"s", "null", "\"null\""},
        {"s", "", "\"\""},
        {"n", " -5 ", "-5"},
        {"n", "05", "\"05\""},
        {"n", "", "\"\""},
        {"b", "True", "true"},
        {"a", "[1, {}]", "[1, {}]"},
        {"a", "[\"</parameter>\"]", "[\"</parameter>\"]"},
        {"a", "[\"open", "\"[\\\"open\""},
        {"o", "{'a': 1}", "\"{'a': 1}\""},
        {"s0", "None", "null"},
        {"s0", "nullify", "\"nullify\""},
        {"s0", "5", "\"5\""},
        {"ref", "5", "\"5\""},
        {"choice", "1", "\"1\""},
        {"choice", "true", "true"},
        {"loop", "5", "5"},
        {"unknown", "[1]", "[1]"},
        {"unknown", "\"a\"", "\"\\\"a\\\"\""},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        Buffer text = {0};
        Buffer expected = {0};
        buffer_printf(&text, QWEN(PARAMETER("%s", "%s")), CASES[i][0], CASES[i][1]);
        buffer_printf(&expected, "f({\"%s\": %s})", CASES[i][0], CASES[i][2]);
        assert_calls("qwen3_xml", text.data, expected.data);
        buffer_free(&text);
        buffer_free(&expected);
    }
}

static void test_limits_on_calls(void **state)
{
    (void)state;
    ParserOptions options = {.format = format_named("hermes"), .one_call_at_most = true};
    assert_parts(options, CALL_OF_G CALL_OF_G "a", "g({})C[a]");
    options.content_is_constrained = true;
    assert_parts(options, CALL_OF_G, "g({})");
    assert_parts(options, "a" CALL_OF_G, NULL);
}

static bool scans(const char *text)
{
    JsonScan scan = {0};
    for (; *text; text++) {
        if (!json_scan_byte(&scan, *text)) {
            return false;
        }
    }
    return json_scan_byte(&scan, ' ') && json_scan_is_whole(&scan);
}

static void test_json_is_scanned_strictly(void **state)
{
    (void)state;
    static const char *const GOOD[] = {
        "-0", "1.5e+3", "0E0", " [ ] ", "{\"\":[{},null,true]}", "\"\\u00eF\\/\""};
    static const char *const BAD[] = {
        "",        "-",     "01",  "1.", "1e",  ".5",    "+1",     "[1,]",    "{\"a\":1,}", "[1}",
        "{\"a\"}", "{a:1}", "1 1", "1,", "tru", "nulll", "\"\n\"", "\"\\x\"", "\"\\u12\"",  "]"};
    for (size_t i = 0; i < COUNT_OF(GOOD); i++) {
        assert_true(scans(GOOD[i]));
    }
    for (size_t i = 0; i < COUNT_OF(BAD); i++) {
        assert_false(scans(BAD[i]));
    }
    for (size_t depth = JSON_SCAN_MAX_DEPTH; depth <= JSON_SCAN_MAX_DEPTH + 1; depth++) {
        char nested[2 * JSON_SCAN_MAX_DEPTH + 3] = {0};
        memset(nested, '[', depth);
        memset(nested + depth, ']', depth);
        assert_int_equal(scans(nested), depth == JSON_SCAN_MAX_DEPTH);
    }
}

static const char *pick(Random *random, const char *const *texts, size_t count)
{
    return texts[random_below(random, (uint32_t)count)];
}

static void write_call(const CallFormat *format, Random *random, Buffer *text)
{
    static const char *const KEYS[] = {"s", "n", "s0", "a", "other"};
    static const char *const VALUES[] = {"1", "null", "\"é\\n\"", "[1.5, {\"a\": true}]", " \"<\""};
    bool is_json = format->syntax == ARGUMENTS_JSON;
    buffer_printf(text, "%sf%s%s", format->call_open, format->name_close, is_json ? "{" : "");
    for (uint32_t i = random_below(random, 3); i > 0; i--) {
        const char *key = pick(random, KEYS, COUNT_OF(KEYS));
        const char *value = pick(random, VALUES, COUNT_OF(VALUES));
        if (is_json) {
            buffer_printf(text, "\"%s\": %s%s", key, value, i > 1 ? ", " : "");
        } else {
            buffer_printf(text, "%s%s%s%s%s", format->key_open, key,
                          i % 2 ? format->string_open : format->json_open, value,
                          format->value_close);
        }
    }
    buffer_printf(text, "%s%s", is_json ? "}" : "", format->call_close);
}

/* Replaces a few bytes with a marker or a scrap, or drops the end. */
static void damage(const ParserOptions *options, Random *random, Buffer *text)
{
    static const char *const SCRAPS[] = {"", " ", "\n", "<", "\"", "}", "{", "é", "word", "\\"};
    size_t start = random_below(random, (uint32_t)text->size + 1);
    size_t end = start + (random_below(random, 6) == 0 ? text->size : random_below(random, 3));
    end = MIN(end, text->size);
    Buffer damaged = {0};
    buffer_append(&damaged, text->data, start);
    if (random_below(random, 2)) {
        parsing_append_marker(options, random_next(random), &damaged);
    } else {
        buffer_append_text(&damaged, pick(random, SCRAPS, COUNT_OF(SCRAPS)));
    }
    buffer_append(&damaged, text->data + end, text->size - end);
    buffer_truncate(text, 0);
    characters_repair(buffer_text(&damaged), damaged.size, false, text);
    buffer_free(&damaged);
}

static void test_any_cuts_give_the_same_parts(void **state)
{
    (void)state;
    Json *tools = parsing_tools();
    for (uint64_t seed = 0; seed < 10000; seed++) {
        Random random = {.seed = seed};
        ParserOptions options = parsing_random_options(&random, tools);
        const CallFormat *format = options.format;
        Buffer text = {0};
        const ThinkTags *tags = options.think_tags;
        /* In Harmony, nothing follows a content that has a form, nor a call beside one. */
        bool is_single = format->is_harmony && options.content_is_constrained;
        options.reasoning = is_single ? REASONING_OPEN : options.reasoning;
        buffer_append_text(&text, options.reasoning == REASONING_POSSIBLE ? tags->open : "");
        if (options.reasoning != REASONING_CLOSED) {
            buffer_printf(&text, "a\n%s%s", tags->close, tags->after_close);
        }
        if (!call_format_is_bare(format) && !options.content_is_constrained && seed % 2) {
            buffer_printf(&text, "%sb %s", format->is_harmony ? PREAMBLE : "",
                          format->after_content);
        }
        size_t count = is_single ? 1 : 1 + random_below(&random, 3);
        for (size_t i = 0; i < count; i++) {
            buffer_append_text(&text, i == 0 ? format->block_open : format->between_calls);
            write_call(format, &random, &text);
        }
        buffer_append_text(&text, format->block_close);
        assert_int_equal(parsing_check_cuts(&options, &text, &random),
                         options.one_call_at_most ? 1 : count);
        for (int i = 0; i < 3; i++) {
            damage(&options, &random, &text);
            parsing_check_cuts(&options, &text, &random);
        }
        buffer_free(&text);
    }
    json_object_put(tools);
}

static Digest meaning(const char *before, const char *arguments)
{
    ParserOptions options = {parsing_tags(NULL), REASONING_POSSIBLE,
                             .format = format_named("hermes")};
    Buffer text = {0};
    buffer_printf(&text, "%s" HERMES("{\"name\": \"f\", \"arguments\": %s}"), before, arguments);
    size_t size = text.size;
    buffer_append_text(&text, "<|end|>" CALL_OF_G);
    Digest digest;
    assert_int_equal(meaning_read(&options, text.data, text.size, &digest), size);
    buffer_free(&text);
    return digest;
}

static void test_meaning(void **state)
{
    (void)state;
    static const struct {
        const char *before;
        const char *arguments;
        bool same;
    } CASES[] = {
        {"<think>\na\n</think>\n\nb \n", "{\"y\": [\"\\u00e9\", null], \"x\": 1.0}", true},
        {"b", "{\"x\":1,\"y\":[\"é\",null]}", false},
        {"<think>a</think>c", "{\"x\":1,\"y\":[\"é\",null]}", false},
        {"<think>a</think>b", "{\"x\":\"1\",\"y\":[\"é\",null]}", false},
        {"<think>a</think>b", "{\"x\":1.5,\"y\":[\"é\",null]}", false},
        {"<think>a</think>b", "{\"x\":1,\"y\":[\"é \",null]}", false},
        {"<think>a</think>b", "{\"x\":1,\"y\":[null,\"é\"]}", false},
        {"<think>a</think>b", "{\"x\":1,\"z\":[\"é\",null]}", false},
    };
    Digest first = meaning("<think>a</think>b", "{\"x\":1,\"y\":[\"é\",null]}");
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        Digest other = meaning(CASES[i].before, CASES[i].arguments);
        assert_int_equal(digest_equal(&first, &other), CASES[i].same);
    }
}

static Digest harmony_meaning(const char *answer)
{
    ParserOptions options = {&HARMONY_TAGS, REASONING_POSSIBLE, .format = format_named("openai")};
    Buffer text = {0};
    buffer_printf(&text, "%s<|call|><|start|>functions.f to=assistant" PREAMBLE, answer);
    Digest digest;
    assert_int_equal(meaning_read(&options, text.data, text.size, &digest), strlen(answer));
    buffer_free(&text);
    return digest;
}

static void test_a_preamble_means_what_the_template_makes_of_it(void **state)
{
    (void)state;
    Digest sampled = harmony_meaning(ANALYSIS "a " NEXT PREAMBLE "b" NEXT TO("f") "{\"n\":1}");
    Digest shown = harmony_meaning(
        ANALYSIS "a\n\nb" NEXT " to=functions.f<|channel|>commentary json<|message|>{\"n\": 1}");
    Digest other = harmony_meaning(ANALYSIS "a" NEXT TO("f") "{\"n\":1}");
    assert_true(digest_equal(&sampled, &shown));
    assert_false(digest_equal(&sampled, &other));
}

static void test_harmony_is_chosen_as_a_whole(void **state)
{
    (void)state;
    static const struct {
        const char *source;
        const char *call_name;
        const char *think_name;
        bool is_accepted;
        bool is_harmony;
    } CASES[] = {
        {FINAL, NULL, NULL, true, true},
        {"", "openai", NULL, true, true},
        {"<think>", NULL, "openai_gptoss", true, true},
        {"", "openai", "openai_gptoss", true, true},
        {FINAL, "hermes", "qwen3", true, false},
        {FINAL, NULL, "none", false, false},
        {"", "hermes", "openai_gptoss", false, false},
        {"", "openai", "qwen3", false, false},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        const CallFormat *format = NULL;
        const ThinkTags *tags = NULL;
        Error error = {0};
        bool accepted = formats_find(&(TemplateEvidence){CASES[i].source, ""}, CASES[i].call_name,
                                     CASES[i].think_name, &format, &tags, &error);
        assert_int_equal(accepted, CASES[i].is_accepted);
        if (accepted) {
            assert_int_equal(format->is_harmony, CASES[i].is_harmony);
            assert_int_equal(tags_are_harmony(tags), CASES[i].is_harmony);
        }
    }
}

static const CallFormat *format_of(const char *template, const char *flag)
{
    Error error = {0};
    ChatTemplate *chat = chat_template_load("/no/such/folder", template, &error);
    assert_ok(chat, error);
    assert_ok(chat_template_configure(chat, &(ChatSettings){.tool_call_parser = flag}, &error),
              error);
    const CallFormat *format = chat_template_call_format(chat);
    chat_template_free(chat);
    return format;
}

static void test_finding_the_format(void **state)
{
    (void)state;
    const char *verbatim =
        "{% for call in messages[1].tool_calls %}<tool_call><function={{ call.function.name }}>"
        "{% for key, value in call.function.arguments.items() %}<parameter={{ key }}>{{ value }}"
        "</parameter>{% endfor %}</function></tool_call>{% endfor %}";
    assert_ptr_equal(format_of(verbatim, NULL), format_named("mimo"));
    assert_ptr_equal(format_of(verbatim, "qwen3_xml"), format_named("mimo"));
    assert_ptr_not_equal(format_named("qwen3_xml"), format_named("mimo"));
    assert_ptr_equal(format_of(verbatim, "hermes"), format_named("hermes"));
    assert_ptr_equal(format_of("{{ 1 }}<tool_call><arg_key></tool_call>", NULL),
                     format_named("glm47"));
    assert_ptr_equal(format_of("{{ 1 }}<tool_call></tool_call>", NULL), format_named("hermes"));
    assert_null(format_of("{{ 1 }}", NULL));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_reasoning),
        cmocka_unit_test(test_hermes),
        cmocka_unit_test(test_llama),
        cmocka_unit_test(test_tagged_formats),
        cmocka_unit_test(test_harmony_channels),
        cmocka_unit_test(test_a_cut_header_is_left_out),
        cmocka_unit_test(test_harmony_calls),
        cmocka_unit_test(test_the_schema_types_a_value),
        cmocka_unit_test(test_limits_on_calls),
        cmocka_unit_test(test_json_is_scanned_strictly),
        cmocka_unit_test(test_any_cuts_give_the_same_parts),
        cmocka_unit_test(test_meaning),
        cmocka_unit_test(test_a_preamble_means_what_the_template_makes_of_it),
        cmocka_unit_test(test_harmony_is_chosen_as_a_whole),
        cmocka_unit_test(test_finding_the_format),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
