#include "server/writer.h"
#include "support/testing.h"

static void integers_are_written_in_decimal(void **state)
{
    (void)state;
    const int64_t values[] = {0, 7, -1, 10, 151935, INT64_MAX, INT64_MIN};
    Buffer json = {0};
    write_array(&json, NULL);
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        write_integer(&json, NULL, values[i]);
    }
    write_array_end(&json);
    assert_string_equal(json.data, "[0,7,-1,10,151935,9223372036854775807,-9223372036854775808]");
    buffer_free(&json);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(integers_are_written_in_decimal),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
