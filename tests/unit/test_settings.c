/* The runtime's options, and the division of a device's memory. */
#include "engine/settings.h"
#include "support/testing.h"

#define MIB ((size_t)1024 * 1024)
#define GIB (1024 * MIB)

static void assert_refused(RuntimeOptions options, const char *flag)
{
    options.model = "any";
    Settings settings;
    Error error = {0};
    assert_false(settings_read(&options, &settings, &error));
    assert_int_equal(error.kind, ERROR_INVALID);
    assert_error_mentions(error, flag);
}

static void bad_options_name_their_flag(void **state)
{
    (void)state;
    assert_refused((RuntimeOptions){.device = "tpu"}, "--device");
    assert_refused((RuntimeOptions){.dtype = "fp8"}, "--dtype");
    assert_refused((RuntimeOptions){.load_format = "gguf"}, "--load-format");
    assert_refused((RuntimeOptions){.quantization = "awq"}, "--quantization");
    assert_refused((RuntimeOptions){.threads = -1}, "--threads");
    assert_refused((RuntimeOptions){.max_model_len = -5}, "--max-model-len");
    assert_refused((RuntimeOptions){.max_num_seqs = RUNTIME_MAX_SEQUENCES + 1}, "--max-num-seqs");
    assert_refused((RuntimeOptions){.max_num_batched_tokens = 63}, "--max-num-batched-tokens");
    assert_refused((RuntimeOptions){.gpu_memory_utilization = 1.5}, "--gpu-memory-utilization");
    assert_refused((RuntimeOptions){.gpu_memory_utilization = NAN}, "--gpu-memory-utilization");
    assert_refused((RuntimeOptions){.prefill_compute_share = 1.1}, "--prefill-compute-share");
    assert_refused((RuntimeOptions){.max_num_prefill_tokens_per_step = 63}, "-per-step");
    assert_refused((RuntimeOptions){.cache_disk = GIB}, "--cache-dir");
    assert_refused((RuntimeOptions){.cache_dir = "d", .cache_writes = "never"}, "--cache-writes");
    assert_refused((RuntimeOptions){.cache_dir = "d", .cache_ram = RUNTIME_NO_CACHE_RAM},
                   "--cache-ram");
    assert_refused((RuntimeOptions){.cache_dir = "d", .no_prefix_caching = true}, "--cache-dir");
}

static void a_model_is_all_that_is_needed(void **state)
{
    (void)state;
    RuntimeOptions options = {0};
    Settings settings;
    Error error;
    assert_false(settings_read(&options, &settings, &error));
    options.model = "any";
    assert_ok(settings_read(&options, &settings, &error), error);
    assert_int_equal(settings.device.kind, DEVICE_AUTO);
    assert_false(settings.device.float32 || settings.load.dummy);
}

static void a_default_step_has_room_for_every_stream_and_a_prompt(void **state)
{
    (void)state;
    RuntimeOptions options = {0};
    PoolFacts facts = {.device = DEVICE_CPU, .max_num_seqs = 1000};
    assert_int_equal(settings_max_num_batched_tokens(&options, &facts), 1000 + PAGE_TOKENS);
    facts.device = DEVICE_CUDA;
    assert_int_equal(settings_max_num_batched_tokens(&options, &facts), 8192);
}

static void the_context_cannot_pass_the_models(void **state)
{
    (void)state;
    ModelInfo model = {.max_positions = 4096};
    int length = 0;
    Error error;
    assert_false(
        settings_model_len(&(RuntimeOptions){.max_model_len = 4097}, &model, &length, &error));
    assert_error_mentions(error, "--max-model-len");
    model.max_positions = INT32_MAX;
    assert_ok(settings_model_len(&(RuntimeOptions){0}, &model, &length, &error), error);
    assert_int_equal(length, RUNTIME_MAX_MODEL_LEN);
}

/* A card of 80 GiB, of which other programs hold `others` and the model 20 GiB. */
static PoolFacts gpu_facts(size_t others)
{
    return (PoolFacts){
        .device = DEVICE_CUDA,
        .before = {80 * GIB, 80 * GIB - others},
        .now = {80 * GIB, 60 * GIB - others},
        .page_bytes = MIB,
        .max_num_seqs = 256,
        .max_model_len = 1024 * PAGE_TOKENS,
    };
}

static PoolSize pool_size(RuntimeOptions options, PoolFacts facts)
{
    PoolSize size;
    Error error;
    assert_ok(settings_pool_size(&options, &facts, &size, &error), error);
    return size;
}

static void the_pool_gets_the_rest_of_the_share(void **state)
{
    (void)state;
    RuntimeOptions half = {.gpu_memory_utilization = 0.5};
    assert_int_equal(pool_size((RuntimeOptions){0}, gpu_facts(0)).page_count, 52 * 1024 - 512);
    assert_int_equal(pool_size(half, gpu_facts(0)).page_count, 20 * 1024 - 512);
    assert_int_equal(pool_size(half, gpu_facts(30 * GIB)).page_count, 20 * 1024 - 512);
    assert_int_equal(pool_size(half, gpu_facts(50 * GIB)).page_count, 10 * 1024 - 64);
    half.kv_cache_memory_bytes = 40 * GIB + 1;
    assert_int_equal(pool_size(half, gpu_facts(0)).page_count, 40 * 1024);

    PoolFacts facts = gpu_facts(0);
    facts.device = DEVICE_CPU;
    assert_int_equal(pool_size((RuntimeOptions){0}, facts).page_count, 30 * 1024);
}

static void checkpoints_fill_a_gpu_but_not_the_ram(void **state)
{
    (void)state;
    PoolFacts facts = gpu_facts(0);
    facts.max_num_seqs = 2;
    assert_int_equal(pool_size((RuntimeOptions){0}, facts).page_count, 52 * 1024 - 512);
    assert_int_equal(pool_size((RuntimeOptions){.no_prefix_caching = true}, facts).page_count,
                     2048);

    facts.device = DEVICE_CPU;
    PoolSize size = pool_size((RuntimeOptions){0}, facts);
    assert_int_equal(size.max_idle_pages, 30 * 1024 / 4);
    assert_int_equal(size.page_count, 2048 + size.max_idle_pages);
    size = pool_size((RuntimeOptions){.kv_cache_memory_bytes = 40 * GIB}, facts);
    assert_int_equal(size.page_count, 40 * 1024);
    assert_int_equal(size.max_idle_pages, size.page_count);
    facts.now.available = 1024 * GIB;
    assert_int_equal(pool_size((RuntimeOptions){0}, facts).max_idle_pages, 8 * 1024);
}

static void large_slots_make_for_fewer_sequences(void **state)
{
    (void)state;
    RuntimeOptions options = {0};
    PoolFacts facts = gpu_facts(0);
    assert_int_equal(settings_max_num_seqs(&options, &facts), 256);
    facts.slot_bytes = MIB;
    assert_int_equal(settings_max_num_seqs(&options, &facts), 256);
    facts.slot_bytes = 100 * MIB;
    assert_int_equal(settings_max_num_seqs(&options, &facts), 105);
    options.kv_cache_memory_bytes = 58 * GIB;
    assert_int_equal(settings_max_num_seqs(&options, &facts), 9);
    facts.slot_bytes = 20 * GIB;
    assert_int_equal(settings_max_num_seqs(&options, &facts), 1);
    options.max_num_seqs = 300;
    assert_int_equal(settings_max_num_seqs(&options, &facts), 300);
}

static void count_line(void *context, LogLevel level, const char *text)
{
    *(int *)context += level == LOG_WARNING && strstr(text, "640") != NULL;
}

static void a_default_context_shrinks_with_a_notice(void **state)
{
    (void)state;
    int notices = 0;
    RuntimeOptions options = {
        .kv_cache_memory_bytes = 10 * MIB,
        .log = {.line = count_line, .context = &notices},
    };
    assert_int_equal(pool_size(options, gpu_facts(0)).max_model_len, 640);
    assert_int_equal(notices, 1);
}

static void assert_no_pool(RuntimeOptions options, const char *flag)
{
    PoolFacts facts = gpu_facts(0);
    PoolSize size;
    Error error = {0};
    assert_false(settings_pool_size(&options, &facts, &size, &error));
    assert_error_mentions(error, flag);
}

static void what_cannot_fit_names_the_way_out(void **state)
{
    (void)state;
    RuntimeOptions exact = {.max_model_len = 1024 * PAGE_TOKENS, .kv_cache_memory_bytes = GIB};
    assert_int_equal(pool_size(exact, gpu_facts(0)).max_model_len, exact.max_model_len);
    exact.kv_cache_memory_bytes--;
    assert_no_pool(exact, "--max-model-len");
    assert_no_pool(exact, "--kv-cache-memory-bytes");
    assert_no_pool((RuntimeOptions){.kv_cache_memory_bytes = 1}, "--kv-cache-memory-bytes");
    assert_no_pool((RuntimeOptions){.kv_cache_memory_bytes = 60 * GIB}, "--kv-cache-memory-bytes");
    assert_no_pool((RuntimeOptions){.gpu_memory_utilization = 0.2}, "--gpu-memory-utilization");
}

/* -1 for an error, which names the flag. */
static int ram_pages(RuntimeOptions options, DeviceKind device, size_t available)
{
    PoolFacts facts = {.device = device,
                       .host = {512 * GIB, available},
                       .page_bytes = MIB,
                       .slot_bytes = 10 * MIB,
                       .max_model_len = 90 * PAGE_TOKENS};
    int pages = 0;
    Error error;
    if (settings_ram_pages(&options, &facts, &pages, &error)) {
        return pages;
    }
    assert_error_mentions(error, "--cache-ram");
    return -1;
}

static void ram_is_on_beside_a_gpu_a_disk_or_replicas(void **state)
{
    (void)state;
    assert_int_equal(ram_pages((RuntimeOptions){0}, DEVICE_CUDA, 20 * GIB), 10 * 1024);
    assert_int_equal(ram_pages((RuntimeOptions){0}, DEVICE_CUDA, 500 * GIB), 64 * 1024);
    assert_int_equal(ram_pages((RuntimeOptions){0}, DEVICE_CUDA, 0), 0);
    assert_int_equal(
        ram_pages((RuntimeOptions){.cache_ram = RUNTIME_NO_CACHE_RAM}, DEVICE_CUDA, GIB), 0);
    assert_int_equal(ram_pages((RuntimeOptions){0}, DEVICE_CPU, 20 * GIB), 0);
    assert_int_equal(ram_pages((RuntimeOptions){.cache_dir = "d"}, DEVICE_CPU, 20 * GIB), 400);
    assert_int_equal(ram_pages((RuntimeOptions){.data_parallel_size = 3}, DEVICE_CPU, 20 * GIB),
                     1200);
    assert_int_equal(ram_pages((RuntimeOptions){.cache_ram = GIB}, DEVICE_CPU, 20 * GIB), 1024);
    assert_int_equal(ram_pages((RuntimeOptions){.cache_ram = 10 * MIB}, DEVICE_CPU, GIB), -1);
    assert_int_equal(ram_pages((RuntimeOptions){.cache_ram = 600 * GIB}, DEVICE_CPU, GIB), -1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bad_options_name_their_flag),
        cmocka_unit_test(a_model_is_all_that_is_needed),
        cmocka_unit_test(a_default_step_has_room_for_every_stream_and_a_prompt),
        cmocka_unit_test(the_context_cannot_pass_the_models),
        cmocka_unit_test(the_pool_gets_the_rest_of_the_share),
        cmocka_unit_test(checkpoints_fill_a_gpu_but_not_the_ram),
        cmocka_unit_test(large_slots_make_for_fewer_sequences),
        cmocka_unit_test(a_default_context_shrinks_with_a_notice),
        cmocka_unit_test(what_cannot_fit_names_the_way_out),
        cmocka_unit_test(ram_is_on_beside_a_gpu_a_disk_or_replicas),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
