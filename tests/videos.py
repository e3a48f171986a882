"""Videos as users have them."""

import io
from fractions import Fraction

import av
import numpy as np

CODECS = {"mp4": "libx264", "mov": "libx264", "webm": "libvpx-vp9", "matroska": "libx264", "avi": "mpeg4"}
_QUALITY = {"libx264": {"crf": "12", "sc_threshold": "0"}, "libvpx-vp9": {"crf": "12"}, "mpeg4": {}}


def video(frames, container="mp4", times=None, turn=None, options=None, path=None, codec=None):
    """At 25 frames a second or at these milliseconds, each tenth a key frame. `turn` is degrees and a flip."""
    saved = io.BytesIO()
    with av.open(path or saved, "w", container, container_options=options if container == "mp4" else None) as file:
        codec = codec or CODECS[container]
        stream = file.add_stream(codec, 25, {"g": "10", "keyint_min": "10", **_QUALITY[codec]})
        context = stream.codec_context
        context.height, context.width = np.shape(frames[0])[:2]
        context.pix_fmt = "yuv420p"
        context.time_base = clock = Fraction(1, 1000 if times else 25)
        if turn:
            stream.set_display_rotation(*turn)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels, np.uint8), "rgb24")
            frame.pts = times[number] if times else number
            frame.time_base = clock
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return path.read_bytes() if path else saved.getvalue()


def plain(*colours, size=(32, 48)):
    return [np.full((*size, 3), colour, np.uint8) for colour in colours]


def noisy(count):
    """Frames that each take many bytes."""
    rng = np.random.default_rng(0)
    return [rng.integers(0, 256, (16, 16, 3), np.uint8).repeat(4, 0).repeat(4, 1) for _ in range(count)]


def packet_places(content):
    """The offset and size of each frame's bytes, in the order of their times."""
    with av.open(io.BytesIO(content)) as file:
        packets = [packet for packet in file.demux() if packet.size]
        return [(packet.pos, packet.size) for packet in sorted(packets, key=lambda each: each.pts or each.dts or 0)]


def with_zeros(content, start, size):
    return content[:start] + bytes(size) + content[start + size :]


def decoded(path):
    """Each frame's time and pixels."""
    with av.open(path) as file:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in file.decode(video=0)]
