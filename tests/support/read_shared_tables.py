"""Run with DELTA_SHARING_PYTHON. Saves what the official client loads from each table of a profile as Parquet."""

import sys

import delta_sharing

profile_path, output_directory = sys.argv[1:]
for table in delta_sharing.SharingClient(profile_path).list_all_tables():
    url = f"{profile_path}#{table.share}.{table.schema}.{table.name}"
    rows = delta_sharing.load_as_pandas(url)
    assert len(delta_sharing.load_as_pandas(url, limit=1)) == min(1, len(rows))
    assert len(delta_sharing.load_as_pandas(url, use_delta_format=True)) == len(rows)
    assert len(delta_sharing.load_as_pandas(url, version=delta_sharing.get_table_version(url))) == len(rows)
    rows.to_parquet(f"{output_directory}/{table.name}.parquet")
