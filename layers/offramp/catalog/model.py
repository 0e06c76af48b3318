"""The catalog's TOML structure, as pydantic models."""

import re
from collections.abc import Iterable
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationInfo,
    field_validator,
    model_validator,
)

from offramp.catalog.diagnostics import format_key_path, format_suggestion
from offramp.catalog.names import find_name
from offramp.catalog.object_keys import ACCOUNT_PLACEHOLDER, validate_prefix


def _wrap_text_in_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
# Not stripped, because the name of a table or column can begin or end with a space.
Name = Annotated[
    str,
    StringConstraints(min_length=1),
    BeforeValidator(lambda name: "" if isinstance(name, str) and name.isspace() else name),
]
# A trailing semicolon is common in hand-written SQL, and would break the statement that embeds it.
Sql = Annotated[Text, BeforeValidator(lambda sql: sql.rstrip("; \t\r\n") if isinstance(sql, str) else sql)]
TextOrList = Annotated[tuple[Text, ...], BeforeValidator(_wrap_text_in_list)]

_VOLATILE_SQL_PATTERN = re.compile(
    r"\b(now|age|random|timeofday|(clock|statement|transaction)_timestamp|gen_random_uuid|uuid_generate_v[14])(?=\s*\()"
    r"|\b(current_(date|time|timestamp)|localtime|localtimestamp)\b",
    re.IGNORECASE,
)


def find_volatile_sql(sql: str) -> str | None:
    """Return the first function in `sql` whose result changes by itself, such as now."""
    match = _VOLATILE_SQL_PATTERN.search(sql)
    return match[0] if match else None


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Product(Section):
    name: Annotated[Text, Field(pattern=r"^\s*[A-Za-z0-9][A-Za-z0-9_.-]{0,62}\s*$")]
    title: Text | None = None
    register_url: Annotated[Text, Field(pattern=r"^\s*https?://")] | None = None

    @property
    def display_name(self) -> str:
        return self.title or self.name


def is_time_zone_name(name: str) -> bool:
    """Return whether `name` is UTC or has the form Area/City.

    PostgreSQL reads an abbreviation such as CET without daylight saving, and inverts the sign of an offset such as +02.
    """
    return bool(re.fullmatch(r"(?i:UTC)|[A-Za-z]+(/[A-Za-z0-9_+-]+){1,2}", name))


def _validate_time_zone(name: str) -> str:
    if not is_time_zone_name(name):
        raise ValueError('must be "UTC" or an IANA time zone name, like "Europe/Berlin"')
    return name


class DatabaseSection(Section):
    timezone: Annotated[Text, AfterValidator(_validate_time_zone)] | None = None


class AccountSection(Section):
    table: Name
    query: Sql | None = None  # defines `table`, like a view
    key: Name
    identity: Sql | None = None
    plan: Sql | None = None
    region: Sql | None = None
    closed_at: Sql | None = None
    admins: Sql | None = None
    members: Name | None = None

    @field_validator("identity")
    @classmethod
    def _validate_identity(cls, identity: str | None) -> str | None:
        if name := find_volatile_sql(identity or ""):
            raise ValueError(f"uses {name}, so its value changes; use only columns of the row that never change")
        return identity

    @property
    def expressions(self) -> dict[str, str]:
        """The SQL that is evaluated on the account's row, by key."""
        return {key: sql for key in ("identity", "plan", "region", "closed_at") if (sql := getattr(self, key))}


class FieldSection(Section):
    sql: Sql | None = None
    description: Text | None = None
    references: Text | None = None
    values: tuple[str | int | bool, ...] | None = None


class AttachmentSection(Section):
    store: Text
    key: Sql
    filename: Sql | None = None
    description: Text | None = None


def _require_match(pattern: str, message: str) -> AfterValidator:
    def validate_text(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(message)
        return text

    return AfterValidator(validate_text)


_KmsKeyArn = Annotated[
    Text, _require_match(r"arn:[\w-]+:kms:[\w-]+:\d{12}:key/[\w-]+", "must be a key's ARN, not an alias")
]
_SecretArn = Annotated[
    Text,
    _require_match(r"arn:[\w-]+:secretsmanager:[\w-]+:\d{12}:secret:[\w/+=.@!-]+", "must be a secret's complete ARN"),
]
_EndpointUrl = Annotated[
    Text, _require_match(r"https?://[\w.:\[\]-]+/?", 'must be a URL without a path, like "https://host"')
]


class StoreSection(Section):
    bucket: Annotated[Text, _require_match(r"[A-Za-z0-9][A-Za-z0-9._-]{1,254}", "must be a bucket's name, not a URL")]
    prefix: Annotated[str, AfterValidator(validate_prefix)] = ""
    key_trusted: bool = False
    endpoint: _EndpointUrl | None = None
    region: Annotated[Text, _require_match(r"[A-Za-z0-9-]+", 'must be a name like "eu-west-1"')] | None = None
    secret_arn: _SecretArn | None = None
    kms_key_arn: _KmsKeyArn | None = None  # encrypts the secret if there is one, and otherwise the objects

    @model_validator(mode="after")
    def _validate_isolation(self) -> Self:
        if ACCOUNT_PLACEHOLDER not in self.prefix and not self.key_trusted:
            raise ValueError(
                f"prefix has no {ACCOUNT_PLACEHOLDER}, so a user who can set a key could export another account's "
                "object; add it, or set key_trusted = true if only the product generates keys"
            )
        return self


class TableSection(Section):
    description: Text | None = None
    where: Sql | None = None
    via: TextOrList = ()
    shared: bool = False
    is_global: bool = Field(default=False, alias="global")
    unowned: Text | None = None
    columns: tuple[Name, ...] = Field(min_length=1)
    dropped: dict[Name, Text] = {}
    review: dict[Name, Text] = {}
    fields: dict[Name, FieldSection] = {}
    attachments: dict[Text, AttachmentSection] = {}

    @model_validator(mode="after")
    def _validate_scope(self) -> Self:
        if self.where and self.via:
            raise ValueError("has both where and via; remove one")
        if not (self.where or self.via or self.is_global):
            raise ValueError("needs where or via, or global = true if every row is exported to every account")
        return self


class EventsSection(Section):
    table: Name | None = None
    query: Sql | None = None
    apps: Sql
    where: Sql | None = None
    unowned: Text | None = None
    plans: TextOrList | None = None
    fields: dict[Text, Sql] = {}

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if (self.table is None) == (self.query is None):
            raise ValueError("needs either table or query")
        return self


class WarehouseSection(Section):
    tables: Annotated[tuple[Name, ...], BeforeValidator(_wrap_text_in_list)] = ()
    plans: TextOrList | None = None
    hourly_plans: TextOrList = ()


def is_plan_listed(plan: str | None, plans: Iterable[str]) -> bool:
    """Return whether `plan` is in `plans`, ignoring case."""
    return (plan or "").strip().casefold() in {name.casefold() for name in plans}


class AssertionsSection(Section):
    unique: TextOrList = ()
    foreign_keys: TextOrList = ()
    reference_data: TextOrList = ()
    functions: dict[Name, Text] = {}
    views: dict[Name, Text] = {}


class Catalog(Section):
    product: Product
    database: DatabaseSection = DatabaseSection()
    account: AccountSection
    tables: dict[Name, TableSection] = {}
    stores: dict[Text, StoreSection] = Field(default={}, validate_default=True)
    excluded: dict[Name, Text] = {}
    review: dict[Name, Text] = {}
    events: EventsSection | None = None
    warehouse: WarehouseSection = WarehouseSection()
    assertions: AssertionsSection = AssertionsSection()

    @field_validator("stores")
    @classmethod
    def _validate_store_names(cls, stores: dict[str, StoreSection], info: ValidationInfo) -> dict[str, StoreSection]:
        for table_name, table in info.data.get("tables", {}).items():
            for name, attachment in table.attachments.items():
                if attachment.store not in stores:
                    key = format_key_path("tables", table_name, "attachments", name, "store")
                    suggestion = format_suggestion(attachment.store, stores)
                    raise ValueError(f"has no entry {attachment.store}, which {key} names{suggestion}")
        return stores

    @property
    def used_stores(self) -> dict[str, StoreSection]:
        """The stores that an attachment names. It is empty if the catalog has no attachments."""
        names = {attachment.store for table in self.tables.values() for attachment in table.attachments.values()}
        return {name: store for name, store in self.stores.items() if name in names}

    @field_validator("warehouse")
    @classmethod
    def _resolve_warehouse_tables(cls, warehouse: WarehouseSection, info: ValidationInfo) -> WarehouseSection:
        """Replace each name in warehouse.tables with its key under [tables], and remove duplicates."""
        if (tables := info.data.get("tables")) is None:  # [tables] is invalid, and has its own error
            return warehouse
        keys = {name: find_name(name, tables) for name in warehouse.tables}
        for name in (name for name, key in keys.items() if key is None):
            raise ValueError(f"tables lists {name}, which has no entry under [tables]{format_suggestion(name, tables)}")
        return warehouse.model_copy(update={"tables": tuple(dict.fromkeys(keys.values()))})

    @property
    def has_warehouse_export(self) -> bool:
        return self.events is not None or bool(self.warehouse.tables)

    @property
    def warehouse_plans(self) -> tuple[str, ...] | None:
        """The plans that have the warehouse export, or None if every plan has it."""
        return self.events.plans if self.warehouse.plans is None and self.events else self.warehouse.plans
