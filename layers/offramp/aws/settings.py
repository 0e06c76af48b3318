"""A function's settings, read from the `OFFRAMP_*` environment variables that the stack defines."""

import os
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from offramp.common.deployment import DEFAULT_CONNECTION_CAP, DEFAULT_RECHECK_EVENTS_PER_DAY


# pydantic-settings would add about 20 ms to every cold start.
class Settings(BaseModel):
    model_config = ConfigDict(frozen=True)

    config_directory: Path  # contains catalog.toml and database-ca.pem
    records_table: str
    transient_table: str
    bucket: str
    database_secret: str
    database_host: str | None = None
    database_port: int | None = None
    database_name: str | None = None
    database_sslmode: str = "verify-full"
    connection_cap: int = DEFAULT_CONNECTION_CAP
    recheck_events_per_day: int = DEFAULT_RECHECK_EVENTS_PER_DAY
    data_region: str
    sender: str
    secrets_key: str
    event_bus: str = "default"
    aws_account: str
    public_url: str = ""
    full_workflow: str = ""
    warehouse_workflow: str = ""
    loopback_stores: bool = False
    grants: str = ""  # `FunctionGrants` as JSON
    outbound_probe_url: str = ""


def load_settings(config_directory: Path) -> Settings:
    """Return the settings with `config_directory`; every other field comes from the environment."""
    values = {name: value for name in Settings.model_fields if (value := os.environ.get(f"OFFRAMP_{name.upper()}"))}
    return Settings.model_validate(values | {"config_directory": config_directory})
