/* Tells a wrong command line from a failure that another start might not have. */
#pragma once

#include "engine/runtime.h"

/* Refuses all that runtime_open() would on any machine and with any model. It reads the files that
 * the options name, changes nothing, and logs nothing. */
bool runtime_check_options(const RuntimeOptions *options, Error *error);
