"""Reading a segment's frames at recovery, a window at a time.

Windows reuse their memory. Faulting in room for a whole segment takes longer than reading it.
"""

from headrace.journal import file_header, segment
from headrace.journal.disk import Readable
from headrace.journal.store import Frame


class Scan:
    def __init__(
        self, file: Readable, path: str, address: int, start: int, sequence: int, window_bytes: int
    ) -> None:
        """From the frame with this address and sequence, in the segment that begins at `start`."""
        _, _, self.salt = segment.decode_header(file.read(0, file_header.SIZE), path)
        self.address, self.sequence = address, sequence  # Of the next frame.
        self.last_frame = memoryview(b"")  # As it was read and checked.
        self.rest = b""  # All that follows the last frame, once there are no more.
        self._file = file
        self._start = start
        self._window_bytes = max(window_bytes, 1)

    @property
    def offset(self) -> int:
        return segment.offset_of(self.address, self._start)

    def next_frames(self) -> list[Frame]:
        """Empty once the file ends, or the next frame is not intact."""
        while True:
            window = self._file.read(self.offset, self._window_bytes)
            if frames := self._take_frames(window):
                return frames
            if len(window) < self._window_bytes:
                self.rest = window
                return []
            self._window_bytes *= 2

    def _take_frames(self, window: bytes) -> list[Frame]:
        frames, used = [], 0
        while frame := segment.decode_frame(window, used, self.salt, self.address, self.sequence):
            frames.append(frame)
            self.last_frame = memoryview(window)[used : used + frame.end - frame.address]
            used += len(self.last_frame)
            self.address, self.sequence = frame.end, frame.sequence + 1
        return frames
