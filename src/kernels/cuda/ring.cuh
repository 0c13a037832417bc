/* The last few rows of each sequence, for ops that look back (see ring_rows() in state.h). */
#pragma once

#include "kernels/cuda/ptx.cuh"

/* Rows of this step, and the ring that keeps `depth` rows from before it. */
struct History {
    Columns rows;
    int width;
    int depth;
    SlotState ring;
};

/* All that one op keeps. Those with no width are not used. */
struct Histories {
    History each[5];
};

/* ring.cu. Launches Lookback::remember() on its own. */
void remember_rows(CudaDevice *gpu, const Histories &histories, RowRange range);

/* One row's view of its sequence's history. */
struct Lookback {
    const History &history;
    StepSequence sequence;
    int row;
    int position;

    __device__ Lookback(const History &of, const Step *step, int index) : history(of), row(index)
    {
        StepRow mine = step_rows(step)[index];
        sequence = step_sequences(step)[mine.sequence];
        position = mine.position;
    }

    __device__ Bf16 *in_ring(int at) const
    {
        return reinterpret_cast<Bf16 *>(slot_state_at(history.ring, sequence.slot)) +
               at % ring_rows(history.depth) * history.width;
    }

    /* The row that is `back` before this one. A later row of the run is less than 0 back. */
    __device__ const Bf16 *find(int back) const
    {
        bool in_step = row - back >= sequence.first_row;
        return in_step ? row_at(history.rows, row - back) : in_ring(position - back);
    }

    /* Eight columns of the row that is `back` before this one; zeros before the sequence starts. */
    __device__ Octet load(int back, int column) const
    {
        if (back > position) {
            return {};
        }
        return load_octet(find(back) + column);
    }

    /* A block puts this row into the ring, if a later step may want it. The rows of a long run
     * overwrite what its first rows look back at, so an earlier kernel must have done that. */
    __device__ void remember(const Step *step) const
    {
        int rows_after = sequence.first_row + sequence.row_count - 1 - row;
        if (row < step->counts.generated_rows || rows_after < history.depth) {
            const auto *from = reinterpret_cast<const uint4 *>(row_at(history.rows, row));
            auto *to = reinterpret_cast<uint4 *>(in_ring(position));
            for (int i = threadIdx.x; i < history.width / 8; i += blockDim.x) {
                to[i] = from[i];
            }
        }
    }
};
