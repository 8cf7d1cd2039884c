import sys

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

from glueq.analysis.video import VideoWriter
from glueq.common.errors import BadInputError


def ball(position, rows=31, columns=45):
    picture = np.full((rows, columns, 3), (144, 72, 17), np.uint8)
    picture[10:16, position : position + 6] = (236, 236, 236)
    return picture


def write(path, pictures, frames_per_second=15):
    with VideoWriter(path, frames_per_second) as video:
        for picture in pictures:
            video.add(picture)


def gif_frames(path):
    with Image.open(path) as gif:
        frames = ImageSequence.Iterator(gif)
        return [(np.asarray(frame.convert("RGB")), frame.info["duration"]) for frame in frames]


def test_a_gif_holds_the_very_pictures_and_keeps_time(tmp_path):
    write(tmp_path / "a.GIF", map(ball, range(30)))
    pictures, milliseconds = zip(*gif_frames(tmp_path / "a.GIF"), strict=True)
    np.testing.assert_array_equal(pictures, [ball(position) for position in range(30)])
    assert sum(milliseconds) == 2000


def test_a_gif_drops_what_browsers_could_not_show_and_merges_still_pictures(tmp_path):
    write(tmp_path / "a.gif", [*map(ball, range(20)), *[ball(30)] * 180], frames_per_second=200)
    milliseconds = [duration for _, duration in gif_frames(tmp_path / "a.gif")]
    assert min(milliseconds) >= 20
    assert max(milliseconds) >= 880
    assert sum(milliseconds) == 1000


def test_an_mp4_is_h264_of_even_size(tmp_path):
    write(tmp_path / "new" / "a.mp4", [*map(ball, range(29)), ball(3, rows=62)])
    with av.open(tmp_path / "new" / "a.mp4") as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.name, stream.average_rate) == ("h264", 15)
        pictures = [frame.to_ndarray(format="rgb24") for frame in container.decode(stream)]
    assert np.shape(pictures) == (30, 32, 46, 3)
    assert np.abs(pictures[20][:31, :45].astype(int) - ball(20)).mean() < 5


@pytest.mark.parametrize("name", ["a.gif", "a.mp4"])
def test_a_failure_leaves_the_old_file_alone(tmp_path, name):
    def pictures():
        yield from map(ball, range(5))
        raise RuntimeError

    (tmp_path / name).write_text("old")
    with pytest.raises(RuntimeError):
        write(tmp_path / name, pictures())
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "old"}


def test_what_cannot_be_written_is_refused_at_once(tmp_path, monkeypatch):
    with pytest.raises(BadInputError, match=r"must end in \.mp4 or \.gif"):
        VideoWriter(tmp_path / "a.avi", 15)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(BadInputError, match=r'pip install "\.\[video\]"'):
        VideoWriter(tmp_path / "a.mp4", 15)
