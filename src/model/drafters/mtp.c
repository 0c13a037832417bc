/* Multi-token prediction: one more layer of the model's own kind. Its row at position p reads the
 * model's state there and the token at p + 1, and predicts the token at p + 2. For each further
 * draft it reads its own state, and the draft before.
 *
 * Of most rows only the keys and values are ever needed, so those are stored first, for the whole
 * step, and the layer runs in full on one row for each draft. */
#include "model/blocks/blocks.h"
#include "model/drafters/drafter.h"
#include "model/forward.h"

enum {
    USUAL_DRAFTS = 3,
};

enum {
    MODEL_STATES,
    CARRIED,
    EMBEDDED,
}; /* the buffers */

typedef struct {
    Drafter drafter;
    const Vector *embedding_norm;
    const Vector *state_norm;
    const Vector *streams_norm; /* in its place, over all streams as one */
    const Weight *projection;
    const Weight *embedding_projection;
} Mtp;

static Input state_after(const Mtp *mtp, const Pass *pass, Input last)
{
    return mtp->embedding_projection ? (Input){pass->streams, vector_norm(mtp->streams_norm)}
                                     : last;
}

static void join_side_by_side(const Mtp *mtp, const Pass *pass, Input embedding, Input state)
{
    int hidden = pass->residual.width;
    Rows both = pass_scratch(pass, 0, 2 * hidden);
    drafter_place(pass, embedding, both, 0);
    drafter_place(pass, state, both, hidden);
    drafter_project(pass, mtp->projection, (Input){.rows = both}, (Output){.rows = pass->residual});
}

static void join_each_stream(const Mtp *mtp, const Pass *pass, Input embedding, Input state)
{
    int hidden = pass->residual.width;
    Rows embedded = mtp->drafter.buffers[EMBEDDED].rows;
    Rows stream = pass_scratch(pass, 0, hidden);
    drafter_project(pass, mtp->embedding_projection, embedding, (Output){.rows = embedded});
    for (int first = 0; first < state.rows.width; first += hidden) {
        PlaceOp take = {.input = state, .piece = {first, hidden}, .pieces = 1, .output = stream};
        draft_ops(pass)->place(pass->device, &take);
        drafter_project(pass, mtp->projection, (Input){.rows = stream},
                        (Output){.rows = pass->residual});
        PlaceOp add = {
            .input = {.rows = pass->residual},
            .piece = {0, hidden},
            .pieces = 1,
            .plus = embedded,
            .output = pass->streams,
            .first_column = first,
        };
        draft_ops(pass)->place(pass->device, &add);
    }
}

/* Starts the residual, or its streams. */
static void join(const Mtp *mtp, const Pass *pass, Rows states)
{
    forward_embed(&mtp->drafter.blueprint, pass);
    Input embedding = {pass->residual, vector_norm(mtp->embedding_norm)};
    Input state = {states, vector_norm(mtp->state_norm)};
    (mtp->embedding_projection ? join_each_stream : join_side_by_side)(mtp, pass, embedding, state);
}

static void run(const Drafter *drafter, const Pass *model_pass, Input last)
{
    const Mtp *mtp = (const Mtp *)drafter;
    const Layer *layer = drafter->blueprint.layers;
    Pass own_pass = *model_pass;
    own_pass.token_log = drafter->token_log;
    const Pass *pass = &own_pass;
    const DraftOps *ops = draft_ops(pass);

    Input state = {.rows = drafter->buffers[MODEL_STATES].rows};
    drafter_place(pass, state_after(mtp, pass, last), state.rows, 0);
    ops->pass(pass->device, &(PassOp){.kind = PASS_FOLLOW});
    join(mtp, pass, state.rows);
    forward_context(layer, pass, residual_open(layer->before_mixer, pass).input);

    Rows carried = drafter->buffers[CARRIED].rows;
    for (int draft = 0; draft < drafter->drafts; draft++) {
        ops->pass(pass->device, &(PassOp){.kind = PASS_ONE, .state = {state, carried}});
        join(mtp, pass, carried);
        forward_layer(layer, pass);
        state = state_after(mtp, pass, forward_head(&drafter->blueprint, pass));
        forward_sample(pass);
    }
    ops->pass(pass->device, &(PassOp){.kind = PASS_END});
}

static const DrafterMethods METHODS = {.run = run};

Drafter *mtp_new(const Blueprint *model, const char *layer_scope, int layer, const MtpNames *names)
{
    Mtp *mtp = drafter_new(sizeof *mtp, model, layer_scope, (Extent){layer, 1});
    Drafter *drafter = &mtp->drafter;
    Blueprint *blueprint = &drafter->blueprint;
    const char *scope = names->scope ? names->scope : blueprint->layers->scope;
    int hidden = model->hidden;
    int state_width = names->embedding_projection ? model->streams * hidden : hidden;

    mtp->embedding_norm =
        norm_declare(blueprint, VECTOR_NORM, scope, names->embedding_norm, hidden);
    if (names->norms_streams_as_one) {
        mtp->streams_norm =
            norm_declare(blueprint, VECTOR_NORM, scope, names->state_norm, state_width);
    } else {
        mtp->state_norm = norm_declare(blueprint, VECTOR_NORM, scope, names->state_norm, hidden);
    }
    if (names->embedding_projection) {
        mtp->embedding_projection =
            inner_declare(blueprint, scope, names->embedding_projection, hidden, hidden);
        blueprint->streams = model->streams;
        blueprint->starts_with_streams = true;
        drafter->buffers[EMBEDDED] = (DraftBuffer){.rows.width = hidden, .is_for_step = true};
    }
    drafter->scratch_width = names->embedding_projection ? hidden : 2 * hidden;
    mtp->projection =
        inner_declare(blueprint, scope, names->projection, hidden, drafter->scratch_width);

    drafter->methods = &METHODS;
    drafter->name = "mtp";
    drafter->tensors = parameters_name(&blueprint->parameters, scope, "*");
    drafter->drafts = USUAL_DRAFTS;
    drafter->shifts_tokens = true;
    drafter->buffers[MODEL_STATES] = (DraftBuffer){.rows.width = state_width, .is_for_step = true};
    drafter->buffers[CARRIED].rows.width = state_width;
    return drafter;
}
