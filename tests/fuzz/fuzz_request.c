/* Any bytes as the body of each POST route. They are also tried as further members of a good body:
 * json-c is not instrumented, so the fuzzer would seldom find its way past it alone. */
#include "support/requests.h"

static const char *const PATHS[] = {
    "/v1/chat/completions",
    "/v1/completions",
    "/tokenize",
    "/detokenize",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/responses",
    "/v1/responses/input_tokens",
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static RequestRig rigs[2];
    bool in_harmony = size / COUNT_OF(PATHS) % 2;
    RequestRig *rig = &rigs[in_harmony];
    if (!rig->service.rules) {
        request_rig_open(rig, in_harmony);
    }
    request_rig_run(rig, PATHS[size % COUNT_OF(PATHS)], (const char *)data, size);

    Buffer body = {0};
    buffer_append_text(&body,
                       "{\"prompt\":\"a\",\"input\":\"a\",\"messages\":[{\"role\":\"user\"}],");
    buffer_append(&body, data, size);
    buffer_append_text(&body, "\"\":0}");
    for (size_t i = 0; i < COUNT_OF(PATHS); i++) {
        request_rig_run(rig, PATHS[i], body.data, body.size);
    }
    buffer_free(&body);
    return 0;
}
