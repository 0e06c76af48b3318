"""Generates a table with a column of every supported type, nested types, and rows with difficult values."""

import json
import struct
import uuid
from dataclasses import dataclass

from offramp.catalog.quoting import quote_identifier, quote_literal

ENUM_LABELS = ["plain", "", "it's", "=1", "'=1", 'a"b,c', "NULL", "Plain"]
_TEXT_FRAGMENTS = [
    *"\"';\n\r\t\\=+-@,{}()[]:% \x01\x0b\ufeff\u2028é😀a",
    *["\\.", "\n\\.\n", "\\N", "NULL", "null", "NA", "'=", "'\t", "''", '":"\'=', "\r\n", " BC"],
]


def _generate_text(rng):
    return "".join(rng.choices(_TEXT_FRAGMENTS, k=rng.randrange(5)))


def _generate_json(rng, depth=0):
    """Return any JSON text but null, which inside an array or a composite would be exported like SQL NULL."""
    kind = rng.randrange(4 if depth < 2 else 2)
    if kind == 0:
        return json.dumps(_generate_text(rng), ensure_ascii=rng.random() < 0.5)
    if kind == 1:
        return rng.choice(["1.10", "-0", "1e400", "12345678901234567890.123456789", "true"])
    items = [rng.choice(["null", _generate_json(rng, depth + 1)]) for _ in range(rng.randrange(3))]
    return f"[{', '.join(items)}]" if kind == 2 else "{" + ",".join(f'"key" : {item}' for item in items) + "}"


def _generate_date(rng):
    year = rng.choice([rng.randint(1, 4000), rng.randint(1900, 2100), rng.randint(9990, 200_000)])
    return f"{year:04}-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}", " BC" * (year < 4000 and rng.random() < 0.2)


def _generate_time(rng):
    # Clocks change at night, and a local time that they skip does not exist.
    return f"{rng.randint(5, 21):02}:{rng.randrange(60):02}:{rng.randrange(60):02}.{rng.randrange(10**6):06}"


def _generate_timestamp(rng):
    date, era = _generate_date(rng)
    edge_values = ["infinity", "-infinity", "2026-10-25 02:30:00", "0001-01-01 00:00:00", "9999-12-31 23:59:59"]
    return rng.choice(edge_values) if rng.random() < 0.2 else f"{date} {_generate_time(rng)}{era}"


def _generate_integer(bit_count):
    limit = 2 ** (bit_count - 1)
    return lambda rng: str(rng.choice([-limit, limit - 1, rng.randrange(-limit, limit)]))


def _generate_float(code):
    def generate_value(rng):
        [number] = struct.unpack(code, rng.randbytes(struct.calcsize(code)))
        return rng.choice([repr(number)] * 6 + ["NaN", "Infinity", "-Infinity", "-0"])

    return generate_value


def _generate_decimal(integer_length, scale):
    return lambda rng: f"{rng.choice('+-')}{rng.randrange(10**integer_length)}.{rng.randrange(10**scale):0{scale}}"


def _choose_value(*values):
    return lambda rng: rng.choice(values)


# By PostgreSQL type: the type in DuckDB, and a function that returns a value as text.
SCALARS = {
    "smallint": ("SMALLINT", _generate_integer(16)),
    "integer": ("INTEGER", _generate_integer(32)),
    "bigint": ("BIGINT", _generate_integer(64)),
    "oid": ("UINTEGER", _choose_value("0", "4294967295")),
    "real": ("FLOAT", _generate_float("f")),
    "double precision": ("DOUBLE", _generate_float("d")),
    "numeric(30,10)": ("DECIMAL(30,10)", _generate_decimal(20, 10)),
    "numeric(5,-2)": ("DECIMAL", _generate_decimal(6, 1)),
    "numeric(60,20)": ("DECIMAL", _generate_decimal(18, 20)),
    "numeric": (None, _choose_value("NaN", "Infinity", "-Infinity", "1.10", "1e-50", "-1e60")),
    "money": ("DECIMAL", _generate_decimal(15, 2)),
    "boolean": ("BOOLEAN", _choose_value("true", "false")),
    "text": ("VARCHAR", _generate_text),
    "varchar(40)": ("VARCHAR", _generate_text),
    "char(30)": ("VARCHAR", _generate_text),
    "name": ("VARCHAR", _generate_text),
    '"char"': ("VARCHAR", _choose_value("a", "=", "'", "")),
    "mood": ("ENUM", _choose_value(*ENUM_LABELS)),
    "bytea": ("BLOB", lambda rng: "\\x" + rng.choice(["", "f8", "5c"]) + rng.randbytes(rng.choice([0, 70])).hex()),
    "uuid": ("UUID", lambda rng: str(uuid.UUID(int=rng.getrandbits(128)))),
    "date": ("DATE", lambda rng: rng.choice(["".join(_generate_date(rng))] * 8 + ["infinity", "-infinity"])),
    "time": ("TIME", lambda rng: rng.choice([_generate_time(rng), "24:00:00"])),
    "timetz": ("TIME WITH TIME ZONE", lambda rng: _generate_time(rng) + rng.choice(["+00", "-15:59", "+05:30"])),
    "timestamp": ("TIMESTAMP", _generate_timestamp),
    "timestamp(3)": ("TIMESTAMP", lambda rng: f"2026-07-01 {_generate_time(rng)[:12]}"),
    "timestamptz": ("TIMESTAMP WITH TIME ZONE", _generate_timestamp),
    "interval": (
        "INTERVAL",
        lambda rng: f"{rng.randint(-99, 99)} mons {rng.randint(-99, 99)} days {rng.randint(-(10**13), 10**13)} us",
    ),
    "interval day to second(2)": ("INTERVAL", _choose_value("0", "-0.25 s", "1 day -1 hour")),
    "json": ("JSON", _generate_json),
    "jsonb": ("JSON", _generate_json),
    "jsonpath": (None, _choose_value("$.a[*] ? (@ > 1)")),
    "inet": (None, _choose_value("192.0.2.1", "2001:db8::1/64")),
    "cidr": (None, _choose_value("192.0.2.0/24")),
    "macaddr": (None, _choose_value("08:00:2b:01:02:03")),
    "macaddr8": (None, _choose_value("08:00:2b:01:02:03:04:05")),
    "bit(3)": (None, _choose_value("010", "111")),
    "varbit": (None, _choose_value("", "0", "10110")),
    "point": (None, _choose_value("(0.1,-1e300)")),
    "box": (None, _choose_value("(2,2),(0,0)")),
    "line": (None, _choose_value("{1,-1,0}")),
    "lseg": (None, _choose_value("[(0,0),(1,1)]")),
    "path": (None, _choose_value("[(0,0),(1,1)]")),
    "polygon": (None, _choose_value("((0,0),(1,1),(1,0))")),
    "circle": (None, _choose_value("<(0,0),1.5>")),
    "tsvector": (None, _choose_value("", "'=a':1A 'it''s':2")),
    "tsquery": (None, _choose_value("'-a' & !b")),
    "pg_lsn": (None, _choose_value("16/B374D848")),
    "int4range": (None, _choose_value("empty", "[1,5)", "(,)")),
    "numrange": (None, _choose_value("(-1.10,2.500]")),
    "daterange": (None, _choose_value('["0044-03-15 BC",infinity)')),
    "tsrange": (None, lambda rng: f'["{_generate_timestamp(rng)}",)'),
    "tstzrange": (None, lambda rng: f'(,"{_generate_timestamp(rng)}"]'),
    "int8multirange": (None, _choose_value("{}", "{[1,2),[5,9)}")),
    "tsmultirange": (None, _choose_value("{}", "{[2026-01-01,2026-02-01),[2026-07-01 12:00,)}")),
}


@dataclass(frozen=True)
class GeneratedType:
    sql: str
    kind: str = "scalar"  # or array, composite or domain
    inner_types: tuple = ()
    dimension_count: int = 1

    @property
    def base_type(self):
        return self.inner_types[0].base_type if self.kind == "domain" else self


class TableGenerator:
    """`statements` create and fill the table `t`. A value in `rows` is None, text, a list, or a tuple of members."""

    def __init__(self, rng, row_count, nested_column_count):
        self._rng = rng
        self.statements = [f"create type mood as enum ({', '.join(map(quote_literal, ENUM_LABELS))})"]
        scalars = list(map(GeneratedType, SCALARS))
        self.types = [*scalars, *map(self._build_array_type, scalars)]
        self.types += [self._generate_type(depth=3) for _ in range(nested_column_count)]
        self.rows = [list(map(self._generate_value, self.types)) for _ in range(row_count)]
        columns = ", ".join(f"c{index} {column_type.sql}" for index, column_type in enumerate(self.types))
        self.statements.append(f"create table t (id int primary key, {columns})")
        self.statements += [
            f"insert into t values ({index}, {', '.join(map(_build_value_sql, self.types, row))})"
            for index, row in enumerate(self.rows)
        ]

    def _build_array_type(self, element):
        # JSON does not tell a second dimension from an element that is itself an array.
        is_flat = element.base_type.kind == "array" or element.base_type.sql in ("json", "jsonb")
        return GeneratedType(f"{element.sql}[]", "array", (element,), 1 if is_flat else self._rng.choice([1, 1, 2]))

    def _generate_type(self, depth):
        kind = self._rng.choice(["scalar", "array", "composite", "composite", "domain"]) if depth else "scalar"
        if kind == "scalar":
            return GeneratedType(self._rng.choice(list(SCALARS)))
        inner_types = [self._generate_type(depth - 1) for _ in range(self._rng.randint(1, 3))]
        if kind == "array":
            return inner_types[0] if inner_types[0].kind == "array" else self._build_array_type(inner_types[0])
        name = quote_identifier(f'Type "{len(self.statements)}"[]')
        if kind == "domain":
            self.statements.append(f"create domain {name} as {inner_types[0].sql}")
            return GeneratedType(name, kind, (inner_types[0],))
        members = ", ".join(f'"it\'s ""{index}""" {member.sql}' for index, member in enumerate(inner_types))
        self.statements.append(f"create type {name} as ({members})")
        return GeneratedType(name, kind, tuple(inner_types))

    def _generate_value(self, value_type):
        rng, value_type = self._rng, value_type.base_type
        if rng.random() < 0.15:
            return None
        if value_type.kind == "scalar":
            return SCALARS[value_type.sql][1](rng)
        if value_type.kind == "composite":
            return tuple(map(self._generate_value, value_type.inner_types))
        length = rng.randrange(3)
        lists = [[self._generate_value(value_type.inner_types[0]) for _ in range(length)] for _ in range(2)]
        return lists if value_type.dimension_count == 2 and length else lists[0]


def _build_value_sql(value_type, value):
    base_type = value_type.base_type
    if value is None or base_type.kind == "scalar":
        sql = "null" if value is None else quote_literal(value)
    elif base_type.kind == "composite":
        sql = f"row({', '.join(map(_build_value_sql, base_type.inner_types, value))})"
    else:
        item_type = GeneratedType(base_type.sql, "array", base_type.inner_types)
        item_type = item_type if base_type.dimension_count == 2 else base_type.inner_types[0]
        sql = f"array[{', '.join(_build_value_sql(item_type, item) for item in value)}]"
    return f"({sql}::{base_type.sql})::{value_type.sql}"
