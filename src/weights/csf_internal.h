/* What the two codecs behind csf.h share. */
#pragma once

#include "weights/csf.h"

/* So that no offset leads past the last byte. */
static inline int csf_largest_base(Format format)
{
    return 256 - (1 << csf_offset_bits(format));
}

/* Sets an error that names the stream's tensor. */
bool csf_refuse(const Tensor *stream, Error *error, const char *format, ...) PRINTF_LIKE(3);

bool csf_check_size(const CsfScales *csf, int stream, size_t bytes, Error *error);
bool csf_check_base(const CsfScales *csf, int stream, int row, uint8_t base, Error *error);

uint8_t csf_base_in_slabs(const CsfScales *csf, int row);
bool csf_check_slabs(const CsfScales *csf, Error *error);
bool csf_expand_slabs(const CsfScales *csf, Extent rows, uint8_t *scales, Error *error);

bool csf_check_blocks(const CsfScales *csf, Error *error);
bool csf_expand_blocks(const CsfScales *csf, Extent rows, uint8_t *scales, Error *error);
