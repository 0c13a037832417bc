/* The ops that do little but move bytes, and so are the same for every back end in host memory. */
#pragma once

#include "kernels/host_device.h"

/* For the table of Ops. They use one thread. */
void host_make_copies(Device *device, const CopyOp *op);
void host_lookup(Device *device, const LookupOp *op);
void host_exchange(Device *device, const ExchangeOp *op);

/* Their pieces, for a back end with threads. The saves may be made at once, and then all the other
 * copies. Different rows may be looked up at once. Neither needs scratch memory. */
void host_make_copy(const CopyOp *op, StepCopy copy);
void host_lookup_rows(const HostDevice *host, const LookupOp *op, int first_row, int count);
