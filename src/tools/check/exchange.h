/* `nybble check` with several ranks: their exchange, on the devices and the path that a model would
 * take. Every rank's result must have the very bits of a sum in rank order. */
#pragma once

#include "tools/check/check.h"

/* Takes only `only` and the printing from `check`. A wrong result is counted and reported, and is
 * not an error. */
bool check_exchange(const Check *check, const DeviceOptions *options, CheckTally *tally,
                    Error *error);
