"""A Pillow image of several frames that are all decoded. Importing this imports Pillow."""

from typing import Any

from PIL import Image


class Frames(Image.Image):
    """It seeks as the image of an animated GIF or of a TIFF stack does."""

    is_animated = True

    def __init__(self, frames: list[Image.Image | str], current: int) -> None:
        """In place of a frame that could not be read, there is the reason."""
        super().__init__()
        self.n_frames = len(frames)
        self._frames = frames
        self._current = -1
        self.seek(current)

    def tell(self) -> int:
        return self._current

    def seek(self, frame: int) -> None:
        if not 0 <= frame < self.n_frames:
            raise EOFError("attempt to seek outside sequence")
        if frame != self._current:
            source = self._frames[frame]
            if isinstance(source, str):
                raise OSError(f"frame {frame} of the image could not be read: {source}")
            # The copy has pixels, a palette and info of its own, which the caller may change.
            vars(self).update(vars(source) | vars(source.copy()))
            self._exif = source.getexif()
            self._current = frame

    def __reduce__(self) -> tuple[Any, ...]:
        frames = list(self._frames)
        frames[self._current] = self.copy()
        return Frames, (frames, self._current)
