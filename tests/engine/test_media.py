"""Pictures, recordings and labels as people save them."""

import io
import tracemalloc

import numpy as np
import pytest
import soundfile
import soxr
import tifffile
from PIL import Image

from litesplit.config import MIB, Limits
from litesplit.engine.media import image as pictures
from litesplit.engine.media.audio import recording_windows, sample_windows
from litesplit.engine.media.formats import File, format_of
from litesplit.engine.media.image import read_picture
from litesplit.engine.media.text import check_label_count, read_labels
from litesplit.errors import InputMismatch, TooLarge, UnreadableFile
from tests.files import HEIC, npy, picture, recording, zipped

LIMITS = Limits()
COLOURS = np.arange(18, dtype=np.uint8).reshape(2, 3, 3) * 15
GREYS = COLOURS[..., 2]
INK = np.uint8([[0, 255, 128]])
TONE = np.sin(2 * np.pi * 440 * np.arange(150_000) / 16000) / 2
WAV = recording(np.arange(1, 101) * 256)


def tiff(values, **options):
    tifffile.imwrite(saved := io.BytesIO(), values, photometric="rgb" if values.ndim == 3 else None, **options)
    return saved.getvalue()


def drawing(grey, mode="RGBA"):
    return picture(Image.fromarray(np.dstack([np.full_like(INK, grey), INK])).convert(mode))


PICTURES = {
    "black on transparent": (drawing(0), [[255, 0, 127]]),
    "grey with alpha": (drawing(0, "LA"), [[255, 0, 127]]),
    "white on transparent": (drawing(255), [[0, 255, 128]]),
    "transparent palette entry": (picture(Image.fromarray(INK).convert("P"), "GIF", transparency=0), [[255, 255, 128]]),
    "floats to 1": (tiff(np.float32(GREYS / 255)), GREYS),
    "floats to 255": (tiff(np.float32(GREYS)), GREYS),
    "floats with gaps and overshoot": (tiff(np.float32([[np.nan, -0.01, 0.2, 1.02]])), [[0, 0, 51, 255]]),
    "doubles": (tiff(GREYS / 255), GREYS),
    "colour in floats": (tiff(np.float32(COLOURS / 255)), COLOURS),
    "planes, turned": (
        tiff(
            np.float32(np.rot90(COLOURS) / 255).transpose(2, 0, 1),
            planarconfig="separate",
            extratags=[(274, "H", 1, 6)],
        ),
        COLOURS,
    ),
    "16 bits": (tiff(np.uint16(GREYS) * 257, byteorder=">"), GREYS),
    "12 bits in 16": (tiff(np.uint16(GREYS) << 4), GREYS),
    "8 bits in 16": (tiff(np.uint16(GREYS)), GREYS),
    "8 bits in 32": (tiff(np.int32(GREYS)), GREYS),
    "colour in 16 bits": (tiff(np.uint16(COLOURS) * 257), COLOURS),
    "colour in 12 bits": (tiff(np.uint16(COLOURS) << 4), COLOURS),
    "CMYK": (picture(Image.fromarray(COLOURS).convert("CMYK"), "TIFF"), COLOURS),
}


@pytest.mark.parametrize(("content", "wanted"), PICTURES.values(), ids=PICTURES)
def test_a_picture_keeps_what_it_shows(content, wanted):
    got = np.asarray(read_picture(File("f", content), LIMITS).convert("RGB"))
    assert np.array_equal(got, np.broadcast_to(np.atleast_3d(wanted), got.shape))


def test_alpha_is_kept_for_a_model_that_takes_it():
    assert np.array_equal(np.asarray(read_picture(File("f", drawing(0)), LIMITS, keep_alpha=True))[..., 3], INK)


def test_heic_is_read_upright_or_names_its_extra(monkeypatch):
    got = np.asarray(read_picture(File("f", HEIC), LIMITS))
    assert got.shape == (32, 16, 3)
    np.testing.assert_allclose(got[[4, 28], 8], [[255, 0, 0], [0, 0, 255]], atol=12)
    with pytest.raises(TooLarge):
        read_picture(File("f", HEIC), Limits(max_image_pixels=100))
    monkeypatch.setattr(pictures, "find_spec", lambda _: None)
    with pytest.raises(UnreadableFile, match=r"litesplit\[heic\]"):
        read_picture(File("f", HEIC), LIMITS)


@pytest.mark.parametrize(
    ("content", "mentioned"),
    [
        (tiff(np.float32([[-1, 1]])), "from -1 to 1"),
        (tiff(np.int16([[-1000, 3000]])), "from -1000 to 3000"),
        (HEIC[:-20], "cannot be read"),
        (b"\0\0\0\x18ftypM4A \0\0\0\0", "M4A.*convert it to WAV"),
        (b"\0\0\0\x18ftypisom\0\0\0\0", "video"),
        (b"", "empty"),
    ],
    ids=range(6),
)
def test_a_picture_that_cannot_be_read_says_why(content, mentioned):
    with pytest.raises(UnreadableFile, match=mentioned):
        read_picture(File("f", content), LIMITS)


def test_text_and_documents_are_not_taken_for_media():
    texts = b"BMW,3 series,2019,120000 km", b"P1 is the first", "cat".encode("utf-16"), zipped({"word/a.xml": ""})
    assert [format_of(content) for content in texts] == [None] * 4
    assert format_of(zipped({"x.npy": npy([1])})).name == ".npz"


def encoded(samples, kind, subtype=None, rate=16000):
    soundfile.write(saved := io.BytesIO(), samples, rate, subtype, format=kind)
    return saved.getvalue()


def heard(source, rate=16000, size=1000):
    return np.concatenate([span.samples for span in recording_windows(File("f", source), rate, 1, size, 0, LIMITS)])


@pytest.mark.parametrize(
    "kind", ["FLAC", "MP3", "OGG VORBIS", "OGG OPUS", "AIFF", "CAF", "AU", "RF64", "W64", "WAVEX PCM_24", "WAV FLOAT"]
)
def test_a_recording_in_blocks_equals_the_whole(kind):
    content = encoded(TONE, *kind.split())
    assert format_of(content).kind == "a recording"
    np.testing.assert_allclose(heard(content), soundfile.read(io.BytesIO(content))[0], atol=1e-6)
    np.testing.assert_allclose(heard(content)[1000:-1000], TONE[1000:-1000], atol=0.05)


def with_sizes(riff, data):
    return WAV[:4] + riff.to_bytes(4, "little") + WAV[8:40] + data.to_bytes(4, "little") + WAV[44:]


WAVS = {
    "no sizes": with_sizes(0, 0),
    "the header's own size": with_sizes(36, 0),
    "the largest sizes": with_sizes(2**32 - 1, 2**32 - 1),
    "the sizes of a first block": with_sizes(56, 20),
    "more than there is": with_sizes(10036, 10000),
    "a list after the end": WAV + b"LIST\4\0\0\0INFO",
    "a tag after the end": WAV + b"TAG" + bytes(125),
}


@pytest.mark.parametrize("content", WAVS.values(), ids=WAVS)
def test_a_wav_gives_all_its_samples_whatever_its_header_says(content, tmp_path):
    (tmp_path / "f").write_bytes(content)
    assert heard(content).tolist() == heard(tmp_path / "f").tolist() == [n / 128 for n in range(1, 101)]


def test_a_flac_need_not_state_its_length():
    content = bytearray(encoded(TONE, "FLAC"))
    content[22:26] = bytes(4)
    np.testing.assert_allclose(heard(bytes(content)), TONE, atol=1e-4)


def test_a_damaged_or_empty_recording_says_so():
    with pytest.raises(UnreadableFile, match="'f' cannot be read"):
        heard(encoded(TONE, "FLAC")[:30_000])
    with pytest.raises(InputMismatch, match="empty"):
        heard(WAV[:44])


@pytest.mark.parametrize("rate", [8000, 44100])
def test_resampling_in_blocks_leaves_no_seams(rate):
    content = encoded(np.stack([TONE * 2, TONE * 0], 1), "WAV", "FLOAT", rate)
    np.testing.assert_allclose(heard(content), soxr.resample(np.float32(TONE), rate, 16000), atol=1e-5)


@pytest.mark.parametrize("block", [1, 3, 100])
@pytest.mark.parametrize(
    ("size", "hop", "wanted"),
    [
        (4, 0, [(0, 4), (4, 8), (8, 10)]),
        (5, 0, [(0, 5), (5, 10)]),
        (4, 0.3, [(0, 4), (3, 7), (6, 10)]),
        (6, 0.14, [(0, 6), (1, 7), (3, 9), (4, 10)]),
        (2, 0.7, [(0, 2), (7, 9)]),
        (20, 0.1, [(0, 10)]),
        (2, 1e300, [(0, 2)]),
        (None, 0, [(0, 10)]),
        (None, 0.4, [(0, 4), (4, 8), (8, 10)]),
    ],
)
def test_each_window_has_the_samples_of_its_times(block, size, hop, wanted):
    blocks = iter(np.split(np.arange(10), range(block, 10, block)))
    got = [(*span[:2], span.samples.tolist()) for span in sample_windows(blocks, 10, 1, size, hop, LIMITS)]
    assert got == [(start / 10, end / 10, [*range(start, end)]) for start, end in wanted]


def test_a_hop_or_a_whole_recording_past_what_is_possible_is_refused():
    with pytest.raises(InputMismatch, match="less than one sample"):
        list(recording_windows(File("f", WAV), 0, 1, 4, 1e-6, LIMITS))
    with pytest.raises(TooLarge, match="give hop"):
        list(recording_windows(File("f", WAV), 0, 1, None, 0, Limits(max_request_bytes=99)))


@pytest.mark.parametrize("hop", [0.5, 300])
def test_a_long_recording_is_never_held(tmp_path, hop):
    soundfile.write(tmp_path / "f.wav", np.zeros(600 * 8000, np.int16), 8000)
    tracemalloc.start()
    count = sum(1 for _ in recording_windows(File("f", tmp_path / "f.wav"), 16000, 1, 16000, hop, LIMITS))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == {0.5: 1199, 300: 2}[hop] and peak < 4 * MIB


LABELS = ["cat", "café, au lait", "7 up"]


@pytest.mark.parametrize(
    "content",
    [
        "cat\ncafé, au lait\n7 up".encode(),
        "cat \r\ncafé, au lait\r\n7 up\r\n\r\n".encode("utf-8-sig"),
        "cat\rcafé, au lait\r7 up\r".encode("utf-16"),
        "0  cat\n\n2  7 up\n1  café, au lait\n".encode(),
        "0:cat\n1\tcafé, au lait\n2;7 up\n".encode(),
        '0,cat\n1,"café, au lait"\n2,7 up\n'.encode(),
        "{'names': {0: 'cat', 1: 'café, au lait', 2: '7 up'}}".encode(),
    ],
    ids=range(7),
)
def test_every_form_of_a_label_file_gives_its_labels(content):
    assert read_labels(content) == LABELS


def test_indices_may_have_gaps_and_labels_may_be_numbers():
    assert read_labels(b"0 a\n3 b\n") == ["a", "", "", "b"]
    assert read_labels(b"1\n0\n") == ["1", "0"]
    assert read_labels(b"5 euros\n10 euros\n") == ["5 euros", "10 euros"]


@pytest.mark.parametrize(
    ("content", "mentioned"),
    [
        (b"a\n\nb\nc\n", "4 entries.*3 classes.*remove line 2"),
        (b"1 a\n2 b\n3 c\n", "count the indices from 0"),
        (b"a\nb\n", "background"),
        (b"0 a\n1 b\n1 c", "index 1 to 'b' and to 'c'"),
        (b"a\ncaf\xe9\nc", "Line 2 .* UTF-8"),
        (b" \n", "no text"),
    ],
)
def test_labels_that_would_be_shifted_or_garbled_are_refused(content, mentioned):
    with pytest.raises((InputMismatch, UnreadableFile), match=mentioned):
        check_label_count(read_labels(content), 3)
