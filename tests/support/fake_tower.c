#include "support/fake_tower.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/random.h"
#include "support/images.h"

enum {
    PATCH_SIZE = 2,
    MERGE_SIZE = 2,
    TOKEN_SIDE = PATCH_SIZE * MERGE_SIZE,
    TOKEN_BYTES = IMAGE_CHANNELS * TOKEN_SIDE * TOKEN_SIDE,
    MAX_TOKENS = 220,
    STAGES = 5,
};

ImageRules fake_image_rules(void)
{
    return (ImageRules){MAX_TOKENS, FAKE_IMAGE_TOKEN, MERGE_SIZE, TOKEN_BYTES, .stages = STAGES};
}

PromptImage *fake_image_open(int size, int look)
{
    static const int TOKENS[FAKE_IMAGE_SIZES] = {2, 8, 30, 60, 110, 190};
    int pixels = TOKENS[size] * TOKEN_SIDE * TOKEN_SIDE;
    ImageSettings settings = {
        .patch_size = PATCH_SIZE,
        .merge_size = MERGE_SIZE,
        .frames = 1,
        .side_multiple = TOKEN_SIDE,
        .min_pixels = pixels,
        .max_pixels = pixels,
    };
    Buffer file = {0};
    write_sample_image(look, &file);
    Error error;
    PromptImage *image =
        prompt_image_open(&settings, (ImageFile){(uint8_t *)file.data, file.size}, &error);
    assert(image);
    buffer_free(&file);
    return image;
}

static uint64_t hash_token(const uint8_t *pixels, int token)
{
    uint64_t words[TOKEN_BYTES / sizeof(uint64_t)];
    memcpy(words, pixels, sizeof words);
    uint64_t hash = token;
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        hash = random_at(hash, words[i]);
    }
    return hash;
}

uint64_t fake_feature_at(const Request *request, int position)
{
    for (size_t i = 0; i < request->image_count; i++) {
        const PromptImage *image = request->images[i].image;
        int token = position - (int)request->images[i].position;
        int last = prompt_image_plan(image)->tokens - 1;
        if (token >= 0 && token <= last) {
            const uint8_t *pixels = prompt_image_patches(image);
            return random_at(hash_token(pixels + token * TOKEN_BYTES, token),
                             hash_token(pixels + last * TOKEN_BYTES, last));
        }
    }
    return 0;
}

FakeTower fake_tower_new(StepCounts limits)
{
    return (FakeTower){.tokens = memory_new(limits.image_tokens, sizeof(uint64_t)),
                       .features = memory_new(step_most_features(limits), sizeof(uint64_t))};
}

void fake_tower_free(FakeTower *tower)
{
    free(tower->tokens);
    free(tower->features);
}

void fake_tower_run(FakeTower *tower, const Step *step, StepCounts limits)
{
    StepPiece piece = step->piece;
    if (piece.stages == 0) {
        return;
    }
    int tokens = piece.rows * piece.columns / (MERGE_SIZE * MERGE_SIZE);
    int end_stage = piece.first_stage + piece.stages;
    assert(tokens <= limits.image_tokens && end_stage <= STAGES);
    assert(piece.tokens > 0 &&
           piece.tokens <= MIN(limits.piece_tokens, tokens - piece.first_token));
    assert(piece.patches == piece.tokens * MERGE_SIZE * MERGE_SIZE);
    assert(piece.stages == 1 || piece.tokens == tokens);
    assert(step->counts.pixel_bytes == (piece.first_stage == 0 ? piece.tokens * TOKEN_BYTES : 0));
    if (piece.first_stage > 0 || piece.first_token > 0) {
        assert(piece.rows == tower->next.rows && piece.columns == tower->next.columns);
        assert(piece.first_stage == tower->next.first_stage);
        assert(piece.first_token == tower->next.first_token);
    }
    tower->next = piece;
    tower->next.first_token = (piece.first_token + piece.tokens) % tokens;
    tower->next.first_stage = tower->next.first_token == 0 ? end_stage : piece.first_stage;

    uint64_t *own = tower->tokens + piece.first_token;
    for (int i = 0; piece.first_stage == 0 && i < piece.tokens; i++) {
        own[i] = hash_token(step_pixels(step) + i * TOKEN_BYTES, piece.first_token + i);
    }
    for (int i = 0; end_stage == STAGES && i < piece.tokens; i++) {
        assert(piece.first_feature + i < step_most_features(limits));
        tower->features[piece.first_feature + i] = random_at(own[i], tower->tokens[tokens - 1]);
    }
}
