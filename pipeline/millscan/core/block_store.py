"""Content-addressed, write-once storage for the large fields of a resume state.

A coil's defect list grows at its end. Its JSON is split into blocks that are named by their digest,
so a commit writes only the last few blocks, regardless of the coil's length.
"""

import hashlib
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, SerializationInfo, ValidationInfo, WrapSerializer
from pydantic_core import from_json, to_json

from millscan.core.atomic_io import write_file_atomically

_BLOCK_BYTES = 1 << 16
_MAX_INLINE_BYTES = 1 << 13
_Value = TypeVar("_Value")


class BlockStore:
    """A directory of immutable blocks, each in a file that is named by its digest.

    For each commit, call `buffer_blocks` for every field and then `write_blocks`. Once the commit
    is durable, call `remove_unreferenced_blocks`.

    Args:
        directory: The location of the block files. It is created on the first write.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._stored_digests = {path.name for path in directory.glob("*")}
        self._buffered_blocks: dict[str, bytes] = {}

    def buffer_blocks(self, content: bytes) -> list[str]:
        """Split `content` into 64 KiB blocks, and return their truncated SHA-256 digests in order.

        Args:
            content: A serialized field. It is not on disk until `write_blocks` is called.
        """
        digests = []
        for start in range(0, len(content), _BLOCK_BYTES):
            block = content[start : start + _BLOCK_BYTES]
            digests.append(digest := hashlib.sha256(block).hexdigest()[:24])
            self._buffered_blocks[digest] = block
        return digests

    def write_blocks(self) -> None:
        """Durably write the buffered blocks that are not yet stored. Call this before a commit."""
        for digest in self._buffered_blocks.keys() - self._stored_digests:
            self._directory.mkdir(exist_ok=True)
            write_file_atomically(self._directory / digest, self._buffered_blocks[digest])

    def read_blocks(self, digests: list[str]) -> bytes:
        """Read and return the content for which `buffer_blocks` returned `digests`."""
        return b"".join((self._directory / digest).read_bytes() for digest in digests)

    def remove_unreferenced_blocks(self) -> None:
        """Delete the stored blocks that were not buffered since the last call; clear the buffer.

        Call this after a commit, when the previous state's blocks are no longer needed.
        """
        for digest in self._stored_digests - self._buffered_blocks.keys():
            (self._directory / digest).unlink(missing_ok=True)
        self._stored_digests, self._buffered_blocks = set(self._buffered_blocks), {}


def _serialize_field(value: Any, default_serializer: Any, info: SerializationInfo) -> Any:
    """Serialize `value` inline, or as block digests if it is large and the context is a store."""
    serialized_value = default_serializer(value)
    if isinstance(info.context, BlockStore) and value:
        content = to_json(serialized_value, inf_nan_mode="constants")
        return (
            {"shelved": info.context.buffer_blocks(content)}
            if len(content) > _MAX_INLINE_BYTES
            else serialized_value
        )
    return serialized_value


def _deserialize_field(value: Any, info: ValidationInfo) -> Any:
    """Load the content that block digests refer to. An inline `value` is returned unchanged."""
    if (
        isinstance(value, dict)
        and value.keys() == {"shelved"}
        and isinstance(info.context, BlockStore)
    ):
        return from_json(info.context.read_blocks(value["shelved"]))
    return value


BlockStored = Annotated[
    _Value, BeforeValidator(_deserialize_field), WrapSerializer(_serialize_field)
]
"""A field that is stored in the pydantic context's `BlockStore` if its JSON exceeds 8 KiB."""
