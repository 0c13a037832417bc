/* Fills a model's declared parameters on a device: from its checkpoint, or at random. */
#pragma once

#include "model/description.h"
#include "model/family.h"
#include "model/model.h"
#include "weights/checkpoint.h"
#include "weights/recipe.h"

#define LOAD_JOB "Loading weights"

typedef struct {
    const char *folder;
    Blueprint *blueprint;
    Device *device;
    const Recipe *recipe;
    const LoadOptions *options;
    Buffer *sources; /* loading appends where the weights came from, for the model's identity */
    const char *drafter_tensors; /* a pattern, if the blueprint is a drafter's; otherwise NULL */
    bool copies_from_model;      /* those are the model's own, and are spelled as its others are */
    /* NULL skips a drafter in the model's checkpoint. Otherwise this gets its kind, for loading it
     * later. */
    const ShippedDrafter **shipped;
    bool tower_follows; /* so skipping its tensors is no news */
    const Tower *tower; /* NULL unless the blueprint is a tower's */
    /* NULL, or the model's: a --module-format may then be for its drafter or its tower alone. */
    const Description *description;
    bool is_for_converting; /* which copies those two */
} Load;

/* From the checkpoint, or at random in `plain` where nothing quantizes, as the options say. */
bool load_parameters(const Load *load, Format plain, Error *error);

bool load_checkpoint(const Load *load, Error *error);

/* `plain` is the format of the matrices that nothing quantizes. */
bool load_dummy(const Load *load, Format plain, Error *error);

/* Refuses a --quantization that does not go with the checkpoint's own, and a --module-format that
 * is malformed or matches nothing. Call it before loading. */
bool load_check_quantization(const Load *load, Error *error);

/* What an error blames if a rule of --module-format is at fault. */
#define RULE_FIELD "module_format"

/* These take a well-formed rule of --module-format. */
bool load_rule_matches(const char *rule, const Blueprint *blueprint);
bool load_rule_is_for_tower(const char *rule, const Description *description);

/* For any that the model could have, as its tensors are not yet known, and as a start may come to
 * do without it. */
bool load_rule_is_for_drafter(const char *rule, const Load *load);

/* Gives each attention layer its cache's format. Call it before either way of loading. */
void load_choose_cache(const Load *load);

/* The rest is what the two ways of loading share. */

/* True for the parts that --quantization is for. */
bool load_is_projection(const Weight *weight, int part);

/* Sets the weight's format on the device, given that one of its parts is stored as `stored`. Call
 * it for every part of every expert, the first one first: if they do not agree, it fails,
 * or splits the weight at this part. */
bool load_choose_format(const Load *load, Weight *weight, PartIndex index, Format stored,
                        Error *error);

/* Gives weights their Narrowing, and says which got one. Call it once every format is chosen.
 * Without a checkpoint, it makes up the input scales. */
bool load_choose_narrowing(const Load *load, Checkpoint *checkpoint, Error *error);

/* Makes a host table of the token embeddings, if the options ask for it and that saves memory. Call
 * it once the head's tie is settled. */
void load_place_embeddings(const Load *load);

Format load_table_output(const Load *load, const HostTable *table);

/* Leaves a table in the checkpoint's files, and says so. */
bool load_map_table(const Load *load, HostTable *table, Checkpoint *checkpoint, Error *error);

/* False if the load has been abandoned. A rank that stops calling it counts as hung. */
bool load_goes_on(const Load *load, Error *error);

/* Fails if the load has been abandoned. */
bool load_create_matrix(const Load *load, Weight *weight, Error *error);

/* Allocates `*on_device`, which the parameters then own, and copies the values to it. */
bool load_floats(const Load *load, const float *values, int count, float **on_device, Error *error);

/* Likewise with this rank's cut of a whole vector's values, which it overwrites. */
bool load_vector(const Load *load, Vector *vector, float *values, Error *error);
