/* The simulator: the real scheduler with a fake device, clock and disk. Settings, arrivals,
 * cancels, restarts and the speed and failures of storage are all
 * drawn from one seed. `test_scheduler FIRST COUNT` runs other seeds, or replays one.
 *
 * It checks with assert(), as the scheduler does, so that every failure prints its seed. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "engine/scheduler_internal.h"
#include "support/simulation.h"
#include "support/testing.h"

static char failure_note[80]; /* for the signal handler */

static void print_failure_note(int signal_number)
{
    ssize_t written = write(STDERR_FILENO, failure_note, strlen(failure_note));
    _exit(written < 0 ? 1 : 128 + signal_number);
}

static int end_of_offers(const Tiers *tiers)
{
    return (tiers->first_offer + tiers->offer_count) % MAX(tiers->offer_capacity, 1);
}

static bool start_step(Simulation *simulation)
{
    FakeEngine *engine = &simulation->engine;
    fake_engine_finish_errands(engine);
    for (int i = 0; i < simulation->client_count; i++) {
        Client *client = &simulation->clients[i];
        if (client->sequence) {
            client->before = *client->sequence;
        }
    }
    const Tiers *tiers = scheduler_tiers(engine->scheduler);
    int offers_end = end_of_offers(tiers);
    simulation->tiers_held_pool = tiers_hold_pool(tiers);
    const Step *step = fake_engine_start_step(engine);
    /* A checkpoint may also be offered, and let go again, within the planning. */
    simulation->tiers_held_pool |= end_of_offers(tiers) != offers_end;
    simulation->step_count += step != NULL;
    const Step nothing = {0};
    simulation_check_images(simulation, step ? step : &nothing);
    simulation_check_plan(simulation, step ? step : &nothing);
    return simulation_cut_image(simulation, !step) || step != NULL;
}

/* Only storage can leave the device idle while there are requests, and not for long. */
static void wait_for_storage(Simulation *simulation)
{
    FakeEngine *engine = &simulation->engine;
    if (simulation->live_count == 0 || simulation->holding) {
        simulation->idle_since = engine->now;
    } else {
        assert(simulation->options.cache.ram_pages > 0);
    }
    double for_disk = TIERS_MAX_ATTEMPTS * 2 * (TIERS_FIND_SECONDS + TIERS_READ_SECONDS);
    double most = 2 * TIERS_ROOM_SECONDS + (simulation->options.cache.has_disk ? for_disk : 0);
    assert(engine->now - simulation->idle_since <= most);
    fake_engine_sleep(engine, 1);
    simulation->withheld_since = engine->now;
}

static void take_turn(Simulation *simulation)
{
    FakeEngine *engine = &simulation->engine;
    int in_flight = scheduler_steps_in_flight(engine->scheduler);
    /* Mostly as far ahead as it can go, like the engine. */
    bool starts = in_flight == 0 ||
                  (in_flight < simulation->options.steps_in_flight && !one_in(simulation, 8));
    if (starts && !scheduler_awaits_drafts(engine->scheduler) && start_step(simulation)) {
        return;
    }
    if (in_flight == 0) {
        wait_for_storage(simulation);
        return;
    }
    fake_engine_finish_step(engine);
    simulation->longest_step = MAX(simulation->longest_step, engine->last_step_seconds);
    simulation->idle_since = engine->now;
}

static void note_losses(Simulation *simulation)
{
    TierStatistics tiers = scheduler_statistics(simulation->engine.scheduler).tiers;
    see(simulation, SEEN_DISK_TIMED_OUT, tiers.disk_timeouts > 0);
    see(simulation, SEEN_CHECKPOINT_DROPPED, tiers.dropped > 0);
}

/* As after kill -9. */
static void restart(Simulation *simulation)
{
    note_losses(simulation);
    fake_engine_restart(&simulation->engine);
    simulation->holding = false;
    simulation->first_since_restart = simulation->client_count;
}

static void simulate(Campaign *campaign, uint64_t seed)
{
    Simulation *simulation = memory_new(1, sizeof *simulation);
    simulation->campaign = campaign;
    simulation->random.seed = seed;
    simulation_choose_settings(simulation);
    int clients = MAX(simulation->workload->clients, between(simulation, 1, USUAL_CLIENTS));
    int arrival_gap = within(simulation, simulation->workload->arrival_gap);
    int cancel_gap = one_in(simulation, 2) ? between(simulation, 10, 200) : 0;
    int hold_gap = one_in(simulation, 8) ? 50 : 0;

    for (int turn = 0; simulation->client_count < clients || simulation->live_count > 0; turn++) {
        assert(turn < MAX_TURNS);
        if (simulation->live_count == 0 && simulation->options.cache.has_disk &&
            one_in(simulation, 30)) {
            restart(simulation);
        }
        while (simulation->client_count < clients && simulation_may_arrive(simulation) &&
               one_in(simulation, arrival_gap)) {
            simulation_arrive(simulation);
        }
        if (cancel_gap && simulation->client_count > 0 && one_in(simulation, cancel_gap)) {
            simulation_cancel_someone(simulation);
        }
        if (hold_gap && one_in(simulation, hold_gap)) {
            simulation->holding = !simulation->holding;
            scheduler_hold_decoding(simulation->engine.scheduler, simulation->holding);
        }
        take_turn(simulation);
        simulation_check_ownership(simulation);
    }
    for (int i = 0; i < clients; i++) {
        fake_answer_free(&simulation->clients[i].answer);
    }
    note_losses(simulation);
    fake_engine_close(&simulation->engine);
    simulation_free_album(simulation);
    free(simulation);
}

static void every_request_gets_what_it_would_get_alone(void **state)
{
    Campaign *campaign = *state;
    signal(SIGABRT, print_failure_note);
    signal(SIGSEGV, print_failure_note);
    for (uint64_t i = 0; i < campaign->seed_count; i++) {
        unsigned long long seed = campaign->first_seed + i;
        snprintf(failure_note, sizeof failure_note, "replay with: test_scheduler %llu 1\n", seed);
        simulate(campaign, seed);
    }
    signal(SIGABRT, SIG_DFL);
}

/* Rare cases that only long runs have met. A change to the simulator's draws moves them. */
static void rare_seeds_pass(void **state)
{
    (void)state;
    static const uint64_t SEEDS[] = {
        108535, /* a late checkpoint that the pool already has is offered, with no copy */
        126166, /* preemption merges a stream's pages with its twin's, so it starts again at once */
    };
    for (size_t i = 0; i < COUNT_OF(SEEDS); i++) {
        Campaign campaign = {.first_seed = SEEDS[i], .seed_count = 1};
        every_request_gets_what_it_would_get_alone(&(void *){&campaign});
    }
}

static void the_seeds_reached_the_hard_cases(void **state)
{
    const Campaign *campaign = *state;
    for (int situation = 0; situation < SEEN_COUNT; situation++) {
        if (campaign->seen[situation] == 0) {
            fail_msg("no seed reached situation %d", situation);
        }
    }
}

int main(int argc, char **argv)
{
    Campaign campaign = {.seed_count = 3000};
    if (argc == 3) {
        campaign.first_seed = strtoull(argv[1], NULL, 10);
        campaign.seed_count = strtoull(argv[2], NULL, 10);
        cmocka_set_test_filter("every_*");
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(every_request_gets_what_it_would_get_alone, &campaign),
        cmocka_unit_test(rare_seeds_pass),
        cmocka_unit_test_prestate(the_seeds_reached_the_hard_cases, &campaign),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
