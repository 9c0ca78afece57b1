"""Generates recordings of distinct scenes, and cuts them into clips."""

import numpy as np
from PIL import Image

from data_pipelines.metadata import Video
from data_pipelines.splits.signatures import compute_signature
from data_pipelines.storage.cache import compute_fingerprint
from data_pipelines.synthetic.videos import write_video


def make_clip_frames(scene, clip, frame_count=6, pan_speed=0, is_gray=False):
    """Returns uint8 frames [T, 48, 64, 3] of a square that moves over a scene's background.

    With a `pan_speed`, in pixels per frame, there is no square, and each clip continues the last.
    """
    rng = np.random.default_rng([scene, 0])
    width = 64 * (16 if pan_speed else 1)
    palette = rng.integers(30, 256, (3, 1 if is_gray else 3)) * np.ones(3)
    tiles = palette[rng.integers(3, size=(6, width // 8))].astype(np.uint8)
    background = np.asarray(Image.fromarray(tiles).resize((width, 48), Image.Resampling.BILINEAR))
    offsets = pan_speed * (clip * (frame_count - 1) + np.arange(frame_count))
    frames = np.stack([background[:, offset : offset + 64] for offset in offsets])
    if pan_speed:
        return frames
    corners = np.random.default_rng([scene, clip, 1]).integers(40, size=(frame_count, 2))
    for frame, (top, left) in zip(frames, corners, strict=True):
        frame[top : top + 6, left : left + 6] = 255
    return frames


def make_video(name, label=None, frames=None, **fields):
    """Returns the metadata of a video, with the scene signature of `frames` if they are set."""
    defaults = {
        "frame_count": 1,
        "fps": 25,
        "size": (8, 8),
        "stored_size": (8, 8),
        "digest": compute_fingerprint(name),
        "records": (),
        "labels": (label,) if label else (),
        "scene_signature": "" if frames is None else compute_signature(frames),
    }
    return Video(id=str(name), **defaults | fields)


def write_recordings(directory, scenes, clip_count=3):
    """Writes CLASS/SCENExCLIP.mp4, a name that shows no recording. Odd scenes are class "b"."""
    for scene in scenes:
        (class_directory := directory / "ab"[scene % 2]).mkdir(parents=True, exist_ok=True)
        for clip in range(clip_count):
            write_video(class_directory / f"{scene}x{clip}.mp4", make_clip_frames(scene, clip))
    return directory


def get_scenes(ids):
    """Returns the scenes of videos from `write_recordings`."""
    return {int(video_id.rpartition("/")[2].partition("x")[0]) for video_id in ids}


def get_ids(videos):
    """Returns the set of the videos' ids."""
    return {video.id for video in videos}
