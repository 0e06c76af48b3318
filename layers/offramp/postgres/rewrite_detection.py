"""Queries that detect schema changes from which a snapshot does not isolate a reader.

After a TRUNCATE or a rewriting ALTER, a table reads as empty under an older snapshot, without an error. A detached or
dropped partition is silently omitted. A column that was renamed to another's name, or that a replaced view now selects,
returns its values from before the backfill. After a table or a schema is renamed, a name can refer to another table.
Locking every table for a whole job would block migrations, so each read is checked instead, while it still holds its
locks. The system tables return the snapshot's state and the system functions return the current state. The connection's
locks identify the tables that were read, including those behind a view.
"""

_LOCKED_RELATIONS = """
select distinct l.relation as oid from pg_locks l
where l.pid = pg_backend_pid() and l.locktype = 'relation' and l.relation >= 16384
"""
_SNAPSHOT_CLASS_JOIN = "left join lateral (select xmax, * from pg_class c where c.oid = t.oid offset 0) c on true"
_SNAPSHOT_SCHEMA = "from pg_namespace n where n.oid = c.relnamespace"
_CHANGED_COLUMNS = """
select attnum, attname from pg_attribute where attrelid = t.oid and attnum > 0 and xmax::text <> '0' offset 0
"""
# Whether the transaction that replaced or deleted the system table's row `r` has committed. That requires the 64-bit
# transaction id, which is computed from its distance to the snapshot's xmax.
_IS_ROW_REPLACED = """case when r.xmax::text <> '0' then
    pg_xact_status((snapshot_xmax::text::bigint + age(snapshot_xmax::xid) - age(r.xmax))::text::xid8) = 'committed'
end"""
_SNAPSHOT_XMAX = "pg_snapshot_xmax(pg_current_snapshot()) snapshot_xmax"
# No function returns a view's current query.
_VIEW_REPLACED = f"select from pg_rewrite r, {_SNAPSHOT_XMAX} where r.ev_class = t.oid and {_IS_ROW_REPLACED}"

# Returns a row if an enum's label or a composite type's member has changed since the snapshot. Values are formatted
# with the current names, and renaming one locks no table.
TYPE_CHANGE_QUERY = f"""
select from (select xmax from pg_enum union all
             select a.xmax from pg_class c join pg_attribute a on a.attrelid = c.oid where c.relkind = 'c' offset 0) r,
    {_SNAPSHOT_XMAX}
where {_IS_ROW_REPLACED} limit 1
"""

# Returns a row unless only plain tables with unchanged system catalog entries were read. It costs a fifth as much as
# REWRITE_CHECK_QUERY.
REWRITE_PRECHECK_QUERY = f"""
select from ({_LOCKED_RELATIONS}) t {_SNAPSHOT_CLASS_JOIN}
where c.oid is null or c.xmax::text <> '0' or c.relhassubclass or c.relkind in ('p', 'f', 'v')
   or (select n.xmax::text <> '0' {_SNAPSHOT_SCHEMA}) or exists ({_CHANGED_COLUMNS}) limit 1
"""

# Returns one row: whether a table that was read has changed since the snapshot, and whether one is a foreign table,
# which no snapshot covers.
REWRITE_CHECK_QUERY = f"""
with locked_relations as materialized ({_LOCKED_RELATIONS})
select coalesce(bool_or(case
           when live.type not in ('table', 'view', 'materialized view') then false
           when c.oid is null then coalesce(pg_partition_root(t.oid), t.oid) = t.oid
           else c.relfilenode <> coalesce(pg_relation_filenode(t.oid), 0)
             or live.identity <> format('%I.%I', (select n.nspname {_SNAPSHOT_SCHEMA}), c.relname)
             or exists (select from ({_CHANGED_COLUMNS}) a where a.attname::text is distinct from
                        (pg_identify_object_as_address('pg_class'::regclass, t.oid, a.attnum)).object_names[3])
             or case when c.relkind = 'v' then exists ({_VIEW_REPLACED} offset 0)
                when c.relkind = 'p' then
                    array(select i.inhrelid from pg_inherits i where i.inhparent = t.oid order by 1)
                    <> array(select p.relid::oid from pg_partition_tree(t.oid) p
                             where p.level = 1 and exists (select from pg_class k where k.oid = p.relid) order by 1)
                when c.relhassubclass then
                    exists (select from pg_inherits i where i.inhparent = t.oid and i.xmax::text <> '0'
                                                        and i.inhrelid not in (select oid from locked_relations))
                else false end
       end), false),
       coalesce(bool_or(live.type = 'foreign table'), false)
from locked_relations t
cross join lateral pg_identify_object('pg_class'::regclass, t.oid, 0) live
{_SNAPSHOT_CLASS_JOIN}
"""
