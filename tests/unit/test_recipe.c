#include <stdlib.h>

#include "base/memory.h"
#include "support/scratch.h"
#include "support/testing.h"
#include "weights/recipe.h"

/* The tests write JSON with ' for ". */
static char *with_quotes(const char *text)
{
    char *json = string_copy(text);
    for (char *quote = strchr(json, '\''); quote; quote = strchr(quote, '\'')) {
        *quote = '"';
    }
    return json;
}

static bool read_recipe(const char *config, const char *separate, Recipe *recipe, Error *error)
{
    char *folder = scratch_create();
    if (separate) {
        char *text = with_quotes(separate);
        free(scratch_write(folder, "hf_quant_config.json", text, strlen(text)));
        free(text);
    }
    char *text = with_quotes(config);
    Json *json = json_parse(text, strlen(text), error);
    assert_ok(json, *error);
    bool ok = recipe_read(folder, json, recipe, error);
    json_object_put(json);
    free(text);
    scratch_destroy(folder);
    return ok;
}

static Format format_of(const char *config, const char *separate, const char *module)
{
    Recipe recipe;
    Error error = {0};
    assert_ok(read_recipe(config, separate, &recipe, &error), error);
    Format format = recipe_format(&recipe, module, FORMAT_F16);
    recipe_free(&recipe);
    return format;
}

static bool is_quantized(const char *config, const char *separate, const char *module)
{
    Format format = format_of(config, separate, module);
    assert_true(format == FORMAT_F16 || format == FORMAT_NVFP4);
    return format == FORMAT_NVFP4;
}

static void exclusions_match_whole_parts_of_a_name(void **state)
{
    (void)state;
    const char *config =
        "{'quantization_config': {'quant_method': 'modelopt', 'quant_algo': 'NVFP4',"
        " 'ignore': ['lm_head', '*.mlp.gate', 'model.layers.1', 'o_proj',"
        " 'model.layers.2.self_attn*']}}";
    assert_false(is_quantized(config, NULL, "lm_head"));
    assert_false(is_quantized(config, NULL, "model.layers.0.mlp.gate"));
    assert_true(is_quantized(config, NULL, "model.layers.0.mlp.gate_proj"));
    assert_false(is_quantized(config, NULL, "model.layers.1.mlp.up_proj"));
    assert_true(is_quantized(config, NULL, "model.layers.10.mlp.up_proj"));
    assert_false(is_quantized(config, NULL, "model.layers.0.self_attn.o_proj"));
    assert_false(is_quantized(config, NULL, "model.layers.2.self_attn.q_proj"));
    assert_true(is_quantized(config, NULL, "model.layers.3.self_attn.q_proj"));
}

static void reads_each_place_and_spelling(void **state)
{
    (void)state;
    const char *separate = "{'quantization': {'quant_algo': 'nvfp4', 'group_size': 16,"
                           " 'exclude_modules': ['lm_head']}}";
    assert_false(is_quantized("{}", NULL, "up_proj"));
    assert_true(is_quantized("{}", separate, "up_proj"));
    assert_false(is_quantized("{}", separate, "lm_head"));
    assert_true(is_quantized("{'quantization_config': {'quant_method': 'modelopt_fp4'}}", separate,
                             "up_proj"));
    assert_true(
        is_quantized("{'text_config': {'quantization_config': {'quant_algo': 'W4A16_NVFP4'}}}",
                     separate, "lm_head"));
    assert_false(is_quantized(
        "{}", "{'quantization': {'quant_algo': null, 'kv_cache_quant_algo': 'FP8'}}", "up_proj"));
}

static void mixed_precision_quantizes_what_it_lists(void **state)
{
    (void)state;
    const char *separate =
        "{'quantized_layers': {'layers.1.mlp.experts': {'quant_algo': 'NVFP4'}}}";
    assert_true(is_quantized("{}", separate, "layers.1.mlp.experts"));
    assert_true(is_quantized("{}", separate, "layers.1.mlp.experts.7.up_proj"));
    assert_false(is_quantized("{}", separate, "layers.1.mlp.gate"));
    assert_false(is_quantized("{}", separate, "layers.11.mlp.experts.7.up_proj"));
}

static void names_may_be_those_beside_a_vision_tower(void **state)
{
    (void)state;
    const char *mixed = "{'quantized_layers': {"
                        "'model.language_model.layers.1.mlp.experts': {'quant_algo': 'NVFP4'},"
                        "'model.language_model.layers.1.ple.ple_embedding.ngram_embedding':"
                        " {'quant_algo': 'FP8'}, 'mtp.layers.0.mlp': {'quant_algo': 'FP8_PB_WO'}}}";
    assert_true(is_quantized("{}", mixed, "model.layers.1.mlp.experts.7.up_proj"));
    assert_false(is_quantized("{}", mixed, "model.layers.2.mlp.experts.7.up_proj"));
    const char *most = "{'quant_algo': 'NVFP4', 'ignore': ['model.language_model.layers.1.mlp*']}";
    assert_false(is_quantized("{}", most, "model.layers.1.mlp.up_proj"));
    assert_true(is_quantized("{}", most, "model.layers.2.mlp.up_proj"));
}

/* Otherwise --quantization would leave all of such a checkpoint's matrices in 16 bits. */
static void fp8_in_parts_that_no_matrix_kernel_runs_quantizes_nothing(void **state)
{
    (void)state;
    static const char *const modules[] = {
        "mtp.layers.0.mlp.experts",
        "model.mtp.fc",
        "model.language_model.mtp.fc",
        "visual.blocks.0.attn.qkv",
        "model.visual.blocks.0.attn.qkv",
        "model.language_model.layers.1.ple.ple_embedding.ngram_embedding",
    };
    for (size_t i = 0; i < COUNT_OF(modules); i++) {
        char *settings =
            string_format("{'quantized_layers': {'%s': {'quant_algo': 'FP8'}}}", modules[i]);
        char *config = string_format("{'quantization_config': %s}", settings);
        Recipe recipe;
        Error error = {0};
        assert_ok(read_recipe(config, settings, &recipe, &error), error);
        assert_true(recipe_exists(&recipe));
        assert_false(recipe.quantized);
        recipe_free(&recipe);
        free(config);
        free(settings);
    }
}

#define NVFP4 "'type': 'float', 'num_bits': 4, 'group_size': 16"
#define MXFP4 "'type': 'float', 'num_bits': 4, 'group_size': 32"
#define GROUP(weights, target)                                                            \
    "{'quant_method': 'compressed-tensors', 'config_groups': {'a': {'weights': {" weights \
    "}, 'targets': ['" target "']}}}"

static void compressed_tensors_goes_by_the_most_exact_target(void **state)
{
    (void)state;
    const char *config =
        "{'quantization_config': {'quant_method': 'compressed-tensors', 'config_groups': {"
        "'a': {'weights': {" NVFP4 "}, 'targets': ['Linear', 'model.layers.1.mlp.up_proj']},"
        "'b': {'weights': {" MXFP4 "}, 'targets': ['re:model.language_model.*mlp']},"
        "'c': {'weights': {'type': 'float', 'num_bits': 8}, 'targets': ['re:mtp.*']}},"
        "'ignore': ['lm_head', 'model.layers.0.self_attn', 're:.*gate$', 're:layers']}}";
    assert_int_equal(format_of(config, NULL, "model.layers.0.self_attn.q_proj"), FORMAT_NVFP4);
    assert_int_equal(format_of(config, NULL, "model.layers.0.mlp.gate_proj"), FORMAT_MXFP4);
    assert_int_equal(format_of(config, NULL, "model.layers.1.mlp.up_proj"), FORMAT_NVFP4);
    assert_int_equal(format_of(config, NULL, "model.layers.0.mlp.gate"), FORMAT_F16);
    assert_int_equal(format_of(config, NULL, "lm_head"), FORMAT_F16);
}

static void other_methods_have_mxfp4_experts(void **state)
{
    (void)state;
    static const char *const configs[] = {
        "{'quantization_config': {'quant_method': 'mxfp4'}}",
        "{'quantization_config': {'quant_method': 'fp8', 'store_dtype': 'mxfp4'}}",
        "{'quantization_config': {'quant_method': 'fp8', 'expert_dtype': 'fp4'}}",
        "{'quantization_config': {'quant_method': 'fp8'}, 'expert_dtype': 'fp4'}",
        "{'quantization_config': {'quant_method': 'mxfp4_csf', 'checkpoint_root': '/a'}}",
    };
    for (size_t i = 0; i < COUNT_OF(configs); i++) {
        assert_int_equal(format_of(configs[i], NULL, "mlp.experts.3.up_proj"), FORMAT_MXFP4);
        assert_int_equal(format_of(configs[i], NULL, "mlp.shared_expert.up_proj"), FORMAT_F16);
    }
}

static void refuses_other_methods_by_name(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"{'quant_method': 'gptq'}", "\"gptq\", which is not supported"},
        {"{'quant_method': 'awq'}", "\"awq\", which is not supported"},
        {"{'quant_method': 'fp8', 'weight_block_size': [96, 96]}", "weight_block_size is neither"},
        {GROUP("'type': 'float', 'num_bits': 8, 'block_structure': [1, 128]", "Linear"),
         "block_structure is neither"},
        {GROUP("'type': 'int', 'num_bits': 4, 'group_size': 32", "Linear"), "INT4, which is not"},
        {GROUP("'type': 'float', 'num_bits': 8, 'group_size': 128", "Linear"),
         "FP8 with group_size 128"},
        {GROUP("'type': 'float', 'num_bits': 4, 'group_size': 64", "Linear"), "group_size 64"},
        {GROUP(NVFP4, "re:(a"), "is not a regular expression"},
        {"{'quant_method': 'compressed-tensors', 'transform_config': {'config_groups': {}}}",
         "transform_config"},
        {"{'quant_method': 'compressed-tensors', 'sparsity_config': {'format': 'sparse-bitmask'}}",
         "sparse-bitmask"},
        {"{'quant_method': 'mxfp4', 'weight_scale_encoding': 'csf0_v1'}", "\"csf0_v1\""},
        {"{'quantized_layers': {'a': {'quant_algo': 'NVFP4', 'weight_scale_encoding': 'x'}}}",
         "a: weight_scale_encoding is \"x\""},
        {"{'quant_method': 'nvfp4_csf', 'source_quantization_config': {'quant_algo': 'INT8'}}",
         "INT8"},
        {"{'quant_method': 'nvfp4_lsc'}", "nvfp4_lsc"},
        {"{'quant_method': 'modelopt', 'quant_algo': 'W4A8_AWQ'}", "W4A8_AWQ"},
        {"{'quant_algo': 'NVFP4_AWQ'}", "NVFP4_AWQ"},
        {"{'quant_algo': 'W4A8_NVFP4_FP8', 'group_size': 32}",
         "each 32 weights, which is not supported: use an export whose quant_algo is NVFP4"},
        {"{'quant_algo': 'NVFP4', 'group_size': 32}", "group_size must be 16"},
        {"{'quant_algo': 'NVFP4', 'ignore': ['a', 1]}", "ignore must be a list"},
        {"{'quant_algo': 'NVFP4', 'ignore': 'a'}", "ignore must be a list"},
        {"{'quant_algo': 'MIXED_PRECISION'}", "quantized_layers"},
        {"{'quantized_layers': {'a.b': {'quant_algo': 'MXFP6'}}}", "a.b: quant_algo is \"MXFP6\""},
        {"7", "must be an object"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char *config = string_format("{'quantization_config': %s}", cases[i][0]);
        Recipe recipe;
        Error error = {0};
        assert_false(read_recipe(config, NULL, &recipe, &error));
        assert_error_mentions(error, "config.json: quantization_config");
        assert_error_mentions(error, cases[i][1]);
        free(config);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(exclusions_match_whole_parts_of_a_name),
        cmocka_unit_test(reads_each_place_and_spelling),
        cmocka_unit_test(mixed_precision_quantizes_what_it_lists),
        cmocka_unit_test(names_may_be_those_beside_a_vision_tower),
        cmocka_unit_test(fp8_in_parts_that_no_matrix_kernel_runs_quantizes_nothing),
        cmocka_unit_test(compressed_tensors_goes_by_the_most_exact_target),
        cmocka_unit_test(other_methods_have_mxfp4_experts),
        cmocka_unit_test(refuses_other_methods_by_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
