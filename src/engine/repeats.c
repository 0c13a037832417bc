#include "engine/repeats.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"

enum {
    MIN_BUCKETS = 1 << 10,
    MAX_BUCKETS = 1 << 18,
    /* These bound the time of a look-up, however much the text repeats itself. */
    MAX_CANDIDATES = 32,
    MAX_MATCH = 64,
};

static int32_t *bucket_of(const Repeats *repeats, int end)
{
    uint64_t hash = 0;
    for (int position = end - repeats->gram; position < end; position++) {
        hash = random_mix(hash + (uint32_t)repeats->tokens[position] + 1);
    }
    return &repeats->latest[hash & (repeats->buckets - 1)];
}

/* The last run is left out, as no token follows it yet. */
static void index_runs(Repeats *repeats, int length)
{
    for (; repeats->indexed < length; repeats->indexed++) {
        int32_t *bucket = bucket_of(repeats, repeats->indexed);
        repeats->earlier[repeats->indexed] = *bucket;
        *bucket = repeats->indexed;
    }
}

void repeats_init(Repeats *repeats, const int32_t *tokens, int length, int max_length, int gram)
{
    assert(gram >= 1 && gram <= REPEATS_MAX_GRAM);
    uint32_t buckets = MIN_BUCKETS;
    while (buckets < (uint32_t)MIN(length, MAX_BUCKETS)) {
        buckets *= 2;
    }
    *repeats = (Repeats){
        .tokens = tokens,
        .gram = gram,
        .latest = memory_new(buckets, sizeof *repeats->latest),
        .earlier = memory_new(max_length, sizeof *repeats->earlier),
        .buckets = buckets,
        .indexed = gram,
    };
    index_runs(repeats, length);
}

void repeats_free(Repeats *repeats)
{
    free(repeats->latest);
    free(repeats->earlier);
}

static int match_length(const int32_t *tokens, int end, int length)
{
    int count = 0;
    while (count < MIN(end, MAX_MATCH) && tokens[end - 1 - count] == tokens[length - 1 - count]) {
        count++;
    }
    return count;
}

/* Takes the longest match. Among equals the last match goes on, and otherwise the latest wins. */
static int find_match(Repeats *repeats, int length)
{
    int best = 0;
    if (repeats->distance > 0) {
        best = match_length(repeats->tokens, length - repeats->distance, length);
    }
    int end = *bucket_of(repeats, length);
    for (int tried = 0; end > 0 && tried < MAX_CANDIDATES && best < MAX_MATCH; tried++) {
        int matched = match_length(repeats->tokens, end, length);
        if (matched > best && matched >= repeats->gram) {
            best = matched;
            repeats->distance = length - end;
        }
        end = repeats->earlier[end];
    }
    return best >= repeats->gram ? best : 0;
}

int repeats_guess(Repeats *repeats, int length, int32_t *guesses, int count)
{
    if (length <= repeats->gram) {
        return 0;
    }
    index_runs(repeats, length);
    int matched = find_match(repeats, length);
    for (int i = 0; matched > 0 && i < count; i++) {
        guesses[i] = repeats->tokens[length - repeats->distance + i % repeats->distance];
    }
    return matched;
}
