"""Cuts the measured batches into parts, and lists the files of the built parts in the manifest."""

import json
from collections.abc import Iterator

from offramp.common.sizing import DataSize, pack_ranges
from offramp.engine.full.attachments.plan import AttachmentPart, AttachmentPlan, TemporaryStorage
from offramp.engine.full.manifest import Manifest
from offramp.engine.full.plan import FullPlan, TableSlice


def load_sizes(attachments: AttachmentPlan, storage: TemporaryStorage, batch_index: int) -> list[int]:
    sizes: list[int] = json.loads(storage.get_object(attachments.build_storage_key("sizes", batch_index)))
    return sizes


def add_attachment_parts(plan: FullPlan, storage: TemporaryStorage) -> FullPlan:
    """Return `plan` with the parts of its attachments after those of its tables. Every batch must be measured."""
    attachments = plan.require_attachments()
    parts = [
        AttachmentPart(batch_index=batch_index, start_index=span.start, size=size)
        for batch_index in range(attachments.batch_count)
        for span, size in pack_ranges(
            [DataSize(1, byte_count) for byte_count in load_sizes(attachments, storage, batch_index)],
            attachments.part_limit,
        )
    ]
    slices = [
        [TableSlice(table_index=attachments.table_index, sequence=sequence, row_count=part.size.row_count)]
        for sequence, part in enumerate(parts, 1)
    ]
    return plan.copy_with_changes(parts=[*plan.parts, *slices], attachments=attachments.copy_with_changes(parts=parts))


def encode_manifest(plan: FullPlan, manifest: Manifest, storage: TemporaryStorage) -> Iterator[bytes]:
    """Yield `manifest` as JSON, with the paths of the attachments added to the files of their parts.

    Millions of paths would not fit in memory as a model, so those of one part at a time are inserted into the text.
    """
    content, offset = manifest.to_json_bytes(exclude_none=True), 0
    for part in manifest.parts[plan.table_part_count :]:
        paths = json.loads(storage.get_object(plan.require_attachments().build_storage_key("paths", part.sha256)))
        list_offset = content.index(b"[", content.index(f'"name": "{part.name}"'.encode(), offset)) + 1
        yield content[offset:list_offset]
        yield "".join(f"\n        {json.dumps(path, ensure_ascii=False)}," for path in paths).encode()
        offset = list_offset
    yield content[offset:]
