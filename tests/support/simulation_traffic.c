/* The simulator's settings and clients, drawn from its seed. */
#include <math.h>

#include "engine/scheduler_internal.h"
#include "support/simulation.h"

// clang-format off
static const Workload WORKLOADS[] = {
    /* Anything, with few slots and with many. */
    {.weight = 15, .model_len = {2, 384}, .spare_pages = {0, 12}, .slots = {1, 4},
     .batch = {64, 200}, .arrival_gap = {1, 40}, .max_prompt = 384},
    {.weight = 15, .model_len = {2, 384}, .spare_pages = {0, 48}, .slots = {1, MAX_SLOTS},
     .batch = {64, 600}, .arrival_gap = {1, 40}, .max_prompt = 384},
    /* Conversations that share prefixes, with room for their checkpoints and without. */
    {.weight = 18, .model_len = {200, 1400}, .spare_pages = {0, 60}, .slots = {1, 8},
     .batch = {64, 400}, .arrival_gap = {1, 120}, .max_prompt = 1400, .chats = true},
    {.weight = 10, .model_len = {400, 640}, .spare_pages = {0, 12}, .slots = {3, 12},
     .batch = {64, 400}, .arrival_gap = {10, 60}, .max_prompt = 100, .chats = true},
    /* Next turns that preempt one another, and must compute earlier responses again. */
    {.weight = 12, .model_len = {700, 900}, .spare_pages = {2, 14}, .slots = {4, 6},
     .batch = {64, 400}, .arrival_gap = {1, 1}, .max_prompt = 20, .never_stops = true,
     .chats = true, .wave = 5},
    /* A burst of short prompts, whose answers reach the end of a page in the same step. */
    {.weight = 24, .model_len = {200, 320}, .spare_pages = {2, 12}, .slots = {8, MAX_SLOTS},
     .batch = {64, 600}, .arrival_gap = {1, 1}, .max_prompt = 1, .never_stops = true},
    /* So many streams that replays compete for the generated rows. */
    {.weight = 2, .model_len = {320, 384}, .spare_pages = {60, 90}, .slots = {30, 34},
     .batch = {64, 600}, .arrival_gap = {1, 1}, .max_prompt = 1, .never_stops = true,
     .clients = MAX_CLIENTS},
    /* A prompt takes so many steps that an older request outgrows its room. */
    {.weight = 2, .model_len = {MAX_LENGTH, MAX_LENGTH}, .spare_pages = {2, 2}, .slots = {2, 2},
     .batch = {72, 127}, .arrival_gap = {1, 1}, .max_prompt = 64, .never_stops = true,
     .cast = {{{55, 63}, {90, 200}}, {{MAX_LENGTH - 60, MAX_LENGTH - 9}, {0, 9}}}},
    /* So does a replay: the last is preempted, and starts again when the second ends. */
    {.weight = 2, .model_len = {1100, 1100}, .spare_pages = {22, 22}, .slots = {4, 4},
     .batch = {64, 128}, .arrival_gap = {1, 1}, .max_prompt = 1000, .never_stops = true,
     .cast = {{{1, 1}, {950, 999}}, {{1, 1}, {800, 831}},
              {{1, 1}, {950, 999}}, {{1, 1}, {700, 800}}}},
};
// clang-format on

/* RAM and the disk are often too small even for one checkpoint. */
static void choose_tiers(Simulation *simulation, CacheOptions *cache)
{
    if (one_in(simulation, 3)) {
        return;
    }
    cache->ram_pages = between(simulation, 1, cache->page_count * (one_in(simulation, 2) ? 1 : 3));
    cache->ram_pages = one_in(simulation, 3) ? AMPLE_RAM : cache->ram_pages;
    cache->has_disk = !one_in(simulation, 3);
    cache->writes_on_evict = one_in(simulation, 2);
}

static void choose_fairness(Simulation *simulation, Fairness *fairness)
{
    fairness->prefill_share = 0.2 * between(simulation, 0, 5);
    fairness->max_prefill_rows = one_in(simulation, 3) ? between(simulation, 64, 200) : 0;
    fairness->lanes = between(simulation, 0, 3);
    simulation->has_priorities = one_in(simulation, 4);
}

static void choose_weather(Simulation *simulation, FakeWeather *weather)
{
    static const double SECONDS[] = {0, 0.002, 0.02, 0.02, 0.3, 3, 50, INFINITY};
    for (int kind = 0; kind < ERRAND_KINDS; kind++) {
        bool is_copy = kind == ERRAND_SPILL || kind == ERRAND_FETCH;
        int slowest = is_copy || !one_in(simulation, 3) ? 4 : (int)COUNT_OF(SECONDS) - 1;
        weather->seconds[kind] = SECONDS[between(simulation, 0, slowest)];
    }
    weather->stall_in = one_in(simulation, 4) ? between(simulation, 2, 30) : 0;
    weather->fail_in = one_in(simulation, 3) ? between(simulation, 1, 6) : 0;
}

/* By the seed itself and with no draw, so that a seed has the same traffic with drafts as without.
 */
static void choose_speculation(Simulation *simulation)
{
    uint64_t seed = simulation->random.seed;
    if (seed % 4 != 3) {
        return;
    }
    Random random = {.seed = ~seed};
    SchedulerOptions *options = &simulation->options;
    options->speculation = (Speculation){
        .source = random_below(&random, 4) == 0 ? DRAFTS_FROM_REPEATS : DRAFTS_FROM_DEVICE,
        .most = 1 + (int)random_below(&random, STEP_MAX_DRAFTS),
        .is_pinned = random_below(&random, 2) == 0,
        .gram = 1,
    };
    options->limits = scheduler_limits_with_drafts(options->limits, options->speculation.most);
}

void simulation_choose_settings(Simulation *simulation)
{
    const Workload *workload = WORKLOADS;
    for (int draw = between(simulation, 1, 100); draw > workload->weight; workload++) {
        draw -= workload->weight;
    }
    int model_len = within(simulation, workload->model_len);
    int slots = within(simulation, workload->slots);
    int batch = one_in(simulation, 8) ? workload->batch.low : within(simulation, workload->batch);
    simulation->workload = workload;
    simulation->rules = fake_rules(model_len);
    CacheOptions *cache = &simulation->options.cache;
    cache->page_count =
        DIVIDE_UP(model_len, PAGE_TOKENS) + within(simulation, workload->spare_pages);
    cache->snapshot_pages = one_in(simulation, 3) ? 0 : between(simulation, 1, 4);
    cache->max_idle_pages = one_in(simulation, 4) ? between(simulation, 1, 20) : 0;
    cache->disabled = one_in(simulation, 10);
    simulation->options.limits = scheduler_limits(slots, batch, model_len, cache);
    simulation->options.steps_in_flight = between(simulation, 1, 2);
    choose_speculation(simulation);
    simulation_choose_tower(simulation);
    choose_tiers(simulation, cache);
    choose_fairness(simulation, &simulation->options.fairness);
    int disk_pages = between(simulation, 1, 8 * cache->page_count);
    fake_engine_open(&simulation->engine, &simulation->options, disk_pages,
                     random_next(&simulation->random));
    choose_weather(simulation, fake_storage_weather(simulation->engine.storage));
}

static void on_event(void *context, const Event *event)
{
    Client *client = context;
    Simulation *simulation = client->simulation;
    const Sequence *sequence = client->sequence;
    fake_answer_receive(&client->answer, event);
    assert(event->cached_tokens == sequence->cached_tokens);
    if (event->kind == EVENT_TOKEN) {
        client->generated[client->length] = true;
        client->tokens[client->length++] = event->token;
    }
    if (event->kind == EVENT_TOKEN && event->finish != FINISH_NONE) {
        bool has_state = !is_running(sequence) || sequence->planned >= client->length - 1;
        client->has_checkpoint = has_state && client->length - 1 > sequence->prompt_length;
        client->ended_among = simulation->client_count;
        client->ran_on = sequence->steps_in_flight > 0;
        see(simulation, SEEN_STOPPED_WITH_ROW_IN_FLIGHT, sequence->steps_in_flight > 0);
        const StepDrafts *drafts = &sequence->drafts.next;
        int place = event->position - drafts->position;
        see(simulation, SEEN_STOPPED_AMONG_DRAFTS,
            event->finish == FINISH_STOP && place > 0 && place + 1 < drafts->count);
        see(simulation, SEEN_FINISHED_WHILE_PREEMPTED, sequence->slot == SEQUENCE_NO_SLOT);
    }
    if (event->kind == EVENT_END) {
        client->sequence = NULL;
        simulation->live_count--;
        for (int i = 0; i < simulation->client_count; i++) {
            simulation->clients[i].preempted = false;
        }
    }
}

/* Often at the edge of a page. */
static int random_length(Simulation *simulation, int least, int most)
{
    int length = between(simulation, least, most);
    if (one_in(simulation, 2)) {
        length = ROUND_UP(length, PAGE_TOKENS) + between(simulation, -1, 1);
    }
    return MIN(MAX(length, least), most);
}

/* Mostly, the prompt is to be longer than `prefix`. */
static void choose_lengths(Simulation *simulation, Request *request, int prefix)
{
    const Workload *workload = simulation->workload;
    if (simulation->client_count < (int)COUNT_OF(workload->cast)) {
        Role role = workload->cast[simulation->client_count];
        if (role.prompt.high > 0) {
            request->prompt_length = within(simulation, role.prompt);
            request->max_tokens = within(simulation, role.answer);
            return;
        }
    }
    int model_len = simulation->rules.max_model_len;
    int longest = one_in(simulation, 2) ? workload->max_prompt : MIN(workload->max_prompt, 40);
    int prompt_length =
        random_length(simulation, MIN(prefix + 1, model_len), MIN(prefix + longest, model_len));
    int most = MIN(prompt_length + MAX_ANSWER, model_len);
    request->prompt_length = prompt_length;
    if (prompt_length == model_len || one_in(simulation, 10)) {
        request->max_tokens = 0;
    } else if (most < model_len || !one_in(simulation, 4)) {
        request->max_tokens = random_length(simulation, prompt_length + 1, most) - prompt_length;
        request->min_tokens =
            one_in(simulation, 3) ? between(simulation, 0, request->max_tokens) : 0;
    }
}

static Request random_request(Simulation *simulation, int prefix)
{
    Request request = request_new(&simulation->rules);
    choose_lengths(simulation, &request, prefix);
    request.ignore_eos = simulation->workload->never_stops || one_in(simulation, 2);
    request.seed = random_next(&simulation->random);
    request.sampling = (Sampling){
        .temperature = 0.5F * (float)between(simulation, 0, 3),
        .top_k = between(simulation, -1, 5),
        .top_p = 0.25F * (float)between(simulation, 1, 4),
        .min_p = 0.25F * (float)between(simulation, 0, 2),
        .repetition_penalty = 0.5F * (float)between(simulation, 1, 3),
        .frequency_penalty = (float)between(simulation, -1, 1),
        .presence_penalty = (float)between(simulation, -1, 1),
    };
    request.top_logprobs = between(simulation, STEP_NO_LOGPROBS, 2);
    request.prompt_logprobs = STEP_NO_LOGPROBS;
    if (one_in(simulation, simulation->workload->chats ? 12 : 3)) {
        request.prompt_logprobs = between(simulation, 0, 2);
    }
    for (int i = 0; i < BOUNDARY_COUNT; i++) {
        request.boundaries[i] =
            between(simulation, 0, 1) * between(simulation, 0, (int)request.prompt_length);
    }
    request.priority = simulation->has_priorities ? between(simulation, -1, 1) : 0;
    request.cache_salt = one_in(simulation, 8) ? "other" : NULL;
    return request;
}

/* A next turn, a retry, or an edit of an earlier request, whether or not that one has ended. */
static void choose_prompt(Simulation *simulation, Client *client)
{
    int known = simulation->client_count;
    const Client *earlier = client;
    if (simulation->workload->chats && known > 0 && !one_in(simulation, 6)) {
        earlier = &simulation->clients[between(simulation, MAX(known - 6, 0), known - 1)];
    }
    int prompt_length = (int)earlier->request.prompt_length;
    const int prefixes[] = {earlier->length, earlier->length, prompt_length,
                            between(simulation, 0, earlier->length)};
    int prefix = prefixes[between(simulation, 0, COUNT_OF(prefixes) - 1)];
    if (earlier != client && one_in(simulation, 6)) {
        prefix = prompt_length;
        client->request = earlier->request;
        client->request.seed += between(simulation, 0, 1);
    } else {
        client->request = random_request(simulation, prefix);
    }
    client->request.prompt = client->tokens;
    client->length = (int)client->request.prompt_length;
    for (int i = 0; i < client->length; i++) {
        client->tokens[i] =
            i < prefix ? earlier->tokens[i] : between(simulation, 0, FAKE_VOCABULARY - 1);
    }
    simulation_add_images(simulation, client, earlier, prefix);
}

/* From few tokens, so that stop tokens, the end token and biases coincide. */
static void choose_stops_and_biases(Simulation *simulation, Client *client)
{
    Request *request = &client->request;
    if (!simulation->workload->never_stops) {
        request->stop_token_count = between(simulation, 0, COUNT_OF(client->stops));
    }
    request->logit_bias_count = between(simulation, 0, COUNT_OF(client->biases));
    for (size_t i = 0; i < request->stop_token_count; i++) {
        client->stops[i] = FAKE_END_TOKEN + between(simulation, -2, 2);
    }
    for (size_t i = 0; i < request->logit_bias_count; i++) {
        client->biases[i].token = FAKE_END_TOKEN + between(simulation, -2, 2);
        client->biases[i].bias = (float)between(simulation, 1, 100);
    }
    request->stop_token_ids = client->stops;
    request->logit_bias = client->biases;
}

void simulation_arrive(Simulation *simulation)
{
    Client *client = &simulation->clients[simulation->client_count];
    client->simulation = simulation;
    choose_prompt(simulation, client);
    if (!client->request.logit_bias) { /* a retry keeps its own, and may get the same answer */
        choose_stops_and_biases(simulation, client);
    }
    const Request *request = &client->request;
    Error error;
    bool valid = request_check(request, &simulation->rules, &error);
    assert(valid);
    client->sequence = simulation_new_sequence(simulation, request, (Listener){on_event, client});
    if (!simulation->options.cache.disabled) {
        sequence_hash_prompt(client->sequence, (Digest){0}, request->cache_salt);
    }
    sequence_prepare_drafts(client->sequence, &simulation->options.speculation);
    simulation->client_count++;
    simulation->live_count++;
    scheduler_add(simulation->engine.scheduler, client->sequence);
}

void simulation_cancel_someone(Simulation *simulation)
{
    Client *client = &simulation->clients[between(simulation, 0, simulation->client_count - 1)];
    const Sequence *sequence = client->sequence;
    if (sequence) {
        see(simulation, SEEN_CANCELLED_WAITING, !is_running(sequence) && !client->preempted);
        see(simulation, SEEN_CANCELLED_PREEMPTED, client->preempted);
        see(simulation, SEEN_CANCELLED_IN_PROMPT, is_in_prompt(sequence));
        see(simulation, SEEN_CANCELLED_IN_FLIGHT, sequence->steps_in_flight == 2);
        see(simulation, SEEN_CANCELLED_RESTORING, sequence_is_restoring(sequence));
        see(simulation, SEEN_CANCELLED_AT_DISK, !is_running(sequence) && sequence->claim.courier);
        see(simulation, SEEN_CANCELLED_IN_TOWER,
            encoder_is_amid(&simulation->engine.scheduler->encoder, sequence));
        scheduler_end(simulation->engine.scheduler, client->sequence, FINISH_CANCELLED, NULL);
        assert(client->answer.finish == FINISH_CANCELLED);
    }
}

bool simulation_may_arrive(const Simulation *simulation)
{
    int wave = simulation->workload->wave;
    return wave == 0 || simulation->client_count % wave != 0 || simulation->live_count == 0;
}
