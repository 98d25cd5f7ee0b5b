"""The flight recorder."""

import os
from pathlib import Path


def write_trace(directory: str | os.PathLike[str]) -> list[Path]:
    """Writes the latest rounds of every open group of this process into a directory, for `shunter report`.

    It makes the directory if need be, and returns the files. It is not collective, and works while another thread
    waits in a call. On a GPU, calls that are still queued are left out.
    """
    from shunter import _library

    if not _library.is_running():
        return []
    # A path is bytes, which JSON's text cannot always spell.
    names = _library.control("trace", Directory=list(os.fsencode(directory))).get("Files", ())
    return [Path(directory, name) for name in names]
