"""Decoding against Pillow, and patches against transformers' processors: both bit for bit."""

import copy
import json
import struct
import subprocess
import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from support.images import (
    GLM_SETTINGS,
    QWEN_SETTINGS,
    encode,
    noise,
    picture,
    png_chunk,
    png_file,
    raw_png,
    read_as_vllm,
)


class RefusedError(Exception):
    pass


@pytest.fixture
def run(build_dir, tmp_path):
    """Gives the driver's line of numbers, and the bytes after it."""

    def run_driver(command, data, *arguments):
        (tmp_path / "image").write_bytes(data)
        driver = build_dir / "tests" / "process_image"
        done = subprocess.run(
            [driver, command, *arguments, tmp_path / "image"], capture_output=True
        )
        if done.returncode == 1:
            assert done.stderr.count(b"\n") == 1
            raise RefusedError(done.stderr.decode())
        assert (done.returncode, done.stderr) == (0, b"")
        line, rest = done.stdout.split(b"\n", 1)
        return line.decode().split(), rest

    return run_driver


@pytest.fixture
def decode(run):
    def decode_file(data):
        (height, width), pixels = run("decode", data)
        return np.frombuffer(pixels, np.uint8).reshape(int(height), int(width), 3)

    return decode_file


@pytest.fixture
def process(run, tmp_path):
    def process_file(command, settings, data):
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
        return run(command, data, tmp_path)

    return process_file


def exif(orientation, endian=">"):
    tags = Image.Exif()
    tags.endian = endian
    tags[0x10F] = "A camera"
    tags[0x112] = orientation
    return tags.tobytes()


def animation(kind, mode="RGB", **options):
    more = [picture(mode=mode, seed=1)]
    return encode(picture(mode=mode), kind, save_all=True, append_images=more, **options)


def small_first_frame():
    first = Image.new("RGBA", (75, 43))
    first.paste(picture(20, 10), (12, 8))
    more = [picture(mode="RGBA")]
    return encode(first, "WEBP", save_all=True, append_images=more, lossless=True)


def ycck():
    data = bytearray(encode(picture(mode="CMYK"), "JPEG"))
    data[data.index(b"Adobe") + 11] = 2
    return bytes(data)


def png_with_xmp(text):
    info = PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", text)
    return encode(picture(), pnginfo=info)


def before_end(data, chunk):
    return data[:-12] + chunk + data[-12:]


PNG = encode(picture())
JPEG = encode(picture(), "JPEG")
WEBP = encode(picture(), "WEBP")
XMP = b'<rdf:Description tiff:Orientation="6"/>'

FILES = {
    **{f"png_{mode}": encode(picture(mode=mode)) for mode in ["RGB", "RGBA", "L", "LA", "P", "1"]},
    "png_one_pixel": encode(picture(1, 1)),
    "png_two_bits": encode(picture().quantize(4), bits=2),
    "png_palette_alpha": encode(picture(mode="P"), transparency=bytes(range(200))),
    "png_grey_key": encode(picture(mode="L"), transparency=7),
    "png_colour_key": encode(picture(), transparency=picture().getpixel((3, 3))),
    **{f"png_16_bits_{n}": raw_png(noise(75, 43, n, dtype=np.uint16)) for n in (2, 3, 4)},
    "png_interlaced": raw_png(noise(75, 43, 4), interlaced=True),
    "png_interlaced_narrow": raw_png(noise(2, 3), interlaced=True),
    "png_gamma": PNG[:33] + png_chunk(b"gAMA", struct.pack(">I", 100000)) + PNG[33:],
    "png_animated": animation("PNG", "RGBA"),
    "png_late_exif": before_end(PNG, png_chunk(b"eXIf", exif(8)[6:])),
    "png_xmp": png_with_xmp("<tiff:Orientation>8</tiff:Orientation>"),
    "png_trailer": PNG + b"more",
    **{f"jpeg_{mode}": encode(picture(mode=mode), "JPEG") for mode in ["RGB", "L", "CMYK"]},
    **{f"jpeg_sampling_{n}": encode(picture(), "JPEG", subsampling=n) for n in (0, 1)},
    "jpeg_ycck": ycck(),
    "jpeg_untransformed": encode(picture(), "JPEG", keep_rgb=True),
    "jpeg_progressive": encode(picture(), "JPEG", progressive=True),
    "jpeg_restarts": encode(picture(), "JPEG", restart_marker_blocks=2),
    "jpeg_thumbnail": encode(picture(), "JPEG", exif=exif(6) + encode(picture(8, 8), "JPEG")),
    "jpeg_two_pictures": animation("MPO"),
    "jpeg_stray_bytes": JPEG.replace(b"\xff\xda", b"\0\0\xff\xff\xda", 1),
    "jpeg_xmp": encode(picture(), "JPEG", xmp=XMP),
    "jpeg_exif_over_xmp": encode(picture(), "JPEG", xmp=XMP, exif=exif(1)),
    "jpeg_unknown_orientation": encode(picture(), "JPEG", exif=exif(9)),
    "webp": WEBP,
    "webp_alpha": encode(picture(mode="RGBA"), "WEBP"),
    "webp_lossless": encode(picture(), "WEBP", lossless=True),
    "webp_lossless_alpha": encode(picture(mode="RGBA"), "WEBP", lossless=True),
    "webp_animated": animation("WEBP"),
    "webp_animated_alpha": animation("WEBP", "RGBA"),
    "webp_small_first_frame": small_first_frame(),
    "webp_xmp": encode(picture(), "WEBP", xmp=XMP),
}


@pytest.mark.parametrize("name", FILES)
def test_pixels_are_pillows(decode, name):
    np.testing.assert_array_equal(decode(FILES[name]), read_as_vllm(FILES[name]))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_rotation(decode, kind, orientation):
    data = encode(picture(131, 70), kind, exif=exif(orientation, "<>"[orientation % 2]))
    pixels = decode(data)
    assert pixels.shape[0] == (131 if orientation > 4 else 70)
    np.testing.assert_array_equal(pixels, read_as_vllm(data))


def test_16_bit_grey_is_scaled(decode):
    """Pillow clips it to 255, which leaves a white page."""
    grey = noise(75, 43, 1, dtype=np.uint16)
    np.testing.assert_array_equal(decode(raw_png(grey)), np.repeat(grey >> 8, 3, axis=2))


def jpeg_frame(marker=0xC0, bits=8, width=75, height=43):
    at = JPEG.index(b"\xff\xc0")
    return JPEG[:at] + struct.pack(">BBHBHH", 255, marker, 17, bits, height, width) + JPEG[at + 9 :]


def many_scans():
    data = FILES["jpeg_progressive"]
    return data[:-2] + data[data.rindex(b"\xff\xda") : -2] * 100 + data[-2:]


def huge_webp():
    data = FILES["webp_animated"]
    return data[:24] + (16000).to_bytes(3, "little") * 2 + data[30:]


REFUSED = {
    "empty": (b"", "is empty"),
    **{kind: (encode(picture(), kind), f"is {kind}") for kind in ["GIF", "BMP", "TIFF", "ICO"]},
    "svg": (b'<?xml version="1.0"?>\n<svg width="3"/>', "is SVG: send PNG, JPEG or WebP"),
    "heic": (b"\0\0\0\x18ftypheic\0\0\0\0", "is HEIC"),
    "avif": (b"\0\0\0\x18ftypavif\0\0\0\0", "is AVIF"),
    "page": (b"<!doctype html><html><svg/>", "is HTML"),
    "text": (b"hello", "is unknown"),
    "huge_png": (png_file(9000, 8000, b"x"), "9000x8000 pixels"),
    "overflowing_png": (png_file(2**31, 2**31, b"x"), "2147483648x2147483648"),
    "no_width": (png_file(0, 5, b"x"), "no pixels"),
    "huge_jpeg": (jpeg_frame(width=60000, height=50000), "60000x50000"),
    "huge_webp": (huge_webp(), "16001x16001"),
    "cut_png": (PNG[:-100], "PNG image: it is cut short"),
    "cut_jpeg": (JPEG[:-100], "JPEG image: it is cut short"),
    "cut_webp": (WEBP[:-100], "WebP image: it is cut short"),
    "flipped_png": (PNG[:100] + bytes([PNG[100] ^ 1]) + PNG[101:], "checksum"),
    "twelve_bits": (jpeg_frame(0xC1, bits=12), "more than 8 bits"),
    "arithmetic": (jpeg_frame(0xC9), "arithmetic"),
    "many_scans": (many_scans(), "more than 100 scans"),
    "sliver": (encode(picture(402, 2)), "402x2 pixels"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused_without_decoding(process, name):
    data, message = REFUSED[name]
    with pytest.raises(RefusedError, match=message):
        process("plan", QWEN_SETTINGS, data)


@pytest.mark.parametrize(
    "data",
    [b"not deflated", zlib.compress(bytes(20)), zlib.compress(bytes(2**21), level=0)],
    ids=["garbage", "too_little", "far_too_much"],
)
def test_only_decoding_finds_wrong_data(process, data):
    process("plan", QWEN_SETTINGS, png_file(8, 8, data))
    with pytest.raises(RefusedError, match="PNG image: it is damaged"):
        process("cut", QWEN_SETTINGS, png_file(8, 8, data))


SETTINGS = {
    "qwen": QWEN_SETTINGS,
    "qwen_small": QWEN_SETTINGS | {"min_pixels": 4096, "max_pixels": 20000},
    "qwen_defaults": {"image_processor_type": "Qwen2VLImageProcessor"},
    "glm": GLM_SETTINGS,
    "glm_small": GLM_SETTINGS | {"min_image_tokens": 2, "max_image_tokens": 30},
    "glm_other": GLM_SETTINGS
    | {"patch_expand_factor": 2, "merge_size": 3, "patch_size": 5, "temporal_patch_size": 1}
    | {"max_image_tokens": 50, "image_mean": 0.25, "rescale_factor": 1 / 256},
}
SIZES = [(1, 1), (3, 500), (333, 2), (75, 43), (111, 110), (336, 304), (320, 517), (1001, 767)]


def processor_for(settings):
    import transformers

    name = settings["image_processor_type"].removesuffix("Fast")
    return getattr(transformers, name)(**copy.deepcopy(settings))


def check_patches(process, settings, data):
    expected = processor_for(settings)(read_as_vllm(data), return_tensors="np")
    (rows, columns, tokens, _), values = process("cut", settings, data)
    assert [1, int(rows), int(columns)] == list(expected["image_grid_thw"][0])
    assert int(tokens) * settings.get("merge_size", 2) ** 2 == len(expected["pixel_values"])
    assert np.array_equal(np.frombuffer(values, np.float32), expected["pixel_values"].ravel())


@pytest.mark.parametrize("name", SETTINGS)
def test_patches_are_transformers(process, name):
    random_sizes = np.random.default_rng(0).integers(4, 400, (12, 2)).tolist()
    for width, height in SIZES + random_sizes:
        check_patches(process, SETTINGS[name], encode(picture(width, height), compress_level=0))


@pytest.mark.parametrize("name", ["qwen", "glm"])
def test_patches_of_a_screenshot_and_a_turned_photograph(process, name):
    check_patches(process, SETTINGS[name], encode(picture(1920, 1080, "RGBA"), compress_level=0))
    check_patches(process, SETTINGS[name], encode(picture(403, 302), "JPEG", exif=exif(6)))


def test_key_covers_the_file_and_the_settings(process):
    def key(settings, data=PNG):
        return process("plan", settings, data)[0][3]

    changes = [{"image_std": [0.5, 0.5, 0.6]}, {"max_pixels": 10**6}, {"temporal_patch_size": 1}]
    keys = [key(QWEN_SETTINGS | change) for change in [{}, *changes]]
    keys += [key(QWEN_SETTINGS, data) for data in (PNG + b"\0", encode(picture(seed=1)))]
    assert len(set(keys)) == len(keys)
    assert key(QWEN_SETTINGS | {"do_resize": True, "image_mean": 0.5}) == keys[0]


def test_processor_config_wins_if_it_has_an_image_processor(run, process, tmp_path):
    with pytest.raises(RefusedError, match="has no preprocessor_config.json"):
        run("plan", PNG, tmp_path)
    glm, qwen = (process("plan", settings, PNG) for settings in (GLM_SETTINGS, QWEN_SETTINGS))
    (tmp_path / "processor_config.json").write_text('{"processor_class": "Qwen3VLProcessor"}')
    assert run("plan", PNG, tmp_path) == qwen
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": GLM_SETTINGS}))
    assert run("plan", PNG, tmp_path) == glm


@pytest.mark.parametrize(
    ("settings", "key", "value"),
    [
        (QWEN_SETTINGS, "image_processor_type", "CLIPImageProcessor"),
        (QWEN_SETTINGS, "size", {"height": 224, "width": 224}),
        (QWEN_SETTINGS, "resample", 2),
        (QWEN_SETTINGS, "do_resize", False),
        (QWEN_SETTINGS, "patch_size", 0),
        (QWEN_SETTINGS, "image_mean", [0.5, 0.5]),
        (QWEN_SETTINGS, "image_std", [0.5, 0, 0.5]),
        (QWEN_SETTINGS, "rescale_factor", "1/255"),
        (GLM_SETTINGS, "min_image_tokens", 9000),
    ],
)
def test_unsupported_setting_is_named(process, settings, key, value):
    with pytest.raises(RefusedError, match=f"preprocessor_config.json: .*{key}"):
        process("plan", settings | {key: value}, PNG)
