"""A project-management, help-desk and billing schema of 100 tables, with no foreign keys and many misleading names.

Each table is `name: columns`, and also gets `id` and `marker`. The marker names the row's account.
    column>table   refers to a row of the same account in that table (`column>` derives the table from the name)
    column^table   refers to a row of another account
    column!        holds a secret
    column?        may be null
    column:type    has that type rather than text
Ids start at 1 in every table, and the account of an id varies between tables, so a wrong join leaks rows.
"""

import re
import zlib
from dataclasses import dataclass

from psycopg.sql import Identifier, Literal

ACCOUNT_IDS = (1, 2, 3)
SECRET = "hunter2"

TABLE_DEFINITIONS = """
accounts: name plan closed_at?:date sso_config!:jsonb referred_by_account_id^accounts?
users: email encrypted_password! otp_seed! current_account_id^accounts?
memberships: account_id> user_id^ role
invitations: account_id> email code! invited_by_user_id^users
teams: account_id> name
team_members: team_id> user_id^
roles: account_id> name
permissions: role_id> action
api_keys: account_id> name value!
webhooks: account_id> endpoint! event
webhook_deliveries: webhook_id> status request_headers!
integrations: account_id> provider config!:jsonb
sso_providers: account_id> issuer certificate!
domains: account_id> host verification_code!
audit_entries: account_id> user_id^ subject_type subject_id^projects audited_changes!
notifications: account_id> user_id^ text
projects: account_id> team_id>? name share_slug! default_board_id>boards?
project_members: project_id> user_id^
project_variables: project_id> name value!
boards: project_id> name
board_columns: board_id> name
milestones: project_id> name
sprints: project_id> name
labels: account_id> name
tasks: project_id> milestone_id>? sprint_id>? parent_task_id>tasks? assignee_id^users? title
checklists: task_id> name
checklist_items: checklist_id> text
task_comments: task_id> user_id^ text
task_comment_reactions: comment_id>task_comments user_id^ emoji
task_watchers: task_id> user_id^
time_entries: task_id> user_id^ minutes:integer
custom_fields: account_id> name
custom_field_options: custom_field_id> label
custom_field_values: account_id> custom_field_id> task_id> text
automations: project_id> name
automation_steps: automation_id> action options!
automation_runs: automation_id> status
automation_run_logs: run_id>automation_runs line
folders: account_id> name
documents: folder_id> title public_id!
document_revisions: document_id> text
shared_links: document_id> slug!
uploads: account_id> filename content!:bytea
meetings: account_id> title access_code! host_pin!:integer join_url!
meeting_notes: meeting_id> text
calendars: account_id> name ical_url!
calendar_events: calendar_id> title created_at:date
companies: account_id> name
contacts: account_id> company_id>companies? email unsubscribe_uuid!
contact_addresses: contact_id> street postal_code
contact_phones: contact_id> number
inboxes: account_id> name imap_pass! smtp_url!
tickets: account_id> inbox_id>inboxes contact_id> subject
ticket_messages: ticket_id> text
message_attachments: ticket_message_id> filename
ticket_ratings: ticket_id> stars:integer
canned_replies: account_id> text
sla_policies: account_id> name
sla_targets: sla_policy_id>sla_policies minutes:integer
categories: account_id> name
articles: category_id>categories title slug
article_translations: article_id> locale text
forms: account_id> name
form_fields: form_id> label
form_submissions: form_id> answers!:json
campaigns: account_id> name
campaign_emails: campaign_id> subject
campaign_email_opens: campaign_email_id> opened_on:date
dashboards: account_id> name embed_id!
widgets: dashboard_id> kind
reports: account_id> name
report_schedules: report_id> cadence
data_sources: account_id> name connection_string!
imports: account_id> filename
import_errors: import_id> line
subscriptions: account_id> plan_id^plans
subscription_items: subscription_id> quantity:integer
invoices: account_id> number
invoice_lines: invoice_id> plan_id^plans? text
payments: invoice_id> amount:integer
refunds: payment_id> amount:integer
sites: account_id> host
analytics_events: site_id> name anonymous_id url_path props!:jsonb timestamp:timestamptz created_at:timestamptz
templates: account_id> name
template_installs: template_id^ project_id>
task_labels: task_id> label_id>
transfers: from_account_id>accounts to_account_id^accounts
referrals: referred_account_id^accounts
comments: commentable_type commentable_id^tasks user_id^ text
attachments: task_type task_id^tasks filename
attachment_previews: attachment_id> width:integer
drafts: user_id^ text
draft_blocks: draft_id> document_id^ text
member_notes: membership_id^ text
saved_filters: user_id^ last_project_id^projects? name
jira_links: external_project_id^projects summary
sessions: user_id^ token!
plans: name
feature_flags: name
schema_migrations: version
"""

_COLUMN_PATTERN = re.compile(
    r"(?P<name>\w+)(?:(?P<reference>[>^])(?P<parent>\w*))?(?P<secret>!)?(?P<null>\?)?(?::(?P<type>\w+))?"
)
_ORDINARY_VALUES = {"text": "words", "integer": "7", "date": "2025-01-01"}
_SECRET_VALUES = {"json": f'{{"a": "{SECRET}"}}', "jsonb": f'{{"a": "{SECRET}"}}', "integer": "424242"}
SECRET_MARKERS = (SECRET, "424242", "aHVudGVyMg")  # the last is SECRET in Base64, as bytea is exported


@dataclass(frozen=True)
class RailsStyle:
    id_type = "bigint"

    def format_table_name(self, name):
        return name

    def format_column_name(self, name):
        return name


@dataclass(frozen=True)
class PrismaStyle:
    id_type = "text"

    def format_table_name(self, name):
        if name == "schema_migrations":
            return "_prisma_migrations"
        singular = re.sub("ies$", "y", re.sub("(?<=ss|ox)es$|(?<!ie)s$", "", name))
        return singular.title().replace("_", "")

    def format_column_name(self, name):
        return re.sub("_(.)", lambda match: match[1].upper(), name)


def parse_tables():
    """Return the columns of each table, as matches of `_COLUMN_PATTERN`."""
    lines = (line.split(": ") for line in TABLE_DEFINITIONS.strip().splitlines())
    return {name: [_COLUMN_PATTERN.fullmatch(column) for column in columns.split()] for name, columns in lines}


def build_schema_sql(style):
    statements = []
    for table_name, columns in parse_tables().items():
        definitions = [f"id {style.id_type} primary key", "marker text not null"]
        for column in columns:
            column_name = _quote_identifier(style.format_column_name(column["name"]))
            column_type = style.id_type if column["reference"] else column["type"] or "text"
            definitions.append(f"{column_name} {column_type} {'' if column['null'] else 'not null'}")
        table_sql = _quote_identifier(style.format_table_name(table_name))
        statements.append(f"create table {table_sql} ({', '.join(definitions)})")
    return ";".join(statements)


def build_insert_sql(style, event_time):
    """Return SQL that inserts one row for each account into each table. Every timestamp is `event_time`."""
    statements = []
    for table_name, columns in parse_tables().items():
        rows = [
            [
                str(_compute_row_id(table_name, account_id)),
                f"of account {account_id}",
                *(_build_value(column, account_id, event_time) for column in columns),
            ]
            for account_id in ACCOUNT_IDS
        ]
        values = ", ".join(f"({', '.join(Literal(value).as_string() for value in row)})" for row in rows)
        statements.append(f"insert into {_quote_identifier(style.format_table_name(table_name))} values {values}")
    return ";".join(statements)


def _compute_row_id(table_name, account_id):
    if table_name == "accounts":
        return account_id
    return (account_id + zlib.crc32(table_name.encode())) % len(ACCOUNT_IDS) + 1


def _build_value(column, account_id, event_time):
    if column["reference"]:
        parent_name = column["parent"] or column["name"].removesuffix("_id") + "s"
        assert f"\n{parent_name}: " in TABLE_DEFINITIONS
        parent_account_id = account_id if column["reference"] == ">" else account_id % len(ACCOUNT_IDS) + 1
        return str(_compute_row_id(parent_name, parent_account_id))
    if column["secret"]:
        return _SECRET_VALUES.get(column["type"], SECRET)
    if column["null"]:
        return None
    return event_time.isoformat() if column["type"] == "timestamptz" else _ORDINARY_VALUES[column["type"] or "text"]


def _quote_identifier(name):
    return Identifier(name).as_string()
