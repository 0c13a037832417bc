/* What the parts of the simulator share. tests/unit/test_scheduler.c runs it. */
#pragma once

#include "base/random.h"
#include "support/fake_engine.h"
#include "support/fake_tower.h"

enum {
    USUAL_CLIENTS = 24,
    MAX_CLIENTS = 48,
    MAX_LENGTH = 80 * PAGE_TOKENS,
    MAX_ANSWER = 6 * PAGE_TOKENS,
    MAX_SLOTS = 48,
    MAX_IMAGES = 12,
    AMPLE_RAM = 1000, /* pages */
    MAX_TURNS = 100000,
};

typedef struct {
    int low;
    int high;
} Range;

typedef struct {
    Range prompt;
    Range answer;
} Role;

/* A kind of traffic. Admission leaves room to grow, so preemptions are rare unless it is chosen to
 * cause them. */
typedef struct {
    int weight; /* how many of 100 seeds have it */
    Range model_len;
    Range spare_pages; /* beyond one sequence at its longest */
    Range slots;
    Range batch;
    Range arrival_gap; /* in turns; 1 is all at once */
    int max_prompt;
    int clients;      /* 0 is up to USUAL_CLIENTS */
    bool never_stops; /* no stop token ends an answer */
    bool chats;       /* most requests begin as an earlier one did */
    int wave;         /* if not 0, so many arrive together, once all before them have ended */
    Role cast[4];     /* the first requests, if they are not like the others */
} Workload;

/* The situations that the seeds must reach, or the checks prove little. */
typedef enum {
    SEEN_PREEMPTED_IN_PROMPT,
    SEEN_PREEMPTED_WHILE_SCORING,
    SEEN_PREEMPTED_WITH_TOKEN_IN_FLIGHT,
    SEEN_PREEMPTED_IN_REPLAY,
    SEEN_YOUNGEST_WAITS_FOR_PAGE,
    SEEN_LONG_GENERATED_RUN,
    SEEN_STOPPED_WITH_ROW_IN_FLIGHT,
    SEEN_FINISHED_WHILE_PREEMPTED,
    SEEN_CANCELLED_WAITING,
    SEEN_CANCELLED_PREEMPTED,
    SEEN_CANCELLED_IN_PROMPT,
    SEEN_CANCELLED_IN_FLIGHT,
    SEEN_RESUMED_IN_PROMPT,
    SEEN_RESUMED_AFTER_RESPONSE,
    SEEN_RESUMED_AFTER_RESPONSE_THAT_RAN_ON,
    SEEN_RESUMED_AFTER_RESPONSE_AT_PAGE_END,
    SEEN_RESUMED_AFTER_PREEMPTION,
    SEEN_REPLAY_OF_EARLIER_RESPONSE,
    SEEN_WAITS_FOR_PREFIX,
    SEEN_STEP_OF_COPIES_ALONE,
    SEEN_PROMPTS_WITHHELD,
    SEEN_PROMPT_PASSED,
    SEEN_QUEUE_PASSED,
    SEEN_RESTORED,
    SEEN_RESTORED_BESIDE_SHARED_PAGES,
    SEEN_RESTORED_AFTER_PREEMPTION,
    SEEN_RESTORED_AFTER_RESTART,
    SEEN_CANCELLED_RESTORING,
    SEEN_CANCELLED_AT_DISK,
    SEEN_WAITS_FOR_RAM,
    SEEN_DISK_ASKED_AGAIN,
    SEEN_DISK_TIMED_OUT,
    SEEN_CHECKPOINT_DROPPED,
    SEEN_ENDED_BEFORE_ITS_CHECKPOINT,
    SEEN_TURN_THAT_MUST_RESUME,
    SEEN_STOPPED_AMONG_DRAFTS,
    SEEN_DRAFTS_AFTER_REPLAY,
    SEEN_DRAFTS_ACROSS_PAGES,
    SEEN_DRAFTS_BESIDE_PROMPT,
    SEEN_PIECE_BESIDE_STREAMS,
    SEEN_STAGE_IN_PIECES,
    SEEN_FEATURES_WRAP,
    SEEN_WAITS_FOR_TOWER,
    SEEN_WAITS_FOR_DECODING,
    SEEN_CANCELLED_IN_TOWER,
    SEEN_RESUMED_IN_IMAGE,
    SEEN_IMAGE_BEHIND_CHECKPOINT,
    SEEN_PREEMPTED_AFTER_IMAGE,
    SEEN_COUNT,
} Situation;

typedef struct {
    uint64_t first_seed;
    uint64_t seed_count;
    uint64_t seen[SEEN_COUNT];
} Campaign;

typedef struct Simulation Simulation;

typedef struct {
    Simulation *simulation;
    Sequence *sequence; /* NULL once it has ended */
    Sequence before;    /* as it was before the latest scheduler_plan() */
    Request request;    /* it points into the client */
    int32_t stops[2];
    StepBias biases[4];
    RequestImage images[MAX_IMAGES]; /* from the album */
    int32_t tokens[MAX_LENGTH];      /* the prompt, and the answer so far */
    bool generated[MAX_LENGTH];      /* their row types, once it has started */
    int length;
    FakeAnswer answer;
    int admitted_at;     /* in steps */
    bool preempted;      /* and no request has ended since */
    bool ran_on;         /* a step in flight read its last token */
    bool has_checkpoint; /* its response came to its own end, while it ran */
    int ended_among;     /* so many clients had arrived by then */
} Client;

struct Simulation {
    Campaign *campaign;
    Random random;
    const Workload *workload;
    SchedulerOptions options;
    RequestRules rules;
    FakeEngine engine;
    bool has_priorities;
    PromptImage *album[FAKE_IMAGE_SIZES][FAKE_IMAGE_LOOKS]; /* all cut; or NULL */
    Random image_random;     /* so that a seed has the same traffic with images as without */
    bool tower_took_turn;    /* the latest step has a piece, or ended where one was due */
    int first_since_restart; /* of the clients */
    bool holding;
    int step_count;
    bool tiers_held_pool; /* before the latest scheduler_plan() */
    double longest_step;
    double withheld_since;       /* prompts have had no rows, though they had some to compute */
    double idle_since;           /* there have been requests and no step */
    Client clients[MAX_CLIENTS]; /* oldest first */
    int client_count;
    int live_count;
};

static inline void see(Simulation *simulation, Situation situation, bool happened)
{
    simulation->campaign->seen[situation] += happened;
}

static inline int between(Simulation *simulation, int low, int high)
{
    return low + (int)random_below(&simulation->random, high - low + 1);
}

static inline int within(Simulation *simulation, Range range)
{
    return between(simulation, range.low, range.high);
}

static inline bool one_in(Simulation *simulation, int times)
{
    return between(simulation, 1, times) == 1;
}

static inline bool is_running(const Sequence *sequence)
{
    return sequence->slot != SEQUENCE_NO_SLOT;
}

static inline bool is_in_prompt(const Sequence *sequence)
{
    return is_running(sequence) && sequence->planned < sequence->prompt_length;
}

static inline bool is_at_prompt_row(const Sequence *sequence)
{
    return is_running(sequence) && !chain_is_generated(&sequence->chain, sequence->planned);
}

/* ---- simulation_traffic.c ---- */

/* Opens the engine too. */
void simulation_choose_settings(Simulation *simulation);
bool simulation_may_arrive(const Simulation *simulation);
void simulation_arrive(Simulation *simulation);
void simulation_cancel_someone(Simulation *simulation);

/* ---- simulation_images.c ---- */

/* Some seeds have a tower. This comes before the engine is opened. */
void simulation_choose_tower(Simulation *simulation);
void simulation_free_album(Simulation *simulation);

/* Its prompt begins with so many of the earlier one's tokens. */
void simulation_add_images(Simulation *simulation, Client *client, const Client *earlier,
                           int prefix);

/* Of a client's request. Some of its images are not cut yet. */
Sequence *simulation_new_sequence(Simulation *simulation, const Request *request,
                                  Listener listener);

/* As the thread that decodes does, sooner or later. Returns whether it has. */
bool simulation_cut_image(Simulation *simulation, bool at_once);

/* The first position at which their images differ, or INT_MAX. */
int simulation_images_agree(const Client *a, const Client *b);

/* After each scheduler_plan(), before the other checks. */
void simulation_check_images(Simulation *simulation, const Step *step);

/* ---- simulation_checks.c ---- */

void simulation_check_ownership(const Simulation *simulation);

/* After each scheduler_plan(), with an empty step if there was none. */
void simulation_check_plan(Simulation *simulation, const Step *step);
