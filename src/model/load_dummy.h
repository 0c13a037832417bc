/* What benchmarks of single ops share with the loader of dummy weights. */
#pragma once

#include "kernels/matrix.h"

/* Gives an FP4 shape compressed scales, with as many exceptions as trained weights have. */
void load_dummy_compress(MatrixShape *shape);
