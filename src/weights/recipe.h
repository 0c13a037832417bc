/* A checkpoint's quantization config: which modules it says are quantized. A real load decides from
 * the tensors, so this serves to refuse an unsupported method early, to cross-check them, and to
 * shape dummy weights. */
#pragma once

#include "weights/formats.h"
#include "weights/module_set.h"

/* How every refusal of a format ends. What is refused may itself be a kind of FP4 or FP8. */
#define UNSUPPORTED_FORMAT_ADVICE                                                                 \
    "which is not supported: use the 16-bit model with --quantization nvfp4, or a checkpoint in " \
    "plain NVFP4 (groups of 16), MXFP4, MXFP8 or FP8 (E4M3, scaled as a whole, by row or in "     \
    "128x128 blocks)"

#define RECIPE_FILE_NAME "hf_quant_config.json"

typedef enum {
    RECIPE_NONE, /* no weight is quantized, though the KV cache may be */
    RECIPE_MODELOPT,
    RECIPE_COMPRESSED_TENSORS,
    RECIPE_MXFP4_EXPERTS, /* the ways of gpt-oss, DeepSeek and MiMo */
    RECIPE_FP8,           /* quant_method "fp8" for all the layers */
} RecipeMethod;

/* A zeroed Recipe quantizes nothing. */
typedef struct {
    RecipeMethod method;
    bool quantized; /* the config says that some of the matrices that we run are quantized */
    bool says_csf;  /* of all the routed experts' scales */
    ModuleSet in_format[FORMAT_COUNT];
    ModuleSet excluded;
} Recipe;

/* Reads the quantization_config of `config`, which is the folder's config.json, or else the
 * folder's hf_quant_config.json. Any weights but FP4 and FP8 are refused by name. */
bool recipe_read(const char *folder, const Json *config, Recipe *recipe, Error *error);

/* Whether the config quantizes any weights, even if only an n-gram table or a part that we skip. */
bool recipe_exists(const Recipe *recipe);

/* Whether it gives this format to any matrix that we run. */
bool recipe_uses(const Recipe *recipe, Format format);

/* The format of a linear module, such as "model.layers.0.mlp.experts.3.up_proj" or "lm_head":
 * a quantized one, or `unquantized`. Token embeddings are not linear modules: do not ask for them.
 */
Format recipe_format(const Recipe *recipe, const char *module, Format unquantized);

void recipe_free(Recipe *recipe);

/* The quantization_config of a config.json, at either level. Borrowed, or NULL. */
Json *recipe_settings(const Json *config);

/* A copy of those settings, as they were before a CSF serving directory was made of the model. */
Json *recipe_original_settings(const Json *settings);
