"""Writing a file so that a full disk or a kill leaves the previous one as it was."""

import contextlib
import errno
import os
import secrets
import shutil
from pathlib import Path


def replace_file(path: Path, content: bytes | str) -> None:
    """A reader finds all of the old content or all of the new. Raises OSError."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    if path.exists() and not path.is_file():
        # A pipe or a device cannot be replaced, and holds nothing to lose.
        path.write_bytes(data)
        return
    path = Path(os.path.realpath(path))
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "it is read-only", str(path))
    draft = path.with_name(f".{secrets.token_hex(4)}-{path.name[-50:]}.draft")
    try:
        with draft.open("xb") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(path, draft)
            file.write(data)
            file.flush()
            # A network file system may say only now that it is full.
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
