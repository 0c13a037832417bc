/* Seeded properties of the server's reading and writing. support/requests.h says what must hold. */
#include <stdlib.h>

#include "base/random.h"
#include "server/body.h"
#include "server/writer.h"
#include "support/requests.h"
#include "support/testing.h"
#include "text/tokenizer/characters.h"
#include "weights/formats.h"

enum {
    ROUNDS = 4000,
};

#define PICK(random, array) ((array)[random_below(random, COUNT_OF(array))])

/* A body is what its route needs, then some fields, most of them with a value that makes sense. */
static const struct {
    const char *path;
    const char *needed;
} ROUTES[] = {
    {"/v1/chat/completions", "\"messages\":[{\"role\":\"user\",\"content\":\"h\\u00e9\"}]"},
    {"/v1/completions", "\"prompt\":\"h\\u00e9\\u0000<end>\""},
    {"/v1/completions", "\"echo\":true,\"prompt\":[[1,200,259],\"b\"]"},
    {"/v1/messages", "\"messages\":[{\"role\":\"user\",\"content\":\"a\"}]"},
    {"/v1/messages", "\"tools\":[{\"name\":\"f\"}],\"messages\":[{\"role\":\"user\"}]"},
    {"/v1/messages/count_tokens", "\"messages\":[{\"role\":\"user\"}]"},
    {"/v1/responses", "\"input\":\"a\",\"tools\":[{\"type\":\"function\",\"name\":\"f\"}]"},
    {"/v1/responses", "\"input\":\"a\",\"tools\":[{\"type\":\"custom\",\"name\":\"f\"}]"},
    {"/v1/responses/input_tokens", "\"input\":\"a\""},
    {"/tokenize", "\"prompt\":\"a\""},
    {"/detokenize", "\"tokens\":[195,169,195,256]"},
};

static const struct {
    const char *key;
    const char *value;
} FIELDS[] = {
    {"model", "\"rig\""},
    {"messages", "[{\"role\":\"assistant\",\"content\":null,\"reasoning\":\"r\",\"tool_calls\":"
                 "[{\"function\":{\"name\":\"f\",\"arguments\":\"{}\"}}]}]"},
    {"messages", "[{\"role\":\"user\",\"content\":[{\"type\":\"text\",\"text\":\"t\"},\"u\"]}]"},
    {"prompt", "[1,2,3]"},
    {"tokens", "[]"},
    {"n", "3"},
    {"max_tokens", "0"},
    {"max_completion_tokens", "5"},
    {"min_tokens", "2"},
    {"temperature", "0.5"},
    {"top_k", "-1"},
    {"seed", "18446744073709551615"},
    {"logit_bias", "{\"7\":-100,\"07\":1e99}"},
    {"stop", "[\"ab\",\"\\u00e9\",\"b\"]"},
    {"stop_token_ids", "[97,98]"},
    {"include_stop_str_in_output", "true"},
    {"skip_special_tokens", "false"},
    {"logprobs", "true"},
    {"logprobs", "20"},
    {"top_logprobs", "3"},
    {"stream", "true"},
    {"stream_options", "{\"include_usage\":true,\"continuous_usage_stats\":true}"},
    {"return_token_ids", "true"},
    {"return_token_strs", "true"},
    {"tools", "[{\"type\":\"function\",\"function\":{\"name\":\"f\"}}]"},
    {"tools",
     "[{\"type\":\"namespace\",\"name\":\"n\",\"tools\":[{\"type\":\"custom\",\"name\":\"f\"}]}]"},
    {"system", "[{\"type\":\"text\",\"text\":\"s\"}]"},
    {"messages",
     "[{\"role\":\"assistant\",\"content\":[{\"type\":\"thinking\",\"signature\":\"nybble:r\"},"
     "{\"type\":\"tool_use\",\"id\":\"1\",\"name\":\"f\"}]},{\"role\":\"user\",\"content\":"
     "[{\"type\":\"tool_result\",\"tool_use_id\":\"1\"}]},{\"role\":\"system\"}]"},
    {"stop_sequences", "[\"ba\"]"},
    {"thinking", "{\"type\":\"adaptive\",\"display\":\"omitted\"}"},
    {"output_config", "{\"effort\":\"low\"}"},
    {"input",
     "[{\"type\":\"reasoning\",\"summary\":[\"r\"]},{\"type\":\"custom_tool_call\","
     "\"call_id\":\"1\",\"name\":\"f\"},{\"type\":\"function_call_output\",\"call_id\":\"1\"}]"},
    {"input", "[{\"id\":\"msg_0_0\"}]"},
    {"instructions", "\"i\""},
    {"metadata", "{\"a\":[0.1,1e999,null,true]}"},
    {"include", "[\"reasoning.encrypted_content\",null]"},
    {"store", "false"},
    {"tool_choice", "\"none\""},
    {"chat_template_kwargs", "{\"x\":[1.5,{}]}"},
    {"reasoning_effort", "\"low\""},
    {"continue_final_message", "true"},
    {"response_format", "{\"type\":\"text\"}"},
};

static const char *const ODD_VALUES[] = {
    "null",
    "false",
    "-1",
    "1.5",
    "1e999",
    "NaN",
    "\"\"",
    "\"\\ud800\"",
    "\"\\u0000\"",
    "[]",
    "[null]",
    "[[]]",
    "[[-1]]",
    "{}",
    "[{}]",
    "{\"\":1}",
    "-Infinity",
    "99999999999999999999",
    "\"\xed\xa0\x80\"",
};

static void make_body(Random *random, const char *needed, Buffer *body)
{
    buffer_printf(body, "{%s", needed);
    for (uint32_t count = random_below(random, 7); count > 0; count--) {
        size_t field = random_below(random, COUNT_OF(FIELDS));
        const char *value = FIELDS[field].value;
        if (random_below(random, 4) == 0) {
            value = random_below(random, 2) ? PICK(random, ODD_VALUES) : PICK(random, FIELDS).value;
        }
        buffer_printf(body, ",\"%s\":%s", FIELDS[field].key, value);
    }
    buffer_append_byte(body, '}');
    if (random_below(random, 8) == 0) {
        body->data[random_below(random, body->size)] = (char)random_next(random);
    }
}

static void run_random_bodies(bool in_harmony)
{
    RequestRig rig;
    request_rig_open(&rig, in_harmony);
    Random random = {.seed = 1};
    for (size_t route = 0; route < COUNT_OF(ROUTES); route++) {
        int accepted = 0;
        for (int round = 0; round < ROUNDS; round++) {
            Buffer body = {0};
            make_body(&random, ROUTES[route].needed, &body);
            accepted += request_rig_run(&rig, ROUTES[route].path, body.data, body.size);
            buffer_free(&body);
        }
        assert_in_range(accepted, ROUNDS / 10, ROUNDS - ROUNDS / 10);
    }
    request_rig_close(&rig);
}

static void any_body_is_refused_or_answered_in_json(void **state)
{
    (void)state;
    run_random_bodies(false);
    run_random_bodies(true);
}

static void written_text_reads_back(void **state)
{
    (void)state;
    static const int32_t FIRST_OF_RANGE[] = {0, 0x20, 0x70, 0x2020, 0xFFE0, 0x1F600};
    Random random = {.seed = 2};
    for (int round = 0; round < ROUNDS; round++) {
        Buffer text = {0};
        Buffer json = {0};
        for (uint32_t count = random_below(&random, 12); count > 0; count--) {
            int32_t first = PICK(&random, FIRST_OF_RANGE);
            character_append(&text, first + (int32_t)random_below(&random, 64));
        }
        write_text(&json, NULL, buffer_text(&text), text.size);
        Error error = {0};
        Json *read = json_parse(json.data, json.size, &error);
        assert_ok(read, error);
        assert_int_equal(json_object_get_string_len(read), text.size);
        assert_memory_equal(json_object_get_string(read), buffer_text(&text), text.size);
        json_object_put(read);
        buffer_free(&text);
        buffer_free(&json);
    }
}

static void written_floats_read_back_exactly(void **state)
{
    (void)state;
    Random random = {.seed = 3};
    for (int round = 0; round < ROUNDS; round++) {
        float value = float_from_bits((uint32_t)random_next(&random));
        if (isfinite(value)) {
            Buffer json = {0};
            write_float(&json, NULL, value);
            assert_true(strtod(json.data, NULL) == (double)value);
            buffer_free(&json);
        }
    }
}

static void a_body_of_countless_objects_is_not_parsed(void **state)
{
    (void)state;
    RequestRig rig;
    request_rig_open(&rig, false);
    for (int quoted = 0; quoted < 2; quoted++) {
        Buffer body = {0};
        buffer_printf(&body, "{\"prompt\":\"a\",\"other\":%s", quoted ? "\"\\\"" : "[");
        for (int i = 0; i < BODY_MAX_CONTAINERS; i++) {
            buffer_append_text(&body, "[],");
        }
        buffer_append_text(&body, quoted ? "\"}" : "0]}");
        assert_int_equal(request_rig_run(&rig, "/tokenize", body.data, body.size), quoted);
        buffer_free(&body);
    }
    request_rig_close(&rig);
}

static void long_stop_strings_are_limited_over_all_choices(void **state)
{
    (void)state;
    RequestRig rig;
    request_rig_open(&rig, false);
    int most = JOB_MAX_ALL_STOP_BYTES / JOB_MAX_STOPS / JOB_MAX_STOP_BYTES;
    for (int n = most; n <= most + 1; n++) {
        Buffer body = {0};
        buffer_printf(&body, "{\"prompt\":\"a\",\"n\":%d,\"stop\":[", n);
        for (int i = 0; i < JOB_MAX_STOPS; i++) {
            buffer_printf(&body, "%s\"%0*d\"", i > 0 ? "," : "", JOB_MAX_STOP_BYTES, i);
        }
        buffer_append_text(&body, "]}");
        assert_int_equal(request_rig_run(&rig, "/v1/completions", body.data, body.size), n == most);
        buffer_free(&body);
    }
    request_rig_close(&rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_body_is_refused_or_answered_in_json),
        cmocka_unit_test(written_text_reads_back),
        cmocka_unit_test(written_floats_read_back_exactly),
        cmocka_unit_test(a_body_of_countless_objects_is_not_parsed),
        cmocka_unit_test(long_stop_strings_are_limited_over_all_choices),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
