/* One case on one subject: its accuracy, and that no grouping of its rows changes a bit. */
#pragma once

#include "tools/check/rig.h"

/* Adds the case's lines to the report. True if it passes. */
bool judge_case(const CheckSubject *subject, const Trial *trial, const Results *truth, bool regroup,
                Buffer *report);
