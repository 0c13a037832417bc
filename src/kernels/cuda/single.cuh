/* Products for a step with one generated row. A launch then costs about as much as its work, so
 * each block does for itself what would otherwise be a kernel of its own: the norm, the routing,
 * the sum over the experts. The sums are those of the general kernels, bit for bit. */
#pragma once

#include "kernels/cuda/routing.cuh"
#include "kernels/cuda/row_product.cuh"

struct Single {
    Input input;
    Product products[2]; /* but for their input and their rows. The second may have no bands */
    Bf16 *normed;        /* NULL, or where to leave the normed row */
    bool alongside;      /* it does not depend on the kernel before it; see release_next() */
};

/* Not for samples, of which a graph's step may have none. */
static inline bool is_single(RowRange range)
{
    return !range.prompt && range.capacity == 1;
}

/* Whether a block can hold a band of the matrix, of each of so many experts. True of NULL. */
bool fits_single(const CudaDevice *gpu, const Matrix *matrix, int choices = 1);

void multiply_single(CudaDevice *gpu, const Single &single);

/* The experts' gated product, with an output row for each choice. */
void expand_single(CudaDevice *gpu, const Routing &routing, const Product &gate_up);

/* Their product down, summed into the output. `shared` is NULL or the shared expert's output. */
void contract_single(CudaDevice *gpu, const Routing &routing, const Product &down,
                     const Bf16 *shared);
