import shutil
import subprocess
import sys

import psutil
import psycopg
import pytest

from offramp.errors import OfframpError
from offramp_cli.local.postgres import run_embedded_postgres
from tests.support.commands import wait_for_processes
from tests.support.postgres import Database


def test_a_server_restarts_has_a_standby_and_leaves_no_process_or_file():
    existing_processes = set(psutil.Process().children(recursive=True))
    with run_embedded_postgres({"work_mem": "7MB"}) as server:
        database = Database.create_database(server)
        database.execute_sql("create table sample as select 1 as n")
        server.restart_server({"timezone": "America/New_York"})
        query = "select current_setting('work_mem'), current_setting('timezone'), n from sample"
        assert database.query_rows(query) == [("7MB", "America/New_York", 1)]
        with server.run_standby() as standby:
            assert Database(standby, database.name).query_rows("select pg_is_in_recovery(), n from sample") == [
                (True, 1)
            ]
            server_processes = set(psutil.Process().children(recursive=True)) - existing_processes
        with pytest.raises(OfframpError, match="no_such_setting"):
            server.restart_server({"no_such_setting": 1})
    assert server_processes
    assert wait_for_processes(server_processes, timeout_seconds=30) == []
    assert not server.log_path.parent.exists()


def test_a_server_exits_when_its_parent_is_killed():
    script = (
        "from offramp_cli.local.postgres import run_embedded_postgres\n"
        "with run_embedded_postgres() as server: print(server.log_path.parent, flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        server_directory = parent.stdout.readline().decode().strip()
        server_processes = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert server_processes
    assert wait_for_processes(server_processes, timeout_seconds=30) == []
    shutil.rmtree(server_directory)


def test_a_wrong_password_is_rejected(database):
    with pytest.raises(psycopg.OperationalError, match="password"):
        psycopg.connect(database.server.build_dsn(database.name, password="wrong"))
