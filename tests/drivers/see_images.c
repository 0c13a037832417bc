/* Asks a runtime about prompts with images, by token ids:
 *
 *     see_images OPTIONS < BATCHES
 *
 * OPTIONS is a JSON object with some fields of RuntimeOptions. Each line of input is a list of
 * requests, which run together. Each line of output has their answers. */
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "engine/runtime.h"
#include "weights/mapping.h"

typedef struct {
    Json *answer;
    RequestImage *images;
    size_t image_count;
    sem_t *ended;
} Asking;

static void fail_unless(bool ok, const Error *error)
{
    if (!ok) {
        fprintf(stderr, "%s\n", error->message);
        exit(1);
    }
}

static Json *field(const Json *object, const char *key)
{
    return json_object_object_get(object, key);
}

static int number(const Json *object, const char *key)
{
    return json_object_get_int(field(object, key));
}

static const char *text(const Json *object, const char *key)
{
    return json_object_get_string(field(object, key));
}

static void print_line(void *context, LogLevel level, const char *line)
{
    (void)context;
    (void)level;
    fprintf(stderr, "%s\n", line);
}

static Runtime *open_runtime(const Json *given)
{
    const char *rule = text(given, "module_format");
    RuntimeOptions options = {
        .model = text(given, "model"),
        .device = text(given, "device"),
        .dtype = text(given, "dtype"),
        .speculative_config = text(given, "speculative_config"),
        .cache_dir = text(given, "cache_dir"),
        .module_formats = &rule,
        .module_format_count = rule != NULL,
        .threads = number(given, "threads"),
        .tensor_parallel_size = number(given, "tensor_parallel_size"),
        .data_parallel_size = number(given, "data_parallel_size"),
        .max_num_seqs = 4,
        .max_num_batched_tokens = number(given, "max_num_batched_tokens"),
        .kv_cache_memory_bytes = 64 << 20,
        .language_model_only = number(given, "language_model_only"),
        .share_gpu = number(given, "share_gpu"),
        .skip_text = true,
        .log.line = print_line,
    };
    Error error;
    Runtime *runtime = runtime_open(&options, &error);
    fail_unless(runtime, &error);
    return runtime;
}

static void on_event(void *context, const Event *event)
{
    Asking *asking = context;
    fail_unless(!event->error, event->error);
    if (event->kind == EVENT_END) {
        json_object_object_add(asking->answer, "cached", json_object_new_int(event->cached_tokens));
        sem_post(asking->ended);
        return;
    }
    if (event->kind == EVENT_TOKEN) {
        json_object_array_add(field(asking->answer, "tokens"), json_object_new_int(event->token));
    }
    json_object_array_add(field(asking->answer, "logprobs"),
                          json_object_new_double(event->logprobs->chosen.logprob));
}

static RequestImage open_image(const Sight *sight, const Json *given)
{
    Mapping file;
    Error error;
    fail_unless(sight->takes_images || error_set(&error, ERROR_INVALID, "%s", sight->why_not),
                &error);
    fail_unless(mapping_open(text(given, "path"), &file, &error), &error);
    PromptImage *image =
        prompt_image_open(&sight->settings, (ImageFile){file.bytes, file.size}, &error);
    fail_unless(image && sight_vet(sight, image, &error), &error);
    mapping_close(&file);
    return (RequestImage){number(given, "position"), image};
}

static void ask(Runtime *runtime, const Json *given, Asking *asking)
{
    Tokens prompt = {0};
    for (size_t i = 0; i < json_object_array_length(field(given, "prompt")); i++) {
        tokens_push(&prompt,
                    json_object_get_int(json_object_array_get_idx(field(given, "prompt"), i)));
    }
    asking->image_count = json_object_array_length(field(given, "images"));
    asking->images = memory_new(asking->image_count, sizeof *asking->images);
    for (size_t i = 0; i < asking->image_count; i++) {
        asking->images[i] =
            open_image(&runtime->sight, json_object_array_get_idx(field(given, "images"), i));
    }
    asking->answer = json_tokener_parse("{\"tokens\": [], \"logprobs\": []}");

    Request request = request_new(engine_rules(runtime->engine));
    request.prompt = prompt.ids;
    request.prompt_length = prompt.count;
    request.images = asking->images;
    request.image_count = asking->image_count;
    request.max_tokens = number(given, "max_tokens");
    request.ignore_eos = true;
    request.has_seed = true;
    request.sampling = SAMPLING_NEUTRAL;
    request.top_logprobs = 0;
    request.prompt_logprobs = number(given, "scores") ? 0 : STEP_NO_LOGPROBS;
    Error error;
    fail_unless(engine_submit(runtime->engine, &request, (Listener){on_event, asking}, &error),
                &error);
    tokens_free(&prompt);
}

/* Adds how many of its images were decoded, and what the engine has done so far. */
static Json *conclude(Asking *asking, EngineStatistics statistics)
{
    int decoded = 0;
    for (size_t i = 0; i < asking->image_count; i++) {
        decoded += prompt_image_patches(asking->images[i].image) != NULL;
        prompt_image_release(asking->images[i].image);
    }
    free(asking->images);
    json_object_object_add(asking->answer, "decoded", json_object_new_int(decoded));
    json_object_object_add(asking->answer, "encoded",
                           json_object_new_uint64(statistics.encoded_images));
    json_object_object_add(asking->answer, "drafts", json_object_new_uint64(statistics.drafts));
    return asking->answer;
}

static void run_batch(Runtime *runtime, const Json *batch)
{
    size_t count = json_object_array_length(batch);
    Asking *askings = memory_new(count, sizeof *askings);
    sem_t ended;
    sem_init(&ended, 0, 0);
    for (size_t i = 0; i < count; i++) {
        askings[i].ended = &ended;
        ask(runtime, json_object_array_get_idx(batch, i), &askings[i]);
    }
    for (size_t i = 0; i < count; i++) {
        sem_wait(&ended);
    }
    engine_wait_idle(runtime->engine);
    Json *answers = json_object_new_array();
    for (size_t i = 0; i < count; i++) {
        json_object_array_add(answers, conclude(&askings[i], engine_statistics(runtime->engine)));
    }
    puts(json_object_to_json_string(answers));
    json_object_put(answers);
    sem_destroy(&ended);
    free(askings);
}

int main(int argc, char **argv)
{
    Json *options = argc == 2 ? json_tokener_parse(argv[1]) : NULL;
    if (!options) {
        fputs("usage: see_images OPTIONS < BATCHES\n", stderr);
        return 2;
    }
    Runtime *runtime = open_runtime(options);
    char *line = NULL;
    for (size_t size = 0; getline(&line, &size, stdin) > 0;) {
        Json *batch = json_tokener_parse(line);
        run_batch(runtime, batch);
        json_object_put(batch);
    }
    free(line);
    runtime_close(runtime);
    json_object_put(options);
    return 0;
}
