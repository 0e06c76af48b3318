"""Check the apps and events of all accounts: their owners, ids and times."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from offramp.catalog.events import ResolvedEvents
from offramp.catalog.model import EventsSection
from offramp.catalog.placeholder import split_at_placeholders
from offramp.catalog.quoting import parenthesize_sql
from offramp.common.formatting import format_count
from offramp.engine.warehouse.event_planner import MAX_APPS
from offramp.postgres.events import PLAUSIBLE_MS, EventSource, TimeColumn
from offramp.postgres.session import Row, Session
from offramp_cli.catalog_check.all_accounts import ACCOUNT_ID_COLUMN, bind_account_column, build_owners_query
from offramp_cli.catalog_check.data_checks import DataCheck
from offramp_cli.catalog_check.decorrelation import ACCOUNT_ALIAS
from offramp_cli.catalog_check.findings import Findings


def build_apps_cte(session: Session, accounts_cte: str, section: EventsSection, source: EventSource | None) -> str:
    """Return `accounts_cte` and "offramp apps": each account's apps, cast as an export does to the type of `app_id`."""
    app_id_type = "text"
    if source:
        events = f"select {source.app_id_sql} as app_id {source.selection.build_from_clause()} limit 0"
        query = f"select format_type(pg_typeof((select app_id from ({events}) events)), -1)"
        [(app_id_type,)] = session.query_rows(query, "events")
    owners = build_owners_query(bind_account_column(session, parenthesize_sql(section.apps)), "app")
    return f"""{accounts_cte}, "offramp apps" as materialized (
        select distinct account collate "default" as {ACCOUNT_ID_COLUMN}, app::text::{app_id_type} as "offramp app"
        from ({owners}) owners where app is not null)"""


def build_apps_check(apps_cte: str) -> DataCheck:
    query = f"""with {apps_cte}, apps(account, app) as (table "offramp apps"),
        shared_apps as (
            select array[min(account), max(account), app::text] as example from apps group by app having count(*) > 1),
        large_accounts as (select account, count(*) from apps group by account having count(*) > {MAX_APPS})
        select (select count(*) from shared_apps), (select min(example) from shared_apps),
               (select count(*) from large_accounts), (select min(array[account, count::text]) from large_accounts)"""
    return DataCheck("events.apps", "shared apps and too many apps", query, _report_apps)


def _report_apps(findings: Findings, row: Row) -> None:
    shared_count, shared_example, large_account_count, large_example = row
    if shared_count:
        first_account, last_account, app_id = shared_example
        findings.add_error(
            "events.apps",
            f"accounts {first_account} and {last_account} both have the app {app_id}; "
            f"more than one account would get the events of {format_count(shared_count, 'app')}. Narrow the query.",
        )
    if large_account_count:
        findings.add_error(
            "events.apps",
            f"account {large_example[0]} has {int(large_example[1]):,} apps, and the limit is {MAX_APPS:,}, so the "
            f"runs of {format_count(large_account_count, 'account')} would fail. Map app_id to a coarser column.",
        )


@dataclass(frozen=True)
class EventCheckBuilder:
    session: Session
    apps_cte: str
    events: ResolvedEvents
    source: EventSource

    def build_checks(self, unowned_reason: str | None) -> Iterator[DataCheck]:
        yield self._build_values_check(unowned_reason)
        if not self._has_unique_ids():
            yield self._build_duplicates_check()

    def _build_values_check(self, unowned_reason: str | None) -> DataCheck:
        expressions = {name: self.events.expressions[name] for name in ("app_id", "id", "ts", "received_at")}
        events_query = self._build_events_query(expressions)
        query = f"""with {self.apps_cte} select coalesce(sum(total), 0),
                   sum(total) filter (where not is_owned), count(app_id) filter (where not is_owned),
                   min(app_id::text) filter (where not is_owned), sum(without_id) filter (where is_owned),
                   sum(invalid_ts) filter (where is_owned), sum(invalid_received_at) filter (where is_owned)
            from (select app_id, count(*) as total, count(*) - count(id) as without_id,
                         {_build_invalid_count_sql(self.source.ts, "ts")} as invalid_ts,
                         {_build_invalid_count_sql(self.source.received_at, "received_at")} as invalid_received_at
                  from ({events_query}) events group by app_id) counts
            left join (select distinct "offramp app" as app from "offramp apps") apps on app = app_id,
            lateral (select app is not null as is_owned) ownership"""
        report_result = partial(_report_values, unowned_reason, ACCOUNT_ALIAS in events_query)
        return DataCheck("events", "events without an owner, an id or a usable time", query, report_result)

    def _build_duplicates_check(self) -> DataCheck:
        expressions = self.events.expressions
        keys = {"app_id": expressions["app_id"], "id": expressions["id"]}
        # A loader keeps the newest copy of an event that was received twice.
        content_sql = f"row({', '.join(sql for name, sql in expressions.items() if name != 'received_at')})::text"
        query = f"""with {self.apps_cte}, "offramp duplicates" as materialized (
                select app_id, id from ({self._build_events_query(keys)}) events
                group by app_id, id having count(*) > 1)
            select count(*), count(*) filter (where is_different) from (
                select min(md5(content)) <> max(md5(content)) as is_different
                from ({self._build_events_query(keys | {"content": content_sql})}) events
                join "offramp duplicates" using (app_id, id)
                where exists (table "offramp duplicates") and app_id in (select "offramp app" from "offramp apps")
                group by app_id, id) duplicates"""
        return DataCheck("events", "duplicate event ids", query, _report_duplicates)

    def _build_events_query(self, expressions: Mapping[str, str]) -> str:
        """Return a query of `expressions` for all events. If it uses `:account`, that is the owner of the app."""
        select_list = ", ".join(f"{sql} as {name}" for name, sql in expressions.items())
        query = f"select {select_list} from {self.events.source} where {self.events.scope}"
        if len(split_at_placeholders(query)) == 1:
            return query
        return (
            f'select events.* from "offramp apps" as {ACCOUNT_ALIAS}, '
            f'lateral ({bind_account_column(self.session, query)}) events where events.app_id = "offramp app"'
        )

    def _has_unique_ids(self) -> bool:
        """Return whether a unique index rules out duplicates. An index does not cover inheriting tables."""
        relation = self.events.relation
        if relation is None or (relation.descendants and relation.kind != "partitioned"):
            return False
        key_expressions = {self.events.expressions["app_id"], self.events.expressions["id"]}
        return any(
            index.unique and set(map(relation.qualify_column, index.columns)) <= key_expressions
            for index in relation.indexes
        )


def _build_invalid_count_sql(time_column: TimeColumn, name: str) -> str:
    condition = replace(time_column, sql=name).build_range_condition(PLAUSIBLE_MS.start, PLAUSIBLE_MS.stop)
    return f"count(*) filter (where ({condition}) is not true)"


def _report_values(unowned_reason: str | None, depends_on_account: bool, findings: Findings, row: Row) -> None:
    total_count, unowned_count, unowned_app_count, example_app_id, without_id_count, *invalid_time_counts = row
    total = format_count(total_count, "event")
    if depends_on_account:
        findings.add_note("events", "the SQL uses :account, so the events that no account gets cannot be counted.")
    if unowned_count:
        cause = "their app_id is null"
        if unowned_app_count:
            cause = (
                f"events.apps returns {format_count(unowned_app_count, 'app')} for no account, like {example_app_id}"
            )
        message = f"no account would get {unowned_count:,} of {total}: {cause}."
        if unowned_reason:
            findings.add_note("events", f"{message} Reason: {unowned_reason}")
        else:
            findings.add_error("events", f'{message} Widen that query, or give the reason in events.unowned = "…".')
    remediation = "Correct the rows or the field's SQL, or omit these events with events.where."
    if without_id_count:
        findings.add_error("events.fields.id", f"is null in {without_id_count:,} of {total}. {remediation}")
    for name, invalid_count in zip(("ts", "received_at"), invalid_time_counts, strict=True):
        if invalid_count:
            findings.add_error(
                f"events.fields.{name}",
                f"is null, infinite or outside the years 1973 to 5138 in {invalid_count:,} of {total}. "
                f"A number must be in epoch milliseconds, not seconds. {remediation}",
            )


def _report_duplicates(findings: Findings, row: Row) -> None:
    duplicate_count, conflict_count = row
    if conflict_count:
        findings.add_error(
            "events.fields.id",
            f"different events of one app have the same id, for {format_count(conflict_count, 'id')}. A warehouse "
            "keeps one event for each app_id and id. Map id to an expression that is unique within an app.",
        )
    elif duplicate_count:
        findings.add_warning(
            "events.fields.id",
            f"the source has identical copies of {format_count(duplicate_count, 'event')}. A warehouse keeps one.",
        )
