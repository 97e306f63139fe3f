"""The most tokens that a provider charges for an image or a PDF."""

import io
import math
from weakref import WeakKeyDictionary

from stepline.schemas.errors import StepFailed
from stepline.schemas.wire import File, files

# Claude counts a token for 750 pixels, and OpenAI up to 2.5 for a patch of 1,024.
_PIXELS_PER_TOKEN = 400
# Gemini charges a flat rate for small images, and every provider scales large ones down.
_FEWEST_PER_IMAGE, _MOST_PER_IMAGE = 1120, 6400
# A page goes as its text and as a picture.
_PER_PAGE = 4600

_measured: WeakKeyDictionary[File, int] = WeakKeyDictionary()


def most_tokens(file: File) -> int:
    """Slow the first time for a PDF. Raises StepFailed if the file is damaged."""
    tokens = _measured.get(file)
    if tokens is None:
        tokens = _measured[file] = _pdf(file) if file.media_type == files.PDF else _image(file)
    return tokens


def _image(file: File) -> int:
    import imagesize

    width, height = imagesize.get(io.BytesIO(file.data))
    if min(width, height) <= 0:
        raise _unreadable(file, "it is a damaged image")
    tokens = math.ceil(width * height / _PIXELS_PER_TOKEN)
    return min(max(tokens, _FEWEST_PER_IMAGE), _MOST_PER_IMAGE)


def _pdf(file: File) -> int:
    import pypdf  # Slow to import.

    try:
        return len(pypdf.PdfReader(io.BytesIO(file.data)).pages) * _PER_PAGE
    except pypdf.errors.FileNotDecryptedError:
        raise _unreadable(file, "it needs a password") from None
    except pypdf.errors.DependencyError:
        raise _unreadable(file, "it is encrypted") from None
    except Exception:  # A damaged file makes the parser raise anything.
        raise _unreadable(file, "it is a damaged PDF") from None


def _unreadable(file: File, why: str) -> StepFailed:
    reason = f"{files.describe(file.name)} cannot be shown to a model, because {why}."
    return StepFailed(reason, cause=files.UNSUPPORTED)
