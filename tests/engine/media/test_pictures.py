"""Pictures as people save them."""

import io
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from litesplit.config import Limits
from litesplit.engine.media import image as pictures
from litesplit.engine.media.formats import File, format_of
from litesplit.engine.media.image import opened_picture
from litesplit.errors import OutOfMemory, TooLarge, UnreadableFile
from tests.files import HEIC, LINEAR_GREY, WIDE_GAMUT, npy, picture, zipped

LIMITS = Limits()
COLOURS = np.arange(18, dtype=np.uint8).reshape(2, 3, 3) * 15
GREYS = COLOURS[..., 2]
DEEP, DEEP_GREYS = np.uint16(COLOURS) * 257, np.uint16(GREYS) * 257
INK = np.uint8([[0, 255, 128]])
NOISE = np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def shown(content, limits=LIMITS, **options):
    with opened_picture(File("f", content), limits, **options) as opened:
        return np.asarray(opened.shown())


def tiff(values, **options):
    options.setdefault("photometric", "rgb" if values.ndim == 3 else None)
    tifffile.imwrite(saved := io.BytesIO(), values, **options)
    return saved.getvalue()


def after_a_thumbnail(values, nested=True, tags=(), **options):
    with tifffile.TiffWriter(saved := io.BytesIO()) as file:
        file.write(COLOURS[:1, :1], photometric="rgb", subfiletype=1, subifds=int(nested) or None, extratags=tags)
        file.write(values, **{"photometric": "rgb"} | options)
    return saved.getvalue()


def bits(values, count):
    return np.uint16(np.round(values / 255 * (2**count - 1)))


def packed_in_12_bits():
    """The values 160 and 4095."""
    saved = io.BytesIO(tiff(np.uint8([[0x0A, 0x0F, 0xFF]]), metadata=None))
    with tifffile.TiffFile(saved, mode="r+") as file:
        file.pages.first.tags["BitsPerSample"].overwrite(12)
        file.pages.first.tags["ImageWidth"].overwrite(2)
    return saved.getvalue()


def drawing(grey, mode="RGBA"):
    return picture(Image.fromarray(np.dstack([np.full_like(INK, grey), INK])).convert(mode))


def with_chunk(png, name, content):
    chunk = struct.pack(">I", len(content)) + name + content + struct.pack(">I", zlib.crc32(name + content))
    return png[:33] + chunk + png[33:]


TURNED = [(274, "H", 1, 6)]
BLACK_INK = np.dstack([np.zeros((1, 3, 3)), INK]).astype(np.uint16) * 257
PICTURES = {
    "black on transparent": (drawing(0), [[255, 0, 127]]),
    "grey with alpha": (drawing(0, "LA"), [[255, 0, 127]]),
    "white on transparent": (drawing(255), [[0, 255, 128]]),
    "transparent palette entry": (picture(Image.fromarray(INK).convert("P"), "GIF", transparency=0), [[255, 255, 128]]),
    "transparent grey": (picture(INK, transparency=0), [[255, 255, 128]]),
    "floats to 1": (tiff(np.float32(GREYS / 255)), GREYS),
    "floats with gaps and overshoot": (tiff(np.float32([[np.nan, -0.01, 0.2, 1.02]])), [[0, 0, 51, 255]]),
    "floats whose tags state their white": (tiff(np.float32(GREYS), extratags=[(341, "f", 1, 255)]), GREYS),
    "doubles": (tiff(GREYS / 255), GREYS),
    "colour in floats": (tiff(np.float32(COLOURS / 255), compression="zlib", predictor=True), COLOURS),
    "planes, turned": (
        tiff(np.float32(np.rot90(COLOURS) / 255).transpose(2, 0, 1), planarconfig="separate", extratags=TURNED),
        COLOURS,
    ),
    "planes in 8 bits": (tiff(COLOURS.transpose(2, 0, 1), planarconfig="separate"), COLOURS),
    "planes in 16 bits": (tiff(DEEP.transpose(2, 0, 1), planarconfig="separate"), COLOURS),
    "planes in LZW": (tiff(DEEP.transpose(2, 0, 1), planarconfig="separate", compression="lzw"), COLOURS),
    "16 bits": (tiff(DEEP_GREYS, byteorder=">"), GREYS),
    "16 bits where 0 is white": (tiff(65535 - DEEP_GREYS, photometric="miniswhite"), GREYS),
    "a bright one where 0 is white": (tiff(np.uint16([[0, 257]]), photometric="miniswhite"), [[255, 254]]),
    "8 bits where 0 is white": (tiff(255 - GREYS, photometric="miniswhite"), GREYS),
    "12 bits, packed": (packed_in_12_bits(), [[10, 255]]),
    "12 bits, as a tag states": (tiff(bits(GREYS, 12), extratags=[(281, "H", 1, 4095)]), GREYS),
    "a tag with the greatest value": (tiff(np.uint16([[0, 25700]]), extratags=[(281, "H", 1, 25700)]), [[0, 100]]),
    "dark, with a profile": (tiff(np.full((1, 1, 3), 2570, np.uint16), iccprofile=SRGB), [[10]]),
    "black in 16 bits": (tiff(np.zeros((1, 1), np.uint16)), [[0]]),
    "colour in 16 bits, in tiles": (tiff(DEEP, tile=(16, 16)), COLOURS),
    "16 bits with alpha": (tiff(BLACK_INK, extrasamples=[2]), [[255, 0, 127]]),
    "16 bits with a further band": (tiff(np.dstack([DEEP, GREYS * 0]), extrasamples=[0]), COLOURS),
    "a PNG of 16 bits": (imagecodecs.png_encode(DEEP_GREYS), GREYS),
    "a PNG of 16-bit colour": (imagecodecs.png_encode(DEEP), COLOURS),
    "a PNG of 16 bits with alpha": (imagecodecs.png_encode(BLACK_INK), [[255, 0, 127]]),
    "a dark PGM of 12 bits": (b"P5 1 1 4095\n" + (160).to_bytes(2, "big"), [[10]]),
    "a PGM in plain text": (b"P2 1 1 4095\n160\n", [[10]]),
    "CMYK": (picture(Image.fromarray(COLOURS).convert("CMYK"), "TIFF"), COLOURS),
    "CMYK in 16 bits": (tiff(np.dstack([65535 - DEEP, GREYS * 0]), photometric="separated"), COLOURS),
    "under a thumbnail": (after_a_thumbnail(COLOURS), COLOURS),
    "after a thumbnail, turned": (after_a_thumbnail(np.rot90(DEEP), nested=False, tags=TURNED), COLOURS),
    "a profile of sRGB": (picture(COLOURS, icc_profile=SRGB), COLOURS),
    "a damaged profile": (picture(COLOURS, icc_profile=SRGB[:100]), COLOURS),
    "a profile for colours on grey": (picture(GREYS, icc_profile=WIDE_GAMUT), GREYS),
    "a long note": (with_chunk(picture(COLOURS), b"zTXt", b"note\0\0" + zlib.compress(bytes(3 << 20))), COLOURS),
}


@pytest.mark.parametrize(("content", "wanted"), PICTURES.values(), ids=PICTURES)
def test_a_picture_keeps_what_it_shows(content, wanted):
    got = shown(content)
    assert got.shape[:2] == np.shape(wanted)[:2]
    assert np.array_equal(got, np.broadcast_to(np.atleast_3d(wanted), got.shape))


OPEN_RANGES = {
    "floats to 255": (tiff(np.float32(GREYS)), 255),
    "8 bits in 16": (tiff(np.uint16(GREYS)), 255),
    "12 bits in 16": (tiff(bits(GREYS, 12)), 4095),
    "12 bits in a PNG": (imagecodecs.png_encode(bits(GREYS, 12)), 4095),
    "12-bit colour in a PNG": (imagecodecs.png_encode(bits(np.dstack([GREYS] * 3), 12)), 4095),
    "8 bits in 32": (tiff(np.int32(GREYS)), 255),
    "signed": (tiff(np.int16(GREYS) * 100), 25500),
}


@pytest.mark.parametrize(("content", "white"), OPEN_RANGES.values(), ids=OPEN_RANGES)
def test_a_range_that_the_file_leaves_open_is_asked_for(content, white):
    with pytest.raises(UnreadableFile, match="set white"):
        shown(content)
    assert np.array_equal(shown(content, white=white)[..., 1], GREYS)


def test_white_holds_for_a_dark_picture_and_leaves_8_bits_alone():
    assert shown(imagecodecs.png_encode(np.uint16([[2570]])), white=65535).tolist() == [[[10] * 3]]
    assert shown(tiff(DEEP_GREYS), white=257 * 30)[0, :, 0].tolist() == [255] * 3
    assert np.array_equal(shown(picture(COLOURS), white=4095), COLOURS)
    for stated in 4095, 65535:
        ppm = b"P6\n# camera\n3 2\n%d\n" % stated + bits(COLOURS, 12).astype(">u2").tobytes()
        assert np.array_equal(shown(ppm, white=4095), COLOURS)


def srgb(linear):
    linear = np.clip(linear, 0, 1)
    return 255 * np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


# The matrix from ProPhoto's linear values to those of sRGB.
TO_SRGB = [[2.0341, -0.7274, -0.3067], [-0.2288, 1.2317, -0.0029], [-0.0086, -0.1533, 1.1619]]
EXPORTED = np.uint8([[[120, 90, 60], [100, 130, 140]]]).repeat(16, 0).repeat(16, 1)
PADDED_PROFILE = WIDE_GAMUT + bytes(2 << 20)


@pytest.mark.parametrize(
    "content",
    [
        picture(EXPORTED, icc_profile=WIDE_GAMUT),
        picture(EXPORTED, icc_profile=PADDED_PROFILE),
        picture(Image.fromarray(EXPORTED).convert("RGBA"), icc_profile=WIDE_GAMUT),
        picture(Image.fromarray(EXPORTED).quantize(), icc_profile=WIDE_GAMUT),
        picture(EXPORTED, "JPEG", quality=100, subsampling=0, icc_profile=WIDE_GAMUT),
        picture(EXPORTED, "WEBP", lossless=True, icc_profile=WIDE_GAMUT),
        tiff(EXPORTED, iccprofile=WIDE_GAMUT),
        tiff(np.uint16(EXPORTED) * 257, iccprofile=WIDE_GAMUT),
    ],
    ids=["PNG", "large", "alpha", "palette", "JPEG", "WebP", "TIFF", "16 bits"],
)
def test_colours_are_converted_from_their_profile(content):
    assert len(PADDED_PROFILE) > PngImagePlugin.MAX_TEXT_CHUNK
    np.testing.assert_allclose(shown(content), srgb((EXPORTED / 255) ** 1.8 @ np.transpose(TO_SRGB)), atol=3)


def test_greys_are_converted_from_their_profile():
    np.testing.assert_allclose(shown(picture(GREYS, icc_profile=LINEAR_GREY))[..., 0], srgb(GREYS / 255), atol=1.5)


def test_greys_keep_their_alpha_through_their_profile():
    content = picture(Image.fromarray(np.uint8([[[55, 255], [55, 0]]])), icc_profile=LINEAR_GREY)
    assert shown(content)[0, :, 0].tolist() == [128, 255]


def exif(orientation, *entries):
    fields = struct.pack("<HHIH2x", 0x112, 3, 1, orientation), *entries
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(fields)) + b"".join(fields) + bytes(4)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_jpeg_is_turned_whatever_else_its_exif_holds(orientation):
    resolution_as_text = struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    clean, mistyped = (picture(NOISE, "JPEG", exif=exif(orientation, *more)) for more in ((), [resolution_as_text]))
    assert np.array_equal(shown(mistyped), ImageOps.exif_transpose(Image.open(io.BytesIO(clean))))


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_exif_that_cannot_be_read_turns_nothing(kind):
    assert np.array_equal(shown(picture(NOISE, kind, exif=b"Exif\0\0nonsense")), shown(picture(NOISE, kind)))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
def test_a_jpeg_needs_no_end_marker_but_all_its_pixels(options):
    content = picture(NOISE, "JPEG", exif=exif(6), **options)
    assert np.array_equal(shown(content[:-2]), shown(content))
    for end in -40, len(content) * 2 // 3:
        with pytest.raises(UnreadableFile, match="truncated"):
            shown(content[:end])


def test_a_very_large_jpeg_is_decoded_smaller_unless_the_model_needs_it_whole(monkeypatch):
    monkeypatch.setattr(pictures, "_LARGE_PIXELS", 200)
    file = File("f", picture(NOISE, "JPEG", exif=exif(6)))
    for least, wanted in ((4, 4), (10, 14)), ((20, 8), (20, 28)), ((32, 32), (40, 56)), (None, (40, 56)):
        with opened_picture(file, LIMITS, least=least) as opened:
            assert (opened.image.size, opened.size) == (wanted, (40, 56))


def test_large_pictures_are_held_by_one_thread_at_a_time(monkeypatch):
    monkeypatch.setattr(pictures, "_LARGE_PIXELS", 200)
    is_held = threading.Event()

    def hold(content):
        with opened_picture(File("f", content), LIMITS):
            return is_held.is_set()

    with ThreadPoolExecutor() as pool:
        with opened_picture(File("f", picture(NOISE)), LIMITS):
            is_held.set()
            large = pool.submit(hold, picture(NOISE))
            assert pool.submit(hold, picture(COLOURS)).result()
            with pytest.raises(TimeoutError):
                large.result(0.2)
            is_held.clear()
        assert not large.result()


def test_memory_that_runs_out_is_that_files_error(monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr(Image.core, "new", exhausted)
    with pytest.raises(OutOfMemory, match="'f'"):
        shown(PICTURES["black on transparent"][0])


def test_alpha_is_kept_for_a_model_that_takes_it():
    with opened_picture(File("f", drawing(0)), LIMITS) as opened:
        assert np.array_equal(np.asarray(opened.image)[..., 3], INK)


def test_heic_is_read_upright_or_names_its_extra(monkeypatch):
    got = shown(HEIC)
    assert got.shape == (32, 16, 3)
    np.testing.assert_allclose(got[[4, 28], 8], [[255, 0, 0], [0, 0, 255]], atol=12)
    with pytest.raises(TooLarge):
        shown(HEIC, Limits(max_image_pixels=100))
    monkeypatch.setattr(pictures, "find_spec", lambda _: None)
    with pytest.raises(UnreadableFile, match=r"litesplit\[heic\]"):
        shown(HEIC)


REFUSED = {
    "from -1 to 1": tiff(np.float32([[-1, 1]])),
    "from -1000 to 3000": tiff(np.int16([[-1000, 3000]])),
    "raw format, of which only a preview": after_a_thumbnail(
        DEEP_GREYS, photometric="cfa", extratags=[(33421, "H", 2, (2, 2)), (33422, "B", 4, b"\0\1\1\2")]
    ),
    "camera's raw format": after_a_thumbnail(COLOURS, tags=[(50706, "B", 4, b"\1\4\0\0")]),
    "raw format, which has no decoder": b"II*\0\x10\0\0\0CR\2\0",
    "not marked as grey, RGB or CMYK": tiff(DEEP, photometric="minisblack", planarconfig="contig"),
    "lacks some of its pixels": tiff(DEEP, rowsperstrip=1)[:-20],
    "cannot be read": HEIC[:-20],
    "is a recording": b"\0\0\0\x18ftypM4A \0\0\0\0",
    "video.*frames": b"\0\0\0\x18ftypisom\0\0\0\0",
    "empty": b"",
}


@pytest.mark.parametrize(("mentioned", "content"), REFUSED.items(), ids=REFUSED)
def test_a_picture_that_cannot_be_read_says_why(content, mentioned):
    with pytest.raises(UnreadableFile, match=mentioned):
        shown(content)


def test_text_and_documents_are_not_taken_for_media():
    texts = b"BMW,3 series,2019,120000 km", b"P1 is the first", "cat".encode("utf-16"), zipped({"word/a.xml": ""})
    assert [format_of(content) for content in texts] == [None] * 4
    assert format_of(zipped({"x.npy": npy([1])})).name == ".npz"
