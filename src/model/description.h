/* All that a folder's configs say about a model, before any weight is read. */
#pragma once

#include "model/family.h"
#include "model/model.h"
#include "weights/recipe.h"

typedef struct {
    const Family *family;
    ModelInfo info;
    Blueprint blueprint;
    Recipe recipe;
    bool has_tower;      /* by its config, and of a kind that we run */
    Format plain_format; /* the config's dtype */
    char *config_text;   /* config.json with its overrides, and without white space */
} Description;

/* `description` starts zeroed, but for a rank's split, and must be freed even if this fails. */
bool description_read(const char *folder, Description *description, Error *error);

/* The same, with the JSON of --hf-overrides, or NULL. */
bool description_read_with(const char *folder, const char *overrides, Description *description,
                           Error *error);

/* The language model's settings, which beside a vision tower are a section of the whole. */
Config description_text_config(const Family *family, const Config *whole);

/* `device` is NULL if loading never began. */
void description_free(Description *description, Device *device);
