/* The one tensor of a small file that torch.save() wrote. Its pickle is searched, and never run. */
#pragma once

#include "base/error.h"

/* The tensor has `count` finite values in BF16, F16 or F32. */
bool torch_file_read_vector(const char *path, int count, float *values, Error *error);
