import io

import numpy as np
import pytest
from PIL import Image

from litesplit.config import Limits
from litesplit.engine.media.formats import File
from litesplit.engine.media.video import Damage, Frame, is_video, video_frames
from litesplit.errors import TooLarge, UnreadableFile
from tests.files import picture, recording
from tests.videos import CODECS, noisy, packet_places, plain, video, with_zeros

COLOURS = [(250, 0, 0), (0, 250, 0), (0, 0, 250)]


def read(content, hop=None, **limits):
    return list(video_frames(File("a.bin", content), Limits(**limits), hop))


def gif(colours, durations):
    first, *others = map(Image.fromarray, plain(*colours))
    first.save(saved := io.BytesIO(), "GIF", save_all=True, append_images=others, duration=durations)
    return saved.getvalue()


@pytest.mark.parametrize("container", CODECS)
def test_each_frame_comes_with_its_number_time_and_colours(container):
    content = video(plain(*COLOURS), container)
    frames = read(content)
    assert is_video(File("", content))
    assert [(frame.number, frame.start) for frame in frames] == [(0, 0), (1, 0.04), (2, 0.08)]
    for frame, wanted in zip(frames, plain(*COLOURS), strict=True):
        assert np.abs(frame.pixels()[..., :3].astype(int) - wanted).max() <= 4
        assert np.array_equal(frame.image(), frame.pixels()[..., :3])


def test_a_gif_is_a_video_only_if_it_is_animated():
    assert not is_video(File("", picture(plain(0)[0], "GIF")))
    content = gif(COLOURS, [100, 500, 30])
    assert is_video(File("", content))
    found = [(frame.start, tuple(frame.pixels()[0, 0, :3])) for frame in read(content)]
    assert found == list(zip([0, 0.1, 0.6], COLOURS, strict=True))


@pytest.mark.parametrize("container", ["mp4", "webm", "matroska"])
def test_a_variable_rate_keeps_its_times_and_a_pause_is_no_damage(container):
    times = [0, 20, 70, 3070, 3100, 3133]
    assert [frame.start for frame in read(video(noisy(6), container, times))] == [time / 1000 for time in times]


def test_an_avi_whose_frames_are_stored_out_of_order_gives_their_times_in_order():
    frames = read(video(plain(*range(100, 112)), "avi", codec="libx264"))
    assert [frame.start for frame in frames] == [number / 25 for number in range(12)]


def test_a_hop_takes_the_first_frame_at_or_after_each_multiple():
    assert [frame.number for frame in read(video(noisy(12)), hop=0.12)] == [0, 3, 6, 9]
    frames = read(video(noisy(6), times=[0, 20, 70, 3070, 3100, 3600]), hop=0.5)
    assert [frame.start for frame in frames] == [0, 3.07, 3.6]


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_a_phones_rotation_is_applied(degrees, is_mirrored):
    (stored,) = plain(0)
    stored[:16, :16] = 255
    (frame,) = read(video([stored], turn=(degrees, is_mirrored)))
    wanted = np.rot90(stored, degrees // 90)
    assert np.array_equal(frame.pixels()[..., :3] > 128, (wanted[:, ::-1] if is_mirrored else wanted) > 128)


@pytest.mark.parametrize("container", ["mp4", "webm", "matroska"])
@pytest.mark.parametrize("first", [11, 14, 16])
@pytest.mark.parametrize("whole_frames", [False, True])
def test_a_damaged_stretch_is_reported_in_its_place_and_no_frame_is_wrong(container, first, whole_frames):
    content = video(noisy(40), container)
    places = packet_places(content)
    start, size = places[first]
    broken = with_zeros(content, start - 12, 2 * size) if whole_frames else with_zeros(content, start + 4, 12)
    sound = {frame.start: frame.pixels() for frame in read(content)}
    found = read(broken)
    (damage,) = (each for each in found if isinstance(each, Damage))
    assert 0.2 < damage.start <= first / 25 and damage.end in (0.8, 1.2)
    assert [each.start for each in found] == sorted(each.start for each in found)
    frames = {each.start: each for each in found if isinstance(each, Frame)}
    assert all((start in frames) != (damage.start <= start < damage.end) for start in sound)
    assert all(np.array_equal(frame.pixels(), sound[start]) for start, frame in frames.items())
    assert found[-1].number == 39 or (whole_frames and container != "mp4")


@pytest.mark.parametrize("container", ["mp4", "webm", "avi"])
@pytest.mark.parametrize("into_a_frame", [0, 50])
def test_a_video_that_is_cut_short_ends_in_damage(container, into_a_frame, tmp_path):
    content = video(noisy(40), container, options={"movflags": "frag_keyframe+empty_moov"} if into_a_frame else None)
    if container == "mp4" and not into_a_frame:
        content = video(noisy(40), path=tmp_path / "a.mp4", options={"movflags": "faststart"})
    *frames, damage = read(content[: packet_places(content)[24][0] + into_a_frame])
    assert isinstance(damage, Damage) and 0.7 < damage.start < 1.1
    assert [frame.number for frame in frames] == list(range(len(frames)))


def test_a_gif_that_is_cut_short_ends_in_damage():
    first, *others = map(Image.fromarray, noisy(5))
    first.save(saved := io.BytesIO(), "GIF", save_all=True, append_images=others, duration=100)
    *frames, damage = read(saved.getvalue()[:-200])
    assert (len(frames), type(damage), damage.start) == (4, Damage, 0.4)


@pytest.mark.parametrize("tail", [b"", b";", b";\r\nsaved by something"])
def test_what_follows_a_gifs_last_frame_is_no_damage(tail):
    assert [type(each) for each in read(gif(COLOURS, 100)[:-1] + tail)] == [Frame] * 3


def test_what_holds_no_video_is_refused():
    with pytest.raises(UnreadableFile, match=r"'a\.bin' cannot be read"):
        read(video(noisy(3))[:600])
    assert not is_video(File("", recording([0] * 100)))


def test_frames_past_the_limit_are_refused_before_any_is_decoded():
    with pytest.raises(TooLarge, match="48 by 32 pixels"):
        read(video(plain(0)), max_image_pixels=1000)
