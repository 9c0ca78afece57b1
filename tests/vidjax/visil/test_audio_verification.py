"""Tests of whether deleting a file would lose audio or subtitles."""

from fractions import Fraction

import av
import numpy as np
import pytest

from vidjax.visil.deduplication.audio_verification import compare_audio, count_audible_channels

RATE = 48_000
TIMES = np.arange(7 * RATE) / RATE
_LAYOUTS = {1: "mono", 2: "stereo", 6: "5.1"}


def make_tone(hertz):
    return 0.2 * np.sin(2 * np.pi * hertz * TIMES)


def make_melody(seed, pitch_range=(150, 600)):
    """Returns four decaying notes per second, each with three harmonics."""
    pitches = np.random.default_rng(seed).uniform(*pitch_range, 28)[(4 * TIMES).astype(int)]
    phases = 2 * np.pi * pitches.cumsum() / RATE
    return 0.15 * sum(np.sin(n * phases) / n for n in (1, 2, 3)) * np.exp(-8 * (TIMES % 0.25))


def make_noise(seed):
    return 0.1 * np.random.default_rng(seed).standard_normal(len(TIMES))


def select_range(start, end):
    return (start <= TIMES) & (end > TIMES)


def write_tracks(path, *tracks, codec="aac", rate=RATE, bit_rate=96_000, subtitles=()):
    """Writes a black video with audio tracks of shape [N] or [channels, N], sampled at `RATE`."""
    with av.open(str(path), "w") as container:
        video = container.add_stream("mpeg4", 1, width=16, height=16)
        arrays = [np.atleast_2d(track).astype(np.float32) for track in tracks]
        streams = [
            container.add_stream(codec, rate, layout=_LAYOUTS[len(array)], bit_rate=bit_rate)
            for array in arrays
        ]
        subtitle_stream = container.add_mux_stream("subrip") if subtitles else None
        packets = []
        for index in range(7):
            frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            frame.pts = index
            packets += video.encode(frame)
        packets += video.encode()
        for stream, array in zip(streams, arrays, strict=True):
            frame = av.AudioFrame.from_ndarray(array, "fltp", _LAYOUTS[len(array)])
            frame.sample_rate, frame.pts, frame.time_base = RATE, 0, Fraction(1, RATE)
            packets += [*stream.encode(frame), *stream.encode()]
        for index, text in enumerate(subtitles):
            packet = av.Packet(text.encode())
            packet.stream, packet.time_base = subtitle_stream, Fraction(1)
            packet.pts, packet.dts, packet.duration = index, index, 1
            packets.append(packet)
        container.mux(packets)
    return str(path)


MUSIC = make_melody(0)
VOICE = make_melody(1, (700, 1000))


@pytest.fixture(scope="module")
def music_path(tmp_path_factory):
    return write_tracks(tmp_path_factory.mktemp("audio") / "music.mp4", MUSIC)


@pytest.mark.parametrize(
    ("name", "track", "options"),
    [
        ("opus.mkv", MUSIC, {"codec": "libopus", "bit_rate": 32_000}),
        ("mp3.avi", MUSIC, {"codec": "libmp3lame", "rate": 22_050, "bit_rate": 48_000}),
        ("mp2.ts", MUSIC, {"codec": "mp2"}),
        ("telephone.mov", MUSIC, {"codec": "pcm_mulaw", "rate": 8000}),
        ("quiet.mp4", MUSIC / 10, {}),
        ("delayed.mp4", np.pad(MUSIC, (5000, 0)), {}),
        ("upmixed.mkv", np.stack([MUSIC, MUSIC]), {"codec": "flac"}),
    ],
)
def test_compare_audio_accepts_another_encoding(music_path, tmp_path, name, track, options):
    copy_path = write_tracks(tmp_path / name, track, **options)
    assert compare_audio(music_path, copy_path) is None
    assert compare_audio(copy_path, music_path) is None


@pytest.mark.parametrize(
    ("kept", "other"),
    [
        pytest.param(MUSIC, make_melody(2), id="melody"),
        pytest.param(MUSIC, MUSIC + VOICE / 5, id="voice-over"),
        pytest.param(MUSIC, MUSIC + VOICE * select_range(3.5, 4.5), id="one second"),
        pytest.param(MUSIC, MUSIC + make_tone(7000), id="high tone"),
        pytest.param(make_tone(440), make_tone(445), id="pitch"),
        pytest.param(make_tone(6000), make_tone(9000), id="high pitch"),
        pytest.param(make_noise(0), make_noise(1), id="noise"),
    ],
)
def test_compare_audio_reports_different_content(tmp_path, kept, other):
    paths = write_tracks(tmp_path / "a.mp4", kept), write_tracks(tmp_path / "b.mp4", other)
    assert "audio differs" in compare_audio(*paths)
    assert "audio differs" in compare_audio(*paths[::-1])


@pytest.mark.parametrize(
    ("superset", "subset", "reason"),
    [
        pytest.param([MUSIC], [], "has none", id="absent"),
        pytest.param([MUSIC], [0 * MUSIC], "has none", id="silent"),
        pytest.param([VOICE * select_range(6, 6.2)], [0 * MUSIC], "has none", id="late beep"),
        pytest.param([MUSIC], [MUSIC[: 6 * RATE]], "differs", id="shorter"),
        pytest.param([VOICE, MUSIC], [MUSIC], "track 1 differs", id="extra track"),
        pytest.param([np.stack([MUSIC, VOICE])], [MUSIC + VOICE], "differs", id="downmix"),
        pytest.param(
            [np.stack([make_melody(seed) for seed in range(6)])],
            [np.stack([MUSIC + make_melody(2), make_melody(1) + make_melody(2)])],
            "differs",
            id="surround",
        ),
    ],
)
def test_compare_audio_allows_deleting_only_the_subset(tmp_path, superset, subset, reason):
    superset_path = write_tracks(tmp_path / "superset.mkv", *superset, codec="flac")
    subset_path = write_tracks(tmp_path / "subset.mkv", *subset, codec="flac")
    assert compare_audio(superset_path, subset_path) is None
    assert reason in compare_audio(subset_path, superset_path)


def test_compare_audio_aligns_an_excerpt_by_its_offset(music_path, tmp_path):
    excerpt_path = write_tracks(tmp_path / "excerpt.mp4", MUSIC[select_range(4, 6.5)])
    assert compare_audio(music_path, excerpt_path, offset_seconds=4.2) is None
    assert "differs" in compare_audio(music_path, excerpt_path, offset_seconds=1)


def test_compare_audio_reports_subtitles_that_the_kept_file_lacks(tmp_path):
    plain, english, english_copy, french = (
        write_tracks(tmp_path / f"{index}.mkv", subtitles=cues)
        for index, cues in enumerate([(), ("Hi", "Bye"), ("<i>Hi</i>", "Bye"), ("Salut",)])
    )
    assert compare_audio(english, plain) is None
    assert compare_audio(english, english_copy) is None
    assert "subtitles" in compare_audio(plain, english)
    assert "subtitles" in compare_audio(english, french)


def test_compare_audio_reports_a_track_or_file_that_does_not_decode(music_path, tmp_path):
    path = tmp_path / "unknown.mkv"
    write_tracks(path, MUSIC)
    path.write_bytes(path.read_bytes().replace(b"A_AAC", b"A_XYZ"))
    assert "cannot be compared" in compare_audio(music_path, str(path))
    assert "cannot be compared" in compare_audio(music_path, str(tmp_path / "missing.mp4"))
    assert count_audible_channels(str(path)) == 0


def test_count_audible_channels_ignores_silent_tracks(tmp_path):
    tracks = 0 * MUSIC, np.stack([MUSIC, VOICE]), VOICE * select_range(6, 7)
    assert count_audible_channels(write_tracks(tmp_path / "a.mkv", *tracks, codec="flac")) == 3
    assert count_audible_channels(write_tracks(tmp_path / "b.mkv")) == 0


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_compare_audio_returns_a_result_for_any_corrupt_file(tmp_path, name):
    path = tmp_path / name
    subtitles = ("Hi",) if name == "a.mkv" else ()
    write_tracks(path, MUSIC[: RATE // 4], rate=8000, bit_rate=16_000, subtitles=subtitles)
    content = np.fromfile(path, np.uint8)
    silent_path = write_tracks(tmp_path / "silent.mp4")
    rng = np.random.default_rng(0)
    reasons = []
    for _ in range(30):
        corrupt_content = content.copy()
        corrupt_content[rng.integers(len(content), size=8)] = rng.integers(256, size=8)
        corrupt_content.tofile(path)
        compare_audio(str(path), str(path))
        reasons.append(compare_audio(silent_path, str(path)))
    assert sum(reason is not None for reason in reasons) >= 20
