/* What the files of this dialect share. */
#pragma once

#include "server/turn.h"

/* `system` and `messages`. */
bool anthropic_read_messages(const Json *body, Turn *turn, Error *error);

bool anthropic_read_job(const Service *service, const Json *body, Job *job, Error *error);
