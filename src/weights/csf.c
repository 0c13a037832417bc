#include <stdarg.h>
#include <stdio.h>

#include "weights/csf_internal.h"

const CsfStream *csf_streams(CsfCodec codec, Format format)
{
    static const CsfStream NVFP4_SLABS[] = {
        {"nvfp4_csf_fixed", "U8"}, {"nvfp4_csf_exceptions", "U32"}, {0}};
    static const CsfStream MXFP4_SLABS[] = {
        {"mxfp4_csf_fixed", "U8"}, {"mxfp4_csf_exceptions", "U32"}, {0}};
    static const CsfStream BLOCKS[] = {
        {"csf32_bases", "U8"},    {"csf32_codes", "U8"},       {"csf32_page_bases", "U32"},
        {"csf32_offsets", "U16"}, {"csf32_exceptions", "U16"}, {0},
    };
    assert(codec != CSF_NONE);
    if (codec == CSF_BLOCKS) {
        return BLOCKS;
    }
    return format == FORMAT_NVFP4 ? NVFP4_SLABS : MXFP4_SLABS;
}

bool csf_refuse(const Tensor *stream, Error *error, const char *format, ...)
{
    char fault[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fault, sizeof fault, format, arguments);
    va_end(arguments);
    return error_set(error, ERROR_INVALID,
                     "%s: tensor %s is not valid CSF, as %s: download or convert the model again",
                     stream->file, stream->name, fault);
}

bool csf_check_size(const CsfScales *csf, int stream, size_t bytes, Error *error)
{
    const Tensor *tensor = csf->streams[stream];
    return tensor->bytes == bytes ||
           csf_refuse(tensor, error, "it has %zu bytes, and config.json implies %zu", tensor->bytes,
                      bytes);
}

bool csf_check_base(const CsfScales *csf, int stream, int row, uint8_t base, Error *error)
{
    return base <= csf_largest_base(csf->format) ||
           csf_refuse(csf->streams[stream], error, "row %d has the base %d, above %d", row, base,
                      csf_largest_base(csf->format));
}

bool csf_check(const CsfScales *csf, Error *error)
{
    const CsfStream *streams = csf_streams(csf->codec, csf->format);
    for (int i = 0; streams[i].suffix; i++) {
        if (strcmp(csf->streams[i]->dtype, streams[i].dtype) != 0) {
            return csf_refuse(csf->streams[i], error, "it is %s and not %s", csf->streams[i]->dtype,
                              streams[i].dtype);
        }
    }
    return csf->codec == CSF_SLABS ? csf_check_slabs(csf, error) : csf_check_blocks(csf, error);
}

bool csf_expand(const CsfScales *csf, uint8_t *scales, Error *error)
{
    return csf_expand_rows(csf, (Extent){0, csf->rows}, scales, error);
}

bool csf_expand_rows(const CsfScales *csf, Extent rows, uint8_t *scales, Error *error)
{
    return csf->codec == CSF_SLABS ? csf_expand_slabs(csf, rows, scales, error)
                                   : csf_expand_blocks(csf, rows, scales, error);
}

uint8_t csf_base(const CsfScales *csf, int row)
{
    return csf->codec == CSF_SLABS ? csf_base_in_slabs(csf, row)
                                   : csf->streams[CSF_BASES]->data[row];
}

size_t csf_exception_count(const CsfScales *csf)
{
    return csf->codec == CSF_SLABS ? csf->streams[CSF_SLAB_EXCEPTIONS]->bytes / sizeof(uint32_t)
                                   : csf->streams[CSF_BLOCK_EXCEPTIONS]->bytes / sizeof(uint16_t);
}
