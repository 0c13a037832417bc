/* The memory is a table with no chaining, in which a newer prefix replaces an older one. A prompt
 * leaves a mark for each of its pages, and one for its exact end: by that the next turn is told
 * from another conversation that has the same whole pages. */
#include "engine/router.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"

enum {
    MARKS_FOR_A_PAGE = 8,
    FEWEST_MARKS = 64 * 1024,
    MOST_MARKS = 8 * 1024 * 1024,
    /* A replica is much busier with half as many requests again as another, and more than these. */
    MARGIN_TO_RESTORE = 1,
    MARGIN_TO_COMPUTE = 8,
    /* A prefix shorter than this part of the prompt is not worth following. */
    SMALLEST_PART = 4,
};

/* A prefix's hash, with its replica in place of the low bits. */
typedef uint64_t Mark;

struct Router {
    RouterOptions options;
    Mark *marks;
    size_t mark_count;
    int last_choice;
};

typedef struct {
    int replica; /* that last got it, or ROUTER_NO_REPLICA */
    int length;
    bool was_whole_prompt;
} Prefix;

Router *router_new(const RouterOptions *options)
{
    assert(options->replicas <= ROUTER_MAX_REPLICAS);
    Router *router = memory_new(1, sizeof *router);
    router->options = *options;
    router->last_choice = options->replicas - 1;
    if (options->pages > 0) {
        router->mark_count = MIN(MAX(MARKS_FOR_A_PAGE * options->pages, FEWEST_MARKS), MOST_MARKS);
        router->marks = memory_new(router->mark_count, sizeof *router->marks);
    }
    return router;
}

void router_free(Router *router)
{
    if (router) {
        free(router->marks);
        free(router);
    }
}

/* ---- Where prefixes went ---- */

static uint64_t hash_of_pages(const Chain *chain, int pages)
{
    uint64_t hash = 0;
    memcpy(&hash, chain->keys[pages].tokens.bytes, sizeof hash);
    return hash;
}

static uint64_t hash_of_whole_prompt(const Chain *chain, int length)
{
    uint64_t hash = ~hash_of_pages(chain, length / PAGE_TOKENS);
    for (int position = length / PAGE_TOKENS * PAGE_TOKENS; position < length; position++) {
        hash = random_at(hash, (uint64_t)chain->tokens[position]);
    }
    return hash;
}

static Mark *mark_for(const Router *router, uint64_t hash)
{
    return &router->marks[hash % router->mark_count];
}

static int look_up(const Router *router, uint64_t hash)
{
    Mark mark = *mark_for(router, hash);
    bool is_there = mark / ROUTER_MAX_REPLICAS == hash / ROUTER_MAX_REPLICAS;
    return is_there ? (int)(mark % ROUTER_MAX_REPLICAS) : ROUTER_NO_REPLICA;
}

static void note(Router *router, uint64_t hash, int replica)
{
    *mark_for(router, hash) = hash - hash % ROUTER_MAX_REPLICAS + replica;
}

static void note_prompt(Router *router, RoutedPrompt prompt, int replica)
{
    for (int pages = 1; pages <= prompt.length / PAGE_TOKENS; pages++) {
        note(router, hash_of_pages(prompt.chain, pages), replica);
    }
    note(router, hash_of_whole_prompt(prompt.chain, prompt.length), replica);
}

static Prefix longest_in_pages(const Router *router, RoutedPrompt prompt)
{
    for (int pages = prompt.length / PAGE_TOKENS; pages > 0; pages--) {
        int replica = look_up(router, hash_of_pages(prompt.chain, pages));
        if (replica != ROUTER_NO_REPLICA) {
            return (Prefix){.replica = replica, .length = pages * PAGE_TOKENS};
        }
    }
    return (Prefix){.replica = ROUTER_NO_REPLICA};
}

static Prefix longest_prefix(const Router *router, RoutedPrompt prompt)
{
    Prefix paged = longest_in_pages(router, prompt);
    int most = MIN(paged.length + PAGE_TOKENS - 1, prompt.length);
    for (int length = most; length >= paged.length; length--) {
        int replica = look_up(router, hash_of_whole_prompt(prompt.chain, length));
        if (replica != ROUTER_NO_REPLICA) {
            return (Prefix){replica, length, .was_whole_prompt = true};
        }
    }
    return paged;
}

/* ---- Choosing ---- */

/* Instructions serve many conversations, so every replica had better have them. */
static bool is_worth_following(Prefix prefix, RoutedPrompt prompt)
{
    return prefix.was_whole_prompt ||
           (prefix.length > prompt.instructions && prefix.length >= prompt.length / SMALLEST_PART);
}

static bool is_less_busy(ReplicaLoad a, ReplicaLoad b)
{
    return a.welcome != b.welcome ? a.welcome < b.welcome : a.requests < b.requests;
}

/* Among equals it is the first, counting round from `first`. */
static int least_busy(const Router *router, const ReplicaLoad *loads, int first)
{
    int best = first;
    for (int i = 1; i < router->options.replicas; i++) {
        int replica = (first + i) % router->options.replicas;
        best = is_less_busy(loads[replica], loads[best]) ? replica : best;
    }
    return best;
}

static bool is_much_busier(const Router *router, ReplicaLoad home, ReplicaLoad least)
{
    int margin = router->options.shares_ram ? MARGIN_TO_RESTORE : MARGIN_TO_COMPUTE;
    return home.welcome > least.welcome ||
           home.requests > least.requests + least.requests / 2 + margin;
}

static Placement choose(Router *router, RoutedPrompt prompt, Prefix prefix,
                        const ReplicaLoad *loads)
{
    int home = prefix.replica;
    if (home == ROUTER_NO_REPLICA) {
        int next = (router->last_choice + 1) % router->options.replicas;
        router->last_choice = least_busy(router, loads, next);
        return (Placement){.replica = router->last_choice, .home = ROUTER_NO_REPLICA};
    }
    int least = least_busy(router, loads, home);
    if (!is_worth_following(prefix, prompt)) {
        return (Placement){.replica = least, .home = ROUTER_NO_REPLICA};
    }
    bool moves = is_much_busier(router, loads[home], loads[least]);
    return (Placement){moves ? least : home, home, prefix.length / PAGE_TOKENS};
}

Placement router_place(Router *router, RoutedPrompt prompt, const ReplicaLoad *loads)
{
    if (!router->marks) {
        return choose(router, prompt, (Prefix){.replica = ROUTER_NO_REPLICA}, loads);
    }
    Placement placement = choose(router, prompt, longest_prefix(router, prompt), loads);
    note_prompt(router, prompt, placement.replica);
    return placement;
}
