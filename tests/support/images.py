"""Image files as people save them, the models' published image settings, and Pillow's reading."""

import io
import struct
import zlib

import numpy as np
from PIL import Image, ImageOps

QWEN_SETTINGS = {
    "size": {"longest_edge": 16777216, "shortest_edge": 65536},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessorFast",
}
GLM_SETTINGS = {
    "do_rescale": True,
    "patch_expand_factor": 1,
    "merge_size": 2,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "temporal_patch_size": 2,
    "patch_size": 14,
    "min_image_tokens": 16,
    "max_image_tokens": 8000,
    "image_processor_type": "Glm5NextImageProcessor",
}


def noise(width, height, channels=3, seed=0, dtype=np.uint8):
    shape = (height, width, channels)
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def picture(width=75, height=43, mode="RGB", seed=0):
    """Noise in every channel, which hides no mistake of rounding or of order."""
    if mode in ("P", "1"):
        return picture(width, height, seed=seed).convert(mode)
    channels = Image.getmodebands(mode)
    return Image.frombytes(mode, (width, height), noise(width, height, channels, seed).tobytes())


def encode(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_file(width, height, data, depth=8, colour=2, interlaced=False):
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlaced)
    chunks = [(b"IHDR", header), (b"IDAT", data), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks)


def raw_png(samples, interlaced=False):
    """For what Pillow does not write: 16-bit colour, and interlacing."""
    height, width, channels = samples.shape
    adam7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2)]
    passes = [*adam7, (0, 1, 1, 2)] if interlaced else [(0, 0, 1, 1)]
    stored = samples.astype(samples.dtype.newbyteorder(">"))
    rows = [row for x, y, across, down in passes for row in stored[y::down, x::across]]
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows if row.size))
    colour = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    return png_file(width, height, data, 8 * samples.itemsize, colour, interlaced)


def read_as_vllm(data):
    """Upright, and on white."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image.getchannel("A"))
    return white
