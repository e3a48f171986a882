"""Recordings as people save them. libsndfile writes most, and is the reference for those."""

import io
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile
import soxr

from litesplit.config import MIB, Limits
from litesplit.engine.media.audio import recording_windows, sample_windows
from litesplit.engine.media.formats import File, format_of
from litesplit.errors import InputMismatch, TooLarge, UnreadableFile
from tests.files import recording

LIMITS = Limits()
TONE = np.sin(2 * np.pi * 440 * np.arange(150_000) / 16000) / 2
WAV = recording(np.arange(1, 101) * 256)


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
    # The two libraries decode Opus at different rates.
    tolerance = 0.005 if "OPUS" in kind else 2e-6
    np.testing.assert_allclose(heard(content), soundfile.read(io.BytesIO(content))[0], atol=tolerance)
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
    with pytest.raises(UnreadableFile, match=r"'f' is damaged or cut off at 2\.8 s"):
        heard(encoded(TONE, "FLAC")[:30_000])
    with pytest.raises(UnreadableFile, match="'f' cannot be read"):
        heard(WAV[:20])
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


def muxed(kind, codec, seconds=4, rate=16000, layout="mono", pause=0, **options):
    """A tone that grows louder, as FFmpeg writes it. Its second half may come after a pause in the timestamps."""
    time = np.arange(seconds * rate) / rate
    samples = np.float32(np.sin(2 * np.pi * 440 * time) * (0.1 + 0.8 * time / seconds))
    with av.open(saved := io.BytesIO(), "w", kind, container_options=options) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.tile(samples, (av.AudioLayout(layout).nb_channels, 1)), "fltp", layout)
        frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
        for packet in *stream.encode(frame), *stream.encode():
            if packet.pts * packet.time_base > seconds / 2:
                packet.pts = packet.dts = packet.pts + round(pause / packet.time_base)
            container.mux(packet)
    return saved.getvalue()


def loudness(content):
    """The peak in the middle of each whole second."""
    samples = heard(content)
    seconds = int(len(samples) / 16000 + 0.05)
    return [float(np.abs(samples[16000 * n + 6000 : 16000 * n + 12000]).max()) for n in range(seconds)]


def tag(size):
    """An ID3 tag whose content, like a cover's, has what seem to be frames."""
    content = np.random.default_rng(0).bytes(size).replace(b"\0", b"\xff\xf3")[:size]
    return b"ID3\3\0\0" + bytes(size >> shift & 127 for shift in (21, 14, 7, 0)) + content


RISING = pytest.approx([0.25, 0.45, 0.65, 0.85], abs=0.07)
MP3 = muxed("mp3", "libmp3lame", id3v2_version="0")
WHOLE = {
    "a voice memo": lambda: muxed("ipod", "aac"),
    "Android's voice memo": lambda: muxed("mp4", "aac", rate=44100, layout="stereo"),
    "a lossless voice memo": lambda: muxed("ipod", "alac"),
    "a fragmented MP4": lambda: muxed("mp4", "aac", movflags="frag_keyframe+empty_moov"),
    "AAC": lambda: muxed("adts", "aac"),
    "a browser's WebM": lambda: muxed("webm", "libopus", rate=48000, live="1"),
    "8 bits": lambda: muxed("wav", "pcm_u8"),
    "eight channels": lambda: muxed("flac", "flac", layout="7.1"),
    "an MP3 with no Xing header": lambda: muxed("mp3", "libmp3lame", write_xing="0"),
    "an MP3 after zeros": lambda: bytes(100) + MP3,
    "an MP3 between tags": lambda: tag(300) + tag(5000) + MP3 + tag(5000) + b"TAG" + bytes(125),
    "an MP3 before a cover": lambda: MP3 + b"APETAGEX" + tag(30_000)[10:],
    "a FLAC after a tag": lambda: tag(300) + muxed("flac", "flac"),
}


@pytest.mark.parametrize("make", WHOLE.values(), ids=WHOLE)
def test_a_recording_is_read_whole(make):
    assert loudness(make()) == RISING


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda: MP3, lambda: MP3),
        (lambda: tag(9000) + MP3 + b"TAG" + bytes(125), lambda: tag(9000) + MP3),
        (
            lambda: MP3,
            lambda: (
                tag(20) + encoded(soundfile.read(io.BytesIO(muxed("flac", "flac", rate=44100)))[0], "MP3", rate=44100)
            ),
        ),
        (lambda: muxed("ogg", "libopus"), lambda: muxed("ogg", "libopus", rate=48000, layout="stereo")),
        (lambda: muxed("ogg", "libopus"), lambda: muxed("ogg", "flac", rate=8000)),
        (lambda: muxed("flac", "flac"), lambda: muxed("flac", "flac", rate=8000)),
        (lambda: muxed("wav", "pcm_s16le"), lambda: muxed("wav", "pcm_f32le", rate=8000)),
    ],
    ids=["MP3", "MP3 with covers", "MP3 at two rates", "Opus", "Ogg with two codecs", "FLAC", "WAV"],
)
def test_joined_recordings_are_read_one_after_the_other(first, second):
    found = loudness(first() + second())
    # With no tag between two MP3s, the padding of both stays, which is 0.2 s at this rate.
    assert found[:4] == RISING and found[4:] == pytest.approx(RISING.expected, abs=0.09)


def test_amr_gives_20_ms_for_each_frame():
    assert len(heard(b"#!AMR\n" + (b"\x3c" + bytes(range(31))) * 50)) == 16000


def test_a_pause_keeps_later_times_true():
    found = loudness(muxed("webm", "libopus", rate=48000, pause=2))
    assert found[3] == 0 and [*found[:2], *found[4:]] == RISING


@pytest.mark.parametrize(
    "make",
    [lambda: MP3, lambda: muxed("flac", "flac"), lambda: muxed("ipod", "aac"), lambda: muxed("ogg", "libopus")],
    ids=["MP3", "FLAC", "M4A", "Ogg"],
)
def test_a_damaged_stretch_is_reported_after_all_that_can_be_read(make):
    content = bytearray(make())
    middle, size = len(content) * 2 // 5, len(content) // 10
    content[middle : middle + size] = b"\x5a" * size
    ends = []
    with pytest.raises(UnreadableFile, match=r"damaged or cut off at [01]\.\d s"):
        for window in recording_windows(File("f", bytes(content)), 16000, 1, 1000, 0, LIMITS):
            ends.append(window.end)
    assert ends[-1] > 3.4


def test_a_playlist_in_a_recordings_guise_opens_no_other_file(tmp_path):
    (tmp_path / "other.wav").write_bytes(WAV)
    with pytest.raises(UnreadableFile):
        heard(tag(20) + f"ffconcat version 1.0\nfile {tmp_path}/other.wav\n".encode())


def test_a_video_with_no_sound_says_so():
    with av.open(saved := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("mpeg4", 1, width=16, height=16)
        container.mux([*stream.encode(av.VideoFrame(16, 16, "yuv420p")), *stream.encode()])
    with pytest.raises(UnreadableFile, match="no sound"):
        heard(saved.getvalue())
