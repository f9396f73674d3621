import pytest

from toolweave_sandbox.wire import FrameReader, frame, split_frames

FRAMES = [(20, 0, b"abc"), (25, 2**32 - 1, b""), (22, 7, bytes(range(256)) * 4), (21, 1, b"\n")]
STREAM = b"".join(frame(*parts) for parts in FRAMES)


@pytest.mark.parametrize("trailing", [b"", b"\x14", frame(20, 0, b"cut short")[:-1]])
@pytest.mark.parametrize("piece", [1, 7, 10, 10_000])
def test_frames_survive_any_split(piece, trailing):
    reader, frames, stream = FrameReader(), [], STREAM + trailing
    for at in range(0, len(stream), piece):
        reader.feed(stream[at : at + piece])
        while (header := reader.header()) and (payload := reader.take(header[2])) is not None:
            frames.append((*header[:2], payload))
    assert frames == FRAMES
    assert reader.is_empty() == (not trailing)


def test_a_header_is_seen_before_its_payload():
    reader = FrameReader()
    reader.feed(frame(22, 3, b"payload")[:-7])
    assert reader.header() == (22, 3, 7)
    assert reader.take(7) is None


def test_a_batch_splits_into_its_frames():
    assert list(split_frames(memoryview(STREAM))) == FRAMES
