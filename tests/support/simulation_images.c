/* The images in the simulator's prompts. */
#include <limits.h>

#include "engine/scheduler_internal.h"
#include "support/simulation.h"

static int draw(Simulation *simulation, int count)
{
    return (int)random_below(&simulation->image_random, count);
}

static void cut(PromptImage *image)
{
    Error error;
    bool is_cut = prompt_image_cut(image, &error);
    assert(is_cut);
}

static int end_of(RequestImage image)
{
    return (int)image.position + prompt_image_plan(image.image)->tokens;
}

void simulation_choose_tower(Simulation *simulation)
{
    if (simulation->random.seed % 5 != 2) {
        return;
    }
    SchedulerOptions *options = &simulation->options;
    simulation->image_random.seed = ~simulation->random.seed;
    simulation->rules.images = fake_image_rules();
    options->images = simulation->rules.images;
    options->limits = scheduler_limits_with_images(options->limits, &options->images);
    for (int size = 0; size < FAKE_IMAGE_SIZES; size++) {
        for (int look = 0; look < FAKE_IMAGE_LOOKS; look++) {
            simulation->album[size][look] = fake_image_open(size, look);
            cut(simulation->album[size][look]);
        }
    }
}

void simulation_free_album(Simulation *simulation)
{
    for (int i = 0; i < FAKE_IMAGE_SIZES * FAKE_IMAGE_LOOKS; i++) {
        prompt_image_release(simulation->album[i / FAKE_IMAGE_LOOKS][i % FAKE_IMAGE_LOOKS]);
    }
}

/* Counted through the sizes and their looks. */
static int place_in_album(const Simulation *simulation, const PromptImage *image)
{
    int i = 0;
    while (simulation->album[i / FAKE_IMAGE_LOOKS][i % FAKE_IMAGE_LOOKS] != image) {
        i++;
    }
    return i;
}

/* Now and then one is swapped for another with the same tokens. */
static int inherit(Simulation *simulation, Client *client, const Client *earlier, int prefix)
{
    int count = 0;
    for (; count < (int)earlier->request.image_count && end_of(earlier->images[count]) <= prefix;
         count++) {
        client->images[count] = earlier->images[count];
        if (draw(simulation, 8) == 0) {
            int size = place_in_album(simulation, client->images[count].image) / FAKE_IMAGE_LOOKS;
            client->images[count].image =
                simulation->album[size][draw(simulation, FAKE_IMAGE_LOOKS)];
        }
    }
    return count;
}

void simulation_add_images(Simulation *simulation, Client *client, const Client *earlier,
                           int prefix)
{
    if (!simulation->album[0][0]) {
        return;
    }
    int position = MIN(prefix, client->length);
    int count = earlier == client ? 0 : inherit(simulation, client, earlier, position);
    while (count < MAX_IMAGES && draw(simulation, 6) != 0) {
        int gap = draw(simulation, 2) * draw(simulation, 80);
        PromptImage **looks = simulation->album[draw(simulation, FAKE_IMAGE_SIZES)];
        RequestImage image = {position + gap, looks[draw(simulation, FAKE_IMAGE_LOOKS)]};
        if (end_of(image) <= client->length) {
            client->images[count++] = image;
            for (position += gap; position < end_of(image); position++) {
                client->tokens[position] = FAKE_IMAGE_TOKEN;
            }
        }
    }
    client->request.images = client->images;
    client->request.image_count = count;
}

Sequence *simulation_new_sequence(Simulation *simulation, const Request *request, Listener listener)
{
    RequestImage images[MAX_IMAGES];
    for (size_t i = 0; i < request->image_count; i++) {
        images[i] = request->images[i];
        int place = place_in_album(simulation, images[i].image);
        images[i].image = draw(simulation, 3) == 0
                              ? fake_image_open(place / FAKE_IMAGE_LOOKS, place % FAKE_IMAGE_LOOKS)
                              : prompt_image_retain(images[i].image);
    }
    Request own = *request;
    own.images = images;
    Sequence *sequence = sequence_new(&own, &simulation->rules, listener);
    for (size_t i = 0; i < request->image_count; i++) {
        prompt_image_release(images[i].image);
    }
    return sequence;
}

bool simulation_cut_image(Simulation *simulation, bool at_once)
{
    PromptImage *image = scheduler_image_to_cut(simulation->engine.scheduler);
    if (!image || (!at_once && draw(simulation, 3) != 0)) {
        return false;
    }
    cut(image);
    return true;
}

int simulation_images_agree(const Client *a, const Client *b)
{
    for (size_t i = 0;; i++) {
        int in_a = i < a->request.image_count ? (int)a->images[i].position : INT_MAX;
        int in_b = i < b->request.image_count ? (int)b->images[i].position : INT_MAX;
        if (in_a != in_b || in_a == INT_MAX || a->images[i].image != b->images[i].image) {
            return MIN(in_a, in_b);
        }
    }
}

/* As transformers counts them, from the start. */
static Drift expected_drift(const Client *client, int position)
{
    int next = 0; /* what RoPE gives the text at `counted` */
    int counted = 0;
    for (size_t i = 0; i < client->request.image_count; i++) {
        RequestImage image = client->images[i];
        const ImagePlan *plan = prompt_image_plan(image.image);
        int token = position - (int)image.position;
        if (token < 0) {
            break;
        }
        next += (int)image.position - counted;
        int across = plan->columns / 2;
        if (token < plan->tokens) {
            int time = next - position;
            return (Drift){time, time + token / across, time + token % across};
        }
        next += MAX(plan->rows / 2, across);
        counted = end_of(image);
    }
    return (Drift){next - counted, next - counted, next - counted};
}

static void check_drifts(const Client *client, const Step *step, const StepSequence *run)
{
    const StepRow *rows = step_rows(step) + run->first_row;
    for (int i = 0; i < run->row_count; i++) {
        Drift expected = expected_drift(client, rows[i].position);
        assert(memcmp(&rows[i].drift, &expected, sizeof expected) == 0);
    }
    Drift expected = expected_drift(client, rows->position / INDEX_GROUP * INDEX_GROUP);
    assert(memcmp(&run->group_drift, &expected, sizeof expected) == 0);
}

static void note_situations(Simulation *simulation, const Client *client)
{
    const Scheduler *scheduler = simulation->engine.scheduler;
    const Sequence *sequence = client->sequence;
    if (!is_running(sequence)) {
        see(simulation, SEEN_PREEMPTED_AFTER_IMAGE,
            is_running(&client->before) && sequence->images.count > 0);
        return;
    }
    if (scheduler_awaits_image(scheduler, sequence)) {
        bool is_cut =
            prompt_image_patches(encoder_next_image(&scheduler->encoder, sequence)->image);
        see(simulation, is_cut ? SEEN_WAITS_FOR_TOWER : SEEN_WAITS_FOR_DECODING, true);
        const Sequence *owner = scheduler->encoder.owner;
        assert(!is_cut || owner->priority <= sequence->priority);
    }
    for (int i = 0; i < sequence->images.count; i++) {
        const SequenceImage *image = &sequence->images.items[i];
        int cached = sequence->cached_tokens;
        see(simulation, SEEN_RESUMED_IN_IMAGE, image->position < cached && cached < image->end);
        see(simulation, SEEN_IMAGE_BEHIND_CHECKPOINT,
            image->end <= cached && !prompt_image_patches(image->image) &&
                sequence->length > sequence->prompt_length);
    }
}

void simulation_check_images(Simulation *simulation, const Step *step)
{
    if (!simulation->album[0][0]) {
        return;
    }
    const Scheduler *scheduler = simulation->engine.scheduler;
    StepPiece piece = step->piece;
    bool has_prompt_rows = step->counts.rows > step->counts.generated_rows;
    assert(piece.stages == 0 || !has_prompt_rows);
    see(simulation, SEEN_PIECE_BESIDE_STREAMS, piece.stages > 0 && step->counts.rows > 0);
    see(simulation, SEEN_STAGE_IN_PIECES, piece.first_token > 0);
    see(simulation, SEEN_FEATURES_WRAP, piece.first_token > 0 && piece.first_feature == 0);
    simulation->tower_took_turn = piece.stages > 0;
    for (int i = 0; i < simulation->client_count; i++) {
        const Client *client = &simulation->clients[i];
        if (!client->sequence) {
            continue;
        }
        note_situations(simulation, client);
        simulation->tower_took_turn |= has_prompt_rows && is_running(client->sequence) &&
                                       scheduler_encodes_next(scheduler, client->sequence);
        for (int run = 0; run < step->counts.sequences; run++) {
            if (step_sequences(step)[run].slot == client->sequence->slot) {
                check_drifts(client, step, &step_sequences(step)[run]);
            }
        }
    }
}
