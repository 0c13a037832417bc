/* A guard for a device's 4-bit product, to run before any request depends on it. */
#pragma once

#include "kernels/device.h"

/* Multiplies rows that NVFP4 holds exactly, with a Narrowing of 4 bits and with none, and fails
 * unless the results agree. It replaces the device's plan. */
bool narrow_prove(Device *device, Error *error);
