"""Writes small videos whose pixels encode each frame's index, and reads those indices back."""

import os
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from data_pipelines.decoding.jpeg import encode_jpeg
from data_pipelines.metadata import Entry
from data_pipelines.records import protos, tfrecord
from data_pipelines.video_reader import open_reader

_BIT_VALUES = 2 ** np.arange(12).reshape(3, 4)


def make_indexed_frame(index, size=(48, 64)):
    """Returns a frame that encodes `index` in binary blocks, which survive lossy compression."""
    blocks = Image.fromarray(np.uint8((index & _BIT_VALUES > 0) * 255))
    return np.asarray(blocks.resize(size[::-1], Image.Resampling.NEAREST).convert("RGB"))


def read_frame_index(rgb):
    """Inverts `make_indexed_frame`."""
    blocks = Image.fromarray(np.ascontiguousarray(rgb)).convert("L")
    return int(_BIT_VALUES[np.asarray(blocks.resize((4, 3), Image.Resampling.BOX)) > 127].sum())


def encode_video(
    path,
    frames,
    fps=25,
    *,
    codec="libx264",
    options=None,
    times=None,
    format=None,
    muxer=None,
    setup=None,
    **codec_attributes,
):
    """Writes RGB arrays or `av.VideoFrame`s. `codec_attributes` are set on the codec context."""
    path.parent.mkdir(parents=True, exist_ok=True)
    frames = [
        av.VideoFrame.from_ndarray(frame) if isinstance(frame, np.ndarray) else frame
        for frame in frames
    ]
    time_base = Fraction(1, 1000) if times is not None else 1 / Fraction(fps)
    with av.open(str(path), "w", format=format, container_options=muxer or {}) as container:
        stream = container.add_stream(codec, fps, options or {})
        codec_attributes |= {"width": frames[0].width, "height": frames[0].height}
        for name, value in {"time_base": time_base, "thread_count": 1, **codec_attributes}.items():
            setattr(stream.codec_context, name, value)
        if setup:
            setup(stream)
        for index, frame in enumerate(frames):
            frame.pts = index if times is None else round(times[index] * 1000)
            frame.time_base = time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_indexed_video(path, frame_count=10, fps=25, first_index=0, size=(48, 64), **options):
    """Writes a video whose frames encode consecutive indices from `first_index`."""
    return encode_video(
        path,
        [make_indexed_frame(first_index + offset, size) for offset in range(frame_count)],
        fps,
        **options,
    )


def set_fixed_size_and_mtime(path):
    """Pads a small MP4 file and resets its date, so that neither reveals a replacement."""
    assert path.stat().st_size <= 1 << 17
    os.truncate(path, 1 << 17)
    os.utime(path, (1e9, 1e9))


def write_indexed_images(directory, frame_count=10, first_index=0, name="frame_{}.png"):
    """Writes an image sequence whose frames encode consecutive indices from `first_index`."""
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(frame_count):
        Image.fromarray(make_indexed_frame(first_index + index)).save(
            directory / name.format(index + 1)
        )
    return directory


def touch_files(root, *names):
    """Creates empty files, which suffice for dataset discovery."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def write_records(path, payloads):
    """Writes serialized records to a TFRecord file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for payload in payloads:
            tfrecord.write_record(file, payload)
    return path


def make_dmvr_record(first_index, label=None, text=None, size=(48, 64), fps=None):
    """Returns a serialized DMVR record of four indexed frames."""
    record = protos.parse_sequence_example()
    for index in range(first_index, first_index + 4):
        feature = record.feature_lists.feature_list["image/encoded"].feature.add()
        feature.bytes_list.value.append(encode_jpeg(make_indexed_frame(index, size)))
    context = record.context.feature
    context["clip/label/index"].int64_list.value.extend([] if label is None else [label])
    context["clip/label/text"].bytes_list.value.extend([text] if text else [])
    context["image/frame_rate"].float_list.value.extend([fps] if fps else [])
    return record.SerializeToString()


class DecodedVideo:
    """The frames, times, size and corruption that a reader returns for a path or an entry."""

    def __init__(self, video, short_side=4096, **entry_fields):
        entry = video if isinstance(video, Entry) else Entry(video.name, str(video), **entry_fields)
        with open_reader(entry) as reader:
            frames = [(frame, frame.render()) for frame in reader.iter_frames(short_side)]
        self.times = [frame.time for frame, _ in frames]
        self.end_time = self.times[-1] + frames[-1][0].duration
        self.frames = [image for _, image in frames]
        self.size = reader.size
        self.corruption_reason = reader.corruption_reason

    @property
    def frame_indices(self):
        return [read_frame_index(image) for image in self.frames]


def retime_video(source_path, path, *, pts_offsets=None, last_duration=None, muxer=None):
    """Remuxes a video with some frames' timestamps shifted by seconds, given by frame index."""
    with av.open(source_path) as source, av.open(path, "w", container_options=muxer) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux() if packet.size]
        time_base = packets[0].time_base
        if last_duration:
            packets[-1].duration = round(last_duration / time_base)
        for index, packet in enumerate(sorted(packets, key=lambda packet: packet.pts)):
            packet.pts += round((pts_offsets or {}).get(index, 0) / time_base)
        for packet in packets:
            packet.stream = stream
            output.mux(packet)
    return path


def write_indexed_animation(path, delays_ms, first_index=0):
    """Writes an animated GIF, WebP, PNG or AVIF whose frames encode consecutive indices."""
    path.parent.mkdir(parents=True, exist_ok=True)
    first, *others = (
        Image.fromarray(make_indexed_frame(first_index + index)) for index in range(len(delays_ms))
    )
    first.save(path, save_all=True, append_images=others, duration=list(delays_ms))
    return path
