"""A strict reader of Avro's bytes.

fastavro's compiled one takes an index of -1 for the last, and overflows the stack on deep nesting.
So its Python one runs here, on a decoder that checks what it reads.
"""

import io
from collections.abc import Iterator
from typing import Any

from fastavro import _read_py
from fastavro.io.binary_decoder import BinaryDecoder


class _Decoder(BinaryDecoder):
    def __init__(self, raw: bytes) -> None:
        self.fo = io.BytesIO(raw)
        self._items_left = len(raw)

    def _read_number(self, bits: int) -> int:
        number = 0
        for shift in range(0, bits, 7):
            if not (byte := self.fo.read(1)):
                raise EOFError
            number |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80 and number < 1 << bits:
                return int((number >> 1) ^ -(number & 1))
            if byte[0] < 0x80:
                break
        raise OverflowError

    def read_long(self) -> int:
        return self._read_number(64)

    def read_int(self) -> int:
        return self._read_number(32)

    def read_index(self) -> int:
        if (index := self.read_int()) < 0:
            raise IndexError
        return index

    read_enum = read_index

    def read_boolean(self) -> bool:
        return (False, True)[self.fo.read(1)[0]]

    def iter_array(self) -> Iterator[None]:
        """Items that take no bytes could otherwise be endless."""
        for _ in self._iter_array_or_map():  # type: ignore[no-untyped-call]
            if (left := self._items_left - 1) < 0:
                raise OverflowError
            self._items_left = left
            yield


def read(raw: bytes, schema: Any, named: dict[str, Any]) -> Any:
    """Raises ValueError."""
    decoder, read_data = _Decoder(raw), _read_py.read_data
    try:
        data = read_data(decoder, schema, {"writer": named, "reader": {}})  # type: ignore[no-untyped-call]
    except RecursionError:
        raise ValueError("it nests too deeply") from None
    except EOFError:
        raise ValueError("it ends too soon") from None
    except Exception as error:
        raise ValueError(f"it does not fit the schema ({type(error).__name__})") from None
    if extra := len(raw) - decoder.fo.tell():
        raise ValueError(f"{extra} bytes are left over")
    return data
