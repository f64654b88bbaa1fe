"""A zip's checksums cover only its members' contents. This one, in the zip's comment, covers the rest of the file."""

import hashlib
import itertools
import os
import zipfile
from typing import IO

_LABEL, _DIGITS = b"fusegen sha256 ", 64
BLANK = _LABEL + b"0" * _DIGITS
_END_RECORD, _END_BYTES = b"PK\5\6", 22  # it ends with the length of the comment


def _digest(stream: IO[bytes], file: zipfile.ZipFile) -> bytes:
    """Weights are passed over, so that they are read only once."""
    size, digest, position = stream.seek(0, os.SEEK_END), hashlib.sha256(), 0
    weights = [
        (following.header_offset - member.compress_size, following.header_offset)
        for member, following in itertools.pairwise(file.infolist())
        if member.filename.startswith("data/")
    ]
    for start, end in (*weights, (size - _DIGITS, size)):
        if not position <= start <= end <= size:
            raise zipfile.BadZipFile("its members overlap")
        stream.seek(position)
        digest.update(stream.read(start - position))
        position = end
    return digest.hexdigest().encode()


def fill_in(stream: IO[bytes]) -> None:
    """For a finished zip whose comment is BLANK."""
    with zipfile.ZipFile(stream) as file:
        digest = _digest(stream, file)
    stream.seek(-_DIGITS, os.SEEK_END)
    stream.write(digest)


def check(stream: IO[bytes], file: zipfile.ZipFile) -> None:
    """A zip with no comment, as earlier releases wrote, has only its members' checksums."""
    stream.seek(-_END_BYTES, os.SEEK_END)
    if (tail := stream.read()).startswith(_END_RECORD) and tail.endswith(b"\0\0"):
        return
    digest = _digest(stream, file)
    stream.seek(-len(BLANK), os.SEEK_END)
    if stream.read() != _LABEL + digest:
        raise zipfile.BadZipFile("its checksum does not match")
