/* Which replica gets a request. */
#include "engine/router.h"
#include "support/testing.h"

enum {
    REPLICAS = 3,
    LONGEST = 2048,
};

typedef struct {
    int shared;  /* so many tokens begin every prompt */
    int variant; /* the others follow from this */
    int length;
    int instructions;
    const char *salt;
} Ask;

typedef struct {
    ReplicaLoad of[REPLICAS];
} Loads;

static Loads busy(int first, int second, int third)
{
    return (Loads){{{.requests = first}, {.requests = second}, {.requests = third}}};
}

static Router *open_router(bool shares_ram)
{
    return router_new(&(RouterOptions){REPLICAS, .pages = 100, .shares_ram = shares_ram});
}

static Placement place(Router *router, Ask ask, Loads loads)
{
    int32_t tokens[LONGEST];
    for (int i = 0; i < ask.length; i++) {
        tokens[i] = i < ask.shared ? i : i + 1 + ask.variant;
    }
    Chain chain;
    chain_init(&chain, tokens, ask.length, ask.length);
    chain_seed(&chain, (Digest){0}, ask.salt);
    chain_key_pages(&chain, ask.length / PAGE_TOKENS);
    Placement placement =
        router_place(router, (RoutedPrompt){&chain, ask.length, ask.instructions}, loads.of);
    chain_free(&chain);
    return placement;
}

static void new_prompts_go_to_the_least_busy_in_turn(void **state)
{
    (void)state;
    Router *router = open_router(true);
    for (int i = 0; i < 2 * REPLICAS; i++) {
        Placement placement = place(router, (Ask){.variant = i, .length = 100}, busy(0, 0, 0));
        assert_int_equal(placement.replica, i % REPLICAS);
        assert_int_equal(placement.home, ROUTER_NO_REPLICA);
    }
    assert_int_equal(place(router, (Ask){.variant = 9, .length = 100}, busy(2, 1, 2)).replica, 1);
    router_free(router);
}

static void a_turn_follows_the_one_before_whatever_their_lengths(void **state)
{
    (void)state;
    const int lengths[] = {1, 10, 63, 64, 65, 128, 200};
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        Router *router = open_router(true);
        Ask ask = {.length = lengths[i], .instructions = lengths[i] - 1};
        assert_int_equal(place(router, ask, busy(1, 1, 0)).replica, 2);
        ask.length = LONGEST;
        Placement placement = place(router, ask, busy(0, 0, 1));
        assert_int_equal(placement.replica, 2);
        assert_int_equal(placement.home, 2);
        assert_int_equal(placement.pages, lengths[i] / PAGE_TOKENS);
        ask.salt = "another";
        assert_int_equal(place(router, ask, busy(0, 1, 1)).replica, 0);
        router_free(router);
    }
}

static void it_leaves_a_replica_that_is_much_busier(void **state)
{
    (void)state;
    const struct {
        bool shares_ram;
        int least;
        int most_to_stay;
    } cases[] = {{true, 0, 1}, {true, 2, 4}, {true, 20, 31}, {false, 0, 8}, {false, 20, 38}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Router *router = open_router(cases[i].shares_ram);
        Ask ask = {.length = 500};
        int least = cases[i].least;
        int most = cases[i].most_to_stay;
        assert_int_equal(place(router, ask, busy(0, 0, 0)).replica, 0);
        assert_int_equal(place(router, ask, busy(most, least + 1, least)).replica, 0);
        Placement moved = place(router, ask, busy(most + 1, least + 1, least));
        assert_int_equal(moved.replica, 2);
        assert_int_equal(moved.home, 0);
        assert_int_equal(place(router, ask, busy(0, 0, 1)).replica, 2);
        router_free(router);
    }
}

static void it_neither_queues_nor_is_refused_while_another_has_room(void **state)
{
    (void)state;
    for (Welcome welcome = WELCOME_QUEUES; welcome <= WELCOME_REFUSED; welcome++) {
        Router *router = open_router(true);
        Ask ask = {.length = 500};
        place(router, ask, busy(0, 0, 0));
        Loads loads = {{{10, welcome}, {10, welcome}, {11, welcome}}};
        assert_int_equal(place(router, ask, loads).replica, 0);
        loads.of[2].welcome = welcome - 1;
        assert_int_equal(place(router, ask, loads).replica, 2);
        router_free(router);
    }
}

static void instructions_and_short_prefixes_only_break_ties(void **state)
{
    (void)state;
    const struct {
        Ask ask;
        bool is_followed;
    } cases[] = {
        {{.shared = 512, .length = 600, .instructions = 512}, false},
        {{.shared = 512, .length = 600, .instructions = 400}, true},
        {{.shared = 448, .length = LONGEST}, false},
        {{.shared = 512, .length = LONGEST}, true},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        Router *router = open_router(true);
        Ask ask = cases[i].ask;
        assert_int_equal(place(router, ask, busy(1, 1, 0)).replica, 2);
        ask.variant++;
        assert_int_equal(place(router, ask, busy(0, 0, 0)).replica, 2);
        ask.variant++;
        assert_int_equal(place(router, ask, busy(1, 0, 1)).replica, cases[i].is_followed ? 2 : 1);
        router_free(router);
    }
}

static void without_a_cache_only_the_load_counts(void **state)
{
    (void)state;
    Router *router = router_new(&(RouterOptions){.replicas = REPLICAS});
    assert_int_equal(place(router, (Ask){.length = 500}, busy(0, 0, 0)).replica, 0);
    assert_int_equal(place(router, (Ask){.length = 500}, busy(1, 1, 0)).replica, 2);
    router_free(router);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(new_prompts_go_to_the_least_busy_in_turn),
        cmocka_unit_test(a_turn_follows_the_one_before_whatever_their_lengths),
        cmocka_unit_test(it_leaves_a_replica_that_is_much_busier),
        cmocka_unit_test(it_neither_queues_nor_is_refused_while_another_has_room),
        cmocka_unit_test(instructions_and_short_prefixes_only_break_ties),
        cmocka_unit_test(without_a_cache_only_the_load_counts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
