/* The builder's parts, special tokens, and the matcher's limits. tests/test_grammar.py has the
 * comparisons with jsonschema. */
#include <stdlib.h>

#include "support/byte_tokenizer.h"
#include "support/testing.h"
#include "text/grammar/grammar.h"

enum {
    MODEL_SIZE = BYTE_TOKENIZER_SIZE + 30,
    MASK_WORDS = DIVIDE_UP(MODEL_SIZE, 32),
};

static int create_vocabulary(void **state)
{
    Tokenizer *tokenizer = byte_tokenizer_create();
    *state = grammar_vocabulary_create(tokenizer, MODEL_SIZE);
    tokenizer_free(tokenizer);
    return 0;
}

static int free_vocabulary(void **state)
{
    grammar_vocabulary_free(*state);
    return 0;
}

static Grammar *compile(GrammarBuilder *builder, GrammarPart start)
{
    Error error;
    Grammar *grammar = grammar_compile(builder, start, &error);
    assert_ok(grammar, error);
    return grammar;
}

static Grammar *compile_ebnf(void **state, const char *text)
{
    GrammarBuilder *builder = grammar_builder_create(*state);
    return compile(builder, grammar_ebnf(builder, text, strlen(text)));
}

static Json *parse(const char *text)
{
    Error error;
    Json *json = json_parse(text, strlen(text), &error);
    assert_ok(json, error);
    return json;
}

static Grammar *compile_schema(void **state, const char *text)
{
    GrammarBuilder *builder = grammar_builder_create(*state);
    Json *schema = parse(text);
    GrammarPart part = grammar_json(builder, schema);
    json_object_put(schema);
    return compile(builder, part);
}

static bool allows(Matcher *matcher, int32_t token)
{
    uint32_t mask[MASK_WORDS];
    matcher_fill_mask(matcher, mask);
    return mask[token / 32] >> (token % 32) & 1;
}

/* Feeds the bytes one by one, and checks that the mask agrees at each. */
static bool feed(Matcher *matcher, const char *text)
{
    for (; *text; text++) {
        bool allowed = allows(matcher, (uint8_t)*text);
        assert_int_equal(matcher_accept(matcher, (uint8_t)*text), allowed);
        if (!allowed) {
            return false;
        }
    }
    return true;
}

static bool matches(const Grammar *grammar, const char *text)
{
    Matcher *matcher = matcher_create(grammar);
    bool whole = feed(matcher, text) && matcher_may_end(matcher);
    matcher_free(matcher);
    return whole;
}

static bool starts(const Grammar *grammar, const char *text)
{
    Matcher *matcher = matcher_create(grammar);
    bool taken = feed(matcher, text);
    matcher_free(matcher);
    return taken;
}

static void test_text_is_never_a_special_or_empty_token(void **state)
{
    assert_int_equal(grammar_mask_words(*state), MASK_WORDS);
    Grammar *grammar = compile_ebnf(state, "root ::= .*");
    Matcher *matcher = matcher_create(grammar);
    for (int32_t token = BYTE_TOKENIZER_AB; token < MASK_WORDS * 32; token++) {
        bool text = token < BYTE_TOKENIZER_ARROW || token == BYTE_TOKENIZER_MARKER;
        assert_int_equal(allows(matcher, token), text);
        assert_int_equal(matcher_accept(matcher, token), text);
    }
    assert_false(matcher_accept(matcher, -1));
    matcher_free(matcher);
    grammar_free(grammar);
}

static void test_a_token_part_takes_only_its_id(void **state)
{
    GrammarBuilder *builder = grammar_builder_create(*state);
    GrammarPart call[] = {grammar_token(builder, BYTE_TOKENIZER_ARROW),
                          grammar_json_object(builder), grammar_literal(builder, "", 0),
                          grammar_token(builder, BYTE_TOKENIZER_MARKER)};
    GrammarPart calls = grammar_repeat(builder, grammar_sequence(builder, call, 4), 1, 2);
    Grammar *grammar = compile(builder, calls);
    assert_true(grammar_size(grammar) > 0);
    Matcher *matcher = matcher_create(grammar);
    for (int round = 0; round < 2; round++) {
        assert_int_equal(matcher_may_end(matcher), round == 1);
        assert_false(feed(matcher, "-"));
        assert_true(allows(matcher, BYTE_TOKENIZER_ARROW));
        assert_true(matcher_accept(matcher, BYTE_TOKENIZER_ARROW));
        assert_false(feed(matcher, "["));
        assert_true(feed(matcher, "{\"a\": [1e3, {}]}"));
        assert_false(feed(matcher, "<"));
        assert_true(matcher_accept(matcher, BYTE_TOKENIZER_MARKER));
    }
    uint32_t mask[MASK_WORDS];
    assert_false(matcher_fill_mask(matcher, mask));
    assert_true(matcher_may_end(matcher));
    matcher_free(matcher);
    grammar_free(grammar);
}

static void test_a_token_may_be_both_text_and_a_part(void **state)
{
    GrammarBuilder *builder = grammar_builder_create(*state);
    GrammarPart by_id[] = {grammar_token(builder, BYTE_TOKENIZER_MARKER),
                           grammar_literal(builder, "x", 1)};
    GrammarPart both[] = {grammar_sequence(builder, by_id, 2), grammar_literal(builder, "<t>y", 4)};
    Grammar *grammar = compile(builder, grammar_choice(builder, both, 2));
    Matcher *matcher = matcher_create(grammar);
    assert_true(matcher_accept(matcher, BYTE_TOKENIZER_MARKER));
    assert_true(allows(matcher, 'x') && allows(matcher, 'y'));
    assert_false(matches(grammar, "<t>x"));
    matcher_free(matcher);
    grammar_free(grammar);
}

static void test_text_ends_at_the_first_delimiter(void **state)
{
    GrammarBuilder *builder = grammar_builder_create(*state);
    GrammarPart parts[] = {grammar_text_before(builder, "aba", 3),
                           grammar_literal(builder, "aba", 3)};
    Grammar *grammar = compile(builder, grammar_sequence(builder, parts, 2));
    for (unsigned bits = 2; bits < 512; bits++) {
        char text[10] = {0};
        size_t size = 0;
        for (unsigned rest = bits; rest > 1; rest /= 2) {
            text[size++] = "ab"[rest % 2];
        }
        const char *found = strstr(text, "aba");
        assert_int_equal(matches(grammar, text), found && !found[3]);
        assert_int_equal(starts(grammar, text), !found || !found[3]);
    }
    assert_true(matches(grammar, "\"\n\xC3\xA9 aba"));
    grammar_free(grammar);
}

static void test_a_raw_string_obeys_its_schema_and_root(void **state)
{
    Json *root = parse("{\"$defs\": {\"a/b\": {\"pattern\": \"^x\", \"maxLength\": 3}},"
                       "\"p\": {\"anyOf\": [{\"$ref\": \"#/%24defs/a~1b\"}, {\"const\": 1}]}}");
    GrammarBuilder *builder = grammar_builder_create(*state);
    Subschema subschema = {json_member(root, "p"), root, .path = "#/p"};
    GrammarPart parts[] = {grammar_string_before(builder, &subschema, "</p>", 4),
                           grammar_literal(builder, "</p>", 4)};
    json_object_put(root);
    Grammar *grammar = compile(builder, grammar_sequence(builder, parts, 2));
    assert_true(matches(grammar, "x\"\n</p>"));
    assert_true(matches(grammar, "x<</p>"));
    assert_false(starts(grammar, "xabc"));
    assert_false(starts(grammar, "1"));
    grammar_free(grammar);
}

static void test_strings_are_valid_and_counted_in_code_points(void **state)
{
    Grammar *grammar =
        compile_schema(state, "{\"type\": \"string\", \"minLength\": 2, \"maxLength\": 2}");
    assert_true(matches(grammar, "\"\xF0\x9F\x98\x80\\ud83d\\uDE00\""));
    assert_true(matches(grammar, "\"\\/\\u0000\""));
    const char *const dead[] = {"\"\xC3\xA9\"",  "\"ab\\",        "\"ab\xC3",   "\"\xC0",
                                "\"\xE0\x80",    "\"\xED\xA0",    "\"\xF4\x90", "\"\x80",
                                "\"\n",          "\"\\x",         "\"\\udc",    "\"\\ud83da",
                                "\"\\ud83d\\u0", "\"\\ud83d\\udb"};
    for (size_t i = 0; i < COUNT_OF(dead); i++) {
        assert_false(starts(grammar, dead[i]));
    }
    grammar_free(grammar);
}

static void test_white_space_is_bounded(void **state)
{
    Grammar *grammar = compile_schema(state, "{\"type\": \"array\"}");
    assert_false(starts(grammar, " "));
    assert_false(starts(grammar, "[] "));
    const char *const places[] = {"[", "[1", "[1,", "[{", "[{\"a\"", "[{\"a\":", "[{\"a\":[]"};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        Matcher *matcher = matcher_create(grammar);
        assert_true(feed(matcher, places[i]));
        int run = 0;
        while (run < 1000 && feed(matcher, "\n")) {
            run++;
        }
        assert_int_equal(run, 40);
        matcher_free(matcher);
    }
    grammar_free(grammar);
}

static void test_no_branch_is_entered_that_cannot_end(void **state)
{
    Grammar *grammar = compile_ebnf(state, "root ::= \"a\" loop | \"b\" # comment\n"
                                           "  [\\x30-\\u0039]{2,3}\n"
                                           "loop ::= \"c\" loop");
    assert_false(starts(grammar, "a"));
    assert_true(matches(grammar, "b123"));
    assert_false(matches(grammar, "b1"));
    grammar_free(grammar);
}

/* Long enough that the parser forgets its states many times, and has to keep the nesting. */
static void test_deep_nesting_outlives_collections(void **state)
{
    Grammar *grammar = compile_schema(state, "{}");
    Matcher *matcher = matcher_create(grammar);
    for (int depth = 0; depth < 500; depth++) {
        assert_true(feed(matcher, depth % 3 ? "[ " : "{\"key\":"));
    }
    for (int depth = 500; depth-- > 0;) {
        assert_false(matcher_may_end(matcher));
        assert_false(feed(matcher, depth % 3 ? "}" : "]"));
        assert_true(feed(matcher, depth % 3 ? "]" : "}"));
    }
    assert_true(matcher_may_end(matcher));
    matcher_free(matcher);
    grammar_free(grammar);
}

static void test_right_recursion_runs_on(void **state)
{
    Grammar *grammar = compile_ebnf(state, "root ::= [a-z] root? | \"(\" root \")\"");
    Matcher *matcher = matcher_create(grammar);
    assert_true(feed(matcher, "("));
    for (int i = 0; i < 500 * 1000; i++) {
        assert_true(matcher_accept(matcher, BYTE_TOKENIZER_AAB));
    }
    assert_true(feed(matcher, ")") && matcher_may_end(matcher));
    matcher_free(matcher);
    grammar_free(grammar);
}

/* Masks are shared between lengths while the end is further off than the longest token. */
static void test_a_long_string_ends_at_its_limit(void **state)
{
    Grammar *grammar = compile_schema(state, "{\"pattern\": \"^[ab]*xy$\", \"maxLength\": 50}");
    Matcher *matcher = matcher_create(grammar);
    assert_true(feed(matcher, "\""));
    for (int length = 0; length <= 48; length++) {
        assert_int_equal(allows(matcher, BYTE_TOKENIZER_AAB), length + 3 <= 48);
        assert_int_equal(feed(matcher, "a"), length < 48);
    }
    matcher_free(matcher);
    grammar_free(grammar);
}

static Grammar *compile_ambiguous(void **state)
{
    Buffer text = {0};
    buffer_append_text(&text, "root ::= \"a\"");
    for (int i = 0; i < 3000; i++) {
        buffer_append_text(&text, " | root root");
    }
    Grammar *grammar = compile_ebnf(state, text.data);
    buffer_free(&text);
    return grammar;
}

/* Returns how many tokens it took. */
static int exhaust(Matcher *matcher)
{
    int taken = 0;
    while (taken < 1000 && matcher_accept(matcher, 'a')) {
        taken++;
    }
    assert_in_range(taken, 1, 999);
    return taken;
}

static void test_a_matcher_past_its_limits_allows_nothing(void **state)
{
    Grammar *grammar = compile_ambiguous(state);
    Matcher *matcher = matcher_create(grammar);
    exhaust(matcher);
    uint32_t mask[MASK_WORDS];
    assert_false(matcher_fill_mask(matcher, mask));
    assert_false(matcher_may_end(matcher));
    matcher_free(matcher);
    grammar_free(grammar);
}

static void test_rewinding_forgets_even_a_limit_that_was_passed(void **state)
{
    Grammar *grammar = compile_ambiguous(state);
    Matcher *matcher = matcher_create(grammar);
    matcher_mark(matcher);
    int taken = exhaust(matcher);
    matcher_rewind(matcher);
    assert_int_equal(exhaust(matcher), taken);
    matcher_free(matcher);
    grammar_free(grammar);
}

static void test_errors_say_what_is_wrong(void **state)
{
    char deep[1000] = "root ::= ";
    memset(deep + 9, '(', 900);
    const struct {
        GrammarPart (*add)(GrammarBuilder *builder, const char *text, size_t size);
        const char *text;
        const char *message;
    } cases[] = {
        {grammar_ebnf, "start ::= \"a\"", "root is not defined"},
        {grammar_ebnf, "root ::= \"a\"\nroot ::= \"b\"", "defined twice"},
        {grammar_ebnf, "root ::= \"a", "ends too soon"},
        {grammar_ebnf, "root ::= \"a\" root", "no text can satisfy"},
        {grammar_ebnf, deep, "nested too deeply"},
        {grammar_regex, deep, "nested too deeply"},
        {grammar_regex, "a)", "closes nothing"},
        {grammar_regex, "[b-a]", "wrong order"},
        {grammar_regex, "a\\b", "\\b is not supported"},
        {grammar_regex, "\xFF", "UTF-8"},
        {grammar_regex, "(a{1000}){1000}", "too long"},
        {grammar_text_before, "", "delimiter"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        GrammarBuilder *builder = grammar_builder_create(*state);
        GrammarPart parts[] = {cases[i].add(builder, cases[i].text, strlen(cases[i].text)),
                               grammar_json_object(builder), grammar_regex(builder, "a", 1)};
        Error error;
        assert_null(grammar_compile(builder, grammar_sequence(builder, parts, 3), &error));
        assert_int_equal(error.kind, ERROR_INVALID);
        assert_error_mentions(error, cases[i].message);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_text_is_never_a_special_or_empty_token),
        cmocka_unit_test(test_a_token_part_takes_only_its_id),
        cmocka_unit_test(test_a_token_may_be_both_text_and_a_part),
        cmocka_unit_test(test_text_ends_at_the_first_delimiter),
        cmocka_unit_test(test_a_raw_string_obeys_its_schema_and_root),
        cmocka_unit_test(test_strings_are_valid_and_counted_in_code_points),
        cmocka_unit_test(test_white_space_is_bounded),
        cmocka_unit_test(test_no_branch_is_entered_that_cannot_end),
        cmocka_unit_test(test_deep_nesting_outlives_collections),
        cmocka_unit_test(test_right_recursion_runs_on),
        cmocka_unit_test(test_a_long_string_ends_at_its_limit),
        cmocka_unit_test(test_a_matcher_past_its_limits_allows_nothing),
        cmocka_unit_test(test_rewinding_forgets_even_a_limit_that_was_passed),
        cmocka_unit_test(test_errors_say_what_is_wrong),
    };
    return cmocka_run_group_tests(tests, create_vocabulary, free_vocabulary);
}
