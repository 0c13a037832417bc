/* A server that mpirun has started as several processes, one for each rank. The first is the
 * server. The others only follow it. */
#pragma once

#include "engine/runtime.h"

/* Notes in the options what the launcher says, if there is one, and refuses flags that go against
 * it. */
bool launched_take_options(RuntimeOptions *options, Error *error);

/* In place of serving, if options->launch.rank is not 0. Returns when the first rank ends. */
bool launched_follow(const RuntimeOptions *options, Error *error);

/* After any rank's failure to start, so that the others end too. The process must then _exit(). */
void launched_call_off(const RuntimeOptions *options, const Error *cause);
