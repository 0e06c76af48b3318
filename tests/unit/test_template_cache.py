from pathlib import Path

from offramp.common import deployment
from offramp_cli.local.template import compute_cache_key


def test_the_cache_key_depends_on_the_deployment_constants(tmp_path, monkeypatch):
    original_key = compute_cache_key(connection_cap=16)
    copy_path = tmp_path / "deployment.py"
    copy_path.write_text(Path(deployment.__file__).read_text())
    monkeypatch.setattr(deployment, "__file__", str(copy_path))
    assert compute_cache_key(connection_cap=16) == original_key

    copy_path.write_text(copy_path.read_text() + "FULL_RETENTION_DAYS = 8\n")
    assert compute_cache_key(connection_cap=16) != original_key
