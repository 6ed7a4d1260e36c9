import io
import json
import zlib

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps, PngImagePlugin, TiffImagePlugin

from itm.errors import ItmError
from itm.extract import image_decoding
from itm.extract.image_decoding import load_reduced_image
from itm.extract.image_listing import ImageListing

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")

RED, WHITE, GRAY = (255, 0, 0), (255, 255, 255), (128, 128, 128)


def load_image(source):
    return load_reduced_image(source).image


def encode_image(image, image_format="JPEG", **options):
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def make_noise_image(width, height, mode="RGB"):
    return Image.frombytes(mode, (width, height), np.random.default_rng(0).bytes(4 * width * height))


def make_orientation_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


@pytest.fixture
def warnings(monkeypatch):
    monkeypatch.setattr(image_decoding.log, "warning", (messages := []).append)
    return messages


@pytest.mark.parametrize(
    ("name", "image", "options", "color"),
    [
        ("grey.jpg", Image.new("L", (8, 8), 128), {}, GRAY),
        ("cmyk.jpg", Image.new("CMYK", (8, 8), (0, 255, 255, 0)), {}, RED),
        ("palette.png", Image.new("RGB", (8, 8), RED).quantize(), {}, RED),
        ("clear-palette.gif", Image.new("RGB", (8, 8), RED).quantize(), {"transparency": 0}, WHITE),
        ("alpha.png", Image.new("RGBA", (8, 8), (0, 0, 255, 0)), {}, WHITE),
        ("grey-alpha.png", Image.new("LA", (8, 8), (0, 127)), {}, GRAY),
        ("deep.png", Image.fromarray(np.full((8, 8), 32896, np.uint16)), {}, GRAY),
        ("deep.tif", Image.fromarray(np.full((8, 8), 32896, np.uint16)), {}, GRAY),
        ("float.tif", Image.fromarray(np.full((8, 8), 0.5, np.float32)), {}, GRAY),
        ("bits.png", Image.new("1", (8, 8), 1), {}, WHITE),
        ("web.webp", Image.new("RGB", (8, 8), RED), {"lossless": True}, RED),
        ("phone.heic", Image.new("RGB", (8, 8), RED), {"quality": -1}, RED),
        ("web.avif", Image.new("RGB", (8, 8), RED), {"quality": 100}, RED),
        ("archive.jp2", Image.new("RGB", (8, 8), RED), {}, RED),
        ("png-in-disguise.jpg", Image.new("RGB", (8, 8), RED), {"format": "PNG"}, RED),
        (
            "stereo.jpg",
            Image.new("RGB", (8, 8), RED),
            {"format": "MPO", "append_images": [Image.new("RGB", (8, 8))]},
            RED,
        ),
    ],
)
def test_decoding_converts_every_pixel_format_to_the_displayed_color(tmp_path, name, image, options, color):
    image.save(tmp_path / name, **options)
    assert load_image(tmp_path / name).getpixel((3, 3)) == pytest.approx(color, abs=2)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_decoding_applies_the_exif_orientation_once(image_format, orientation):
    stored = Image.new("L", (64, 32), 255)
    stored.paste(0, (0, 0, 32, 16))
    stored = stored.convert("RGB")
    decoded = load_reduced_image(encode_image(stored, image_format, exif=make_orientation_exif(orientation)), 224)
    upright = ImageOps.exif_transpose(
        Image.open(io.BytesIO(encode_image(stored, "PNG", exif=make_orientation_exif(orientation))))
    )
    assert decoded.size == decoded.image.size == upright.size
    assert np.abs(np.asarray(decoded.image, int) - np.asarray(upright)).mean() < 4
    assert load_image(encode_image(decoded.image, "PNG")).size == upright.size


@pytest.mark.parametrize(
    ("min_side", "reduced"), [(None, (600, 1002)), (224, (600, 1002)), (50, (300, 501)), (8, (75, 126))]
)
def test_reduced_image_reports_its_full_upright_size(min_side, reduced):
    decoded = load_reduced_image(encode_image(Image.new("RGB", (1002, 600)), exif=make_orientation_exif(6)), min_side)
    assert (decoded.image.size, decoded.size) == (reduced, (600, 1002))
    assert decoded.to_original_pixels(np.array([[0, 0, *reduced]], np.float32)).tolist() == [[0, 0, 600, 1002]]


def test_format_1_store_records_full_size_boxes_for_a_large_image(unpack_release, run_cli_json):
    directory = unpack_release(1)
    (directory / "photos/large.jpg").write_bytes(
        encode_image(make_noise_image(1600, 1200), exif=make_orientation_exif(6))
    )
    assert run_cli_json("extract-images", directory / "photos", "--out", directory / "store")["extracted"] == 1
    with h5py.File(max((directory / "store/images").glob("*.h5"))) as shard:
        assert shard["sizes"][0].tolist() == [1200, 1600] and shard["boxes"][0, -1].tolist()[2:] == [1200, 1600]


@pytest.mark.parametrize("case", ["avif", "heic", "odd-exif", "phone-200mp", "truncated-jpeg"])
def test_decoding_returns_the_upright_size_of_real_world_images(test_data_directory, case, warnings):
    directory = test_data_directory / "cases" / case
    expected = json.loads((directory / "expected.json").read_text())["right"]
    sizes = {
        name: list(load_reduced_image(directory / "photos" / name, 224).size)
        for name in ImageListing(directory / "photos").files
    }
    assert sizes == expected["upright_sizes"]
    assert sum("ends early" in line for line in warnings) == (len(sizes) if "notice" in expected else 0)


@given(st.sampled_from(["JPEG", "PNG", "WEBP"]), st.integers(6, 60), st.binary(min_size=1, max_size=4))
def test_decoding_tolerates_corrupt_exif(image_format, offset, corruption):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x011A: 72.0, 0x0128: 2, 0x0131: "camera"})
    block = bytearray(exif.tobytes())
    block[offset : offset + len(corruption)] = corruption
    assert sorted(load_image(encode_image(make_noise_image(24, 16), image_format, exif=bytes(block))).size) == [16, 24]


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF"])
def test_decoding_tolerates_a_corrupt_exif_header(image_format):
    exif = Image.Exif()
    exif[0x0131] = "camera"
    data = encode_image(make_noise_image(24, 16), image_format, exif=exif.tobytes())
    assert load_image(data.replace(exif.tobytes()[6:14], b"rubbish!")) == load_image(data)


def test_decoding_preserves_pixels_and_orientation_with_invalid_png_metadata():
    text = PngImagePlugin.PngInfo()
    text.add_text("workflow", "x" * 3_000_000, zip=True)
    valid_png = encode_image(make_noise_image(24, 16), "PNG", exif=make_orientation_exif(6), dpi=(72, 72))
    checksum = zlib.crc32(valid_png[(start := valid_png.index(b"pHYs")) : start + 13]).to_bytes(4)
    for data in (
        encode_image(make_noise_image(24, 16), "PNG", exif=make_orientation_exif(6), pnginfo=text),
        encode_image(make_noise_image(24, 16), "PNG", exif=make_orientation_exif(6), icc_profile=bytes(3_000_000)),
        valid_png.replace(checksum, bytes(4)),
    ):
        assert load_image(data) == load_image(valid_png) and load_image(data).size == (16, 24)


@pytest.mark.parametrize("min_side", [None, 16])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_truncated_jpeg_is_accepted_only_when_few_bytes_are_missing(options, mode, min_side, warnings):
    data = encode_image(make_noise_image(320, 240, mode), exif=make_orientation_exif(6), **options)
    complete = np.asarray(load_reduced_image(data, min_side).image)
    for missing_byte_count in (2, 20, 200):
        assert (np.asarray(load_reduced_image(data[:-missing_byte_count], min_side).image) == complete).mean() > 0.97
    assert len(warnings) == 3 and "ends early" in warnings[0]
    with pytest.raises(ItmError, match="truncated"):
        load_reduced_image(data[: len(data) // 2], min_side)


def test_white_margin_is_not_detected_as_missing_data():
    assert load_image(encode_image(Image.new("RGB", (64, 64), WHITE))[:-2]).getpixel((60, 60)) == WHITE


@pytest.mark.parametrize("case", ["colour-profile", "float-nodata", "twelve-bit-tiff"])
def test_decoding_preserves_the_colors_of_high_bit_depth_and_profiled_images(test_data_directory, case):
    directory = test_data_directory / "cases" / case
    expected = json.loads((directory / "expected.json").read_text())["right"]
    for name, colors in expected["pixels"].items():
        image = load_image(directory / "photos" / name)
        actual = [image.getpixel(position) for position in ((48, 32), (8, 8), (8, 56))]
        assert np.abs(np.subtract(actual, colors)).max() <= expected["tolerance"], name


def encode_16_bit_png(values):
    def encode_chunk(chunk_type, data):
        return len(data).to_bytes(4) + chunk_type + data + zlib.crc32(chunk_type + data).to_bytes(4)

    height, width, channel_count = values.shape
    header = width.to_bytes(4) + height.to_bytes(4) + bytes([16, {1: 0, 3: 2, 4: 6}[channel_count], 0, 0, 0])
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return (
        b"\x89PNG\r\n\x1a\n" + encode_chunk(b"IHDR", header) + encode_chunk(b"IDAT", rows) + encode_chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("channel_count", [1, 3, 4])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_16_bit_png_is_scaled_by_its_effective_bit_depth(bits, channel_count):
    expected = np.asarray(make_noise_image(24, 16))[..., :channel_count]
    values = (expected * ((2**bits - 1) / 255)).round()
    values = np.dstack([values, np.full((16, 24), 65535)]) if channel_count == 4 else values
    assert np.abs(np.asarray(load_image(encode_16_bit_png(values)), int) - expected).max() <= 1


@pytest.mark.parametrize("white", [1, 20, 255, 4095])
@pytest.mark.parametrize("no_data", [np.nan, np.inf, -9999, 3e38])
def test_float_tiff_scaling_ignores_the_no_data_value(white, no_data):
    expected = np.asarray(make_noise_image(64, 64, "L"))
    values = (expected / 255 * white).astype(np.float32)
    values[0, 0] = no_data
    assert (
        np.abs(
            np.asarray(load_image(encode_image(Image.fromarray(values), "TIFF")), int)[1:, :, 0] - expected[1:]
        ).max()
        <= 1
    )


def test_dark_image_upscaled_to_16_bits_stays_dark():
    assert load_image(encode_16_bit_png(np.full((4, 4, 3), 10 * 257))).getpixel((0, 0)) == (10, 10, 10)


def test_color_profile_applies_after_repair_and_is_ignored_when_srgb_or_corrupt(test_data_directory, warnings):
    data = (test_data_directory / "cases/colour-profile/photos/prophoto.jpg").read_bytes()
    assert load_image(data[:-2]).getpixel((48, 32)) == load_image(data).getpixel((48, 32)) and warnings
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for mode, profile in [("RGB", srgb), ("RGB", srgb[:200]), ("L", srgb)]:
        assert load_image(encode_image(make_noise_image(24, 16, mode), icc_profile=profile)) == load_image(
            encode_image(make_noise_image(24, 16, mode))
        )


@pytest.mark.parametrize(("color", "background"), [(WHITE, (0, 0, 0)), ((0, 0, 0), WHITE), (RED, WHITE)])
def test_transparent_background_contrasts_with_the_foreground(color, background):
    logo = Image.new("RGBA", (32, 32))
    logo.paste((*color, 255), (8, 8, 24, 24))
    image = load_image(encode_image(logo, "PNG"))
    assert (image.getpixel((16, 16)), image.getpixel((2, 2))) == (color, background)


@pytest.mark.parametrize(("name", "layout"), [("five-float", "5 bands of 32"), ("three-16-bit", "3 bands of 16")])
def test_unsupported_tiff_error_names_the_layout(test_data_directory, name, layout):
    with pytest.raises(ItmError, match=f"a TIFF with {layout} bits.*Save"):
        load_image(test_data_directory / f"cases/multiband-tiff/photos/{name}-bands.tif")


def test_decoding_rejects_planar_16_bit_tiff():
    tags = {256: 4, 257: 4, 258: (16, 16, 16), 262: 2, 273: (0, 32, 64), 277: 3, 278: 4, 279: (32, 32, 32), 284: 2}
    (directory := TiffImagePlugin.ImageFileDirectory_v2()).update(tags)
    with pytest.raises(ItmError, match="a 16-bit plane for each color"):
        load_image(b"II*\0\x08\0\0\0" + directory.tobytes(8) + bytes(range(96)))


def test_decoding_rejects_truncated_and_non_image_files(tmp_path):
    Image.effect_noise((64, 64), 50).save(path := tmp_path / "a.jpg")
    for data, cause in [(path.read_bytes()[:900], "truncated"), (b"<html>", "not a JPEG"), (b"", "not a JPEG")]:
        path.write_bytes(data)
        with pytest.raises(ItmError, match=rf"a\.jpg.*{cause}"):
            load_image(path)


def test_decoding_rejects_too_many_pixels_from_the_header():
    with pytest.raises(ItmError, match=f"over {image_decoding.MAX_PIXELS:,} pixels"):
        load_image(b"P5 16000 16000 255 ")
