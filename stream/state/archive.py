"""The container format of stored files: an uncompressed zip of `.npy` arrays and a JSON header, each with a CRC-32."""

import contextlib
import io
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import msgspec
import numpy as np

from ..errors import NextappError

FORMAT_VERSION = 2
_ENVELOPE_MEMBER = "header.json"


class CorruptFileError(Exception):
    """The content of a stored file differs from what was written."""


class _Envelope(msgspec.Struct):
    format: int = msgspec.field(name="format")
    arrays: list[str] = msgspec.field(name="arrays", default_factory=list)  # the name of `0.npy`, `1.npy`, and so on
    header: msgspec.Raw = msgspec.field(name="header", default=msgspec.Raw(b"null"))


class ArchiveWriter:
    """Writes an archive to `file` incrementally: first the arrays, and then the header."""

    def __init__(self, file: IO[bytes]) -> None:
        self._zip_file = zipfile.ZipFile(file, "w")
        self._array_names: list[str] = []

    def add_array(self, name: str, array: np.ndarray) -> None:
        """Write `array` under `name`."""
        with self._zip_file.open(f"{len(self._array_names)}.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array(member, array, allow_pickle=False)
        self._array_names.append(name)

    def finish(self, header: Any, format: int = FORMAT_VERSION) -> None:
        """Write `header` as JSON, with the version number `format`, and complete the archive."""
        envelope = _Envelope(format, self._array_names, msgspec.Raw(msgspec.json.encode(header)))
        self._zip_file.writestr(_ENVELOPE_MEMBER, msgspec.json.encode(envelope))
        self._zip_file.close()


def write_archive(file: IO[bytes], header: Any, arrays: Mapping[str, np.ndarray], format: int = FORMAT_VERSION) -> None:
    """Write an archive of `header` and `arrays` to `file`, with the version number `format`."""
    writer = ArchiveWriter(file)
    for name, array in arrays.items():
        writer.add_array(name, array)
    writer.finish(header, format)


class Archive:
    """Reads the archive in `data`, and raises CorruptFileError if it is invalid. `format` is its version number.

    `data` must be bytes or a local file, so that a network error is never mistaken for corruption.
    """

    def __init__(self, data: bytes | IO[bytes]) -> None:
        with _convert_errors_to_corruption():
            self._zip_file = zipfile.ZipFile(io.BytesIO(data) if isinstance(data, bytes) else data)
            self._envelope = msgspec.json.decode(self._zip_file.read(_ENVELOPE_MEMBER), type=_Envelope)
        self.format = self._envelope.format
        self._member_names = {name: f"{index}.npy" for index, name in enumerate(self._envelope.arrays)}
        if self.format > FORMAT_VERSION:
            raise NextappError(f"it is in format {self.format}, from a newer nextapp: upgrade this one")

    def __contains__(self, name: str) -> bool:
        return name in self._member_names

    def read_header[Header](self, header_type: type[Header]) -> Header:
        """Return the header, decoded as `header_type`."""
        with _convert_errors_to_corruption():
            return msgspec.json.decode(self._envelope.header, type=header_type)

    def read_array(self, name: str) -> np.ndarray:
        """Return the array `name`."""
        with _convert_errors_to_corruption(), self._zip_file.open(self._member_names[name]) as member:
            array = np.lib.format.read_array(member, allow_pickle=False)
            if member.read():  # zipfile checks the CRC only on reaching the end of the member.
                raise ValueError(f"the array {name} has trailing bytes")
            return array

    def read_arrays(self) -> dict[str, np.ndarray]:
        """Return all arrays, by name."""
        return {name: self.read_array(name) for name in self._member_names}


@contextlib.contextmanager
def _convert_errors_to_corruption() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Corrupt data can cause nearly any exception in zipfile or numpy.
        raise CorruptFileError(f"{type(error).__name__}: {error}") from None
