"""Other programs can read the ZIP parts."""

from offramp.common.sizing import DataSize
from tests.support.drivers import ACCOUNTS_SCHEMA, build_table_section, plan_full_export
from tests.support.programs import extract_with_unzip, read_member_sizes_with_java


def test_unzip_and_java_read_small_and_large_parts(database, tmp_path):
    database.execute_sql(
        f"{ACCOUNTS_SCHEMA} create table größe as select 1 account_id, n, repeat(md5(n::text), 20) v "
        "from generate_series(1, 20000) n"
    )
    with plan_full_export(
        database.dsn, build_table_section("größe", "n", "v"), limit=DataSize(20_000, 2**30)
    ) as driver:
        export = driver.finish_export()
    paths = [tmp_path / part["name"] for part in export.manifest["parts"]]
    for path, content in zip(paths, driver.part_contents, strict=True):
        path.write_bytes(content)
    assert len(paths) == 2
    assert extract_with_unzip(paths) == b"".join(export.files.values())
    assert read_member_sizes_with_java(paths) == {name: len(content) for name, content in export.files.items()}
