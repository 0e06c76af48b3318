"""The steps that see all attachments of an account need memory only for one batch."""

import json
import tracemalloc

import pytest

from offramp.catalog.loader import parse_catalog
from offramp.common.clock import utc_now
from offramp.engine.full.attachments.layout import add_attachment_parts, encode_manifest
from offramp.engine.full.attachments.listing import list_attachments, store_batches
from offramp.engine.full.inventory import build_inventory
from offramp.engine.full.plan import BuiltPart
from offramp.engine.full.planner import plan_single_file
from offramp.postgres.copy import Spool
from offramp.postgres.database import Database
from offramp_cli.export.attachments import StagingStorage
from tests.support.attachments import DOCUMENTS_SCHEMA, DOCUMENTS_SECTION, build_store_section
from tests.support.drivers import CATALOG_HEADER

FILE_COUNT, BATCH_COUNT, BATCH_SIZE = 1_000_000, 100, 10_000


@pytest.mark.long
def test_a_million_files_are_planned_and_listed_in_bounded_memory(database, tmp_path):
    database.execute_sql(
        f"{DOCUMENTS_SCHEMA} insert into documents (account_id, storage_key, name) "
        f"select 1, md5(n::text), 'Contract ' || n || '.pdf' from generate_series(1, {FILE_COUNT}) n; analyze"
    )
    catalog = parse_catalog(CATALOG_HEADER + DOCUMENTS_SECTION + build_store_section("http://127.0.0.1:1"))
    storage = StagingStorage(tmp_path)
    sizes = json.dumps([150_000] * BATCH_SIZE).encode()
    paths = json.dumps([f"files/documents/{n}/Contract {n}.pdf" for n in range(BATCH_SIZE // 2)]).encode()
    with Spool() as spool, Database.from_dsn(database.dsn).open_session() as session:
        inventory = build_inventory(session, catalog, "1")
        tracemalloc.start()
        try:
            source_rows = list_attachments(session, spool, inventory.attachments)
            plan = store_batches(plan_single_file(inventory, utc_now()), source_rows, storage)
            for batch_index in range(BATCH_COUNT):
                storage.put_object(plan.attachments.build_storage_key("sizes", batch_index), sizes)
            plan = add_attachment_parts(plan, storage)
            storage.put_object(plan.attachments.build_storage_key("paths", "hash"), paths)
            built_parts = [
                BuiltPart(
                    size=1, sha256="hash", row_counts=[table_slice.row_count for table_slice in part], consistent=True
                )
                for part in plan.parts
            ]
            manifest_size = sum(map(len, encode_manifest(plan, plan.build_manifest(built_parts), storage)))
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert (plan.attachments.file_count, len(plan.attachments.parts)) == (FILE_COUNT, 2 * BATCH_COUNT)
    assert len(plan.model_dump_json()) < 100_000
    assert peak_bytes < 20 * 2**20 < manifest_size
