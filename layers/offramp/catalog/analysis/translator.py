"""Translation of conditions, values and function calls into a formula."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from sqlglot import exp

from offramp.catalog.analysis.environment import Environment, SchemaReader, build_row_term, rename_columns
from offramp.catalog.analysis.formula import ACCOUNT, NULL, ColumnTerm, ComputedTerm, ConstantTerm, Rows, RowTerm, Term
from offramp.catalog.analysis.parsing import (
    UnsafeSqlError,
    get_function_name,
    get_identifier,
    is_aggregate,
    is_never_empty,
    is_query,
    parse_sql,
    strip_wrappers,
)
from offramp.catalog.analysis.query_translator import QueryTranslator
from offramp.catalog.policy import Policy
from offramp.catalog.schema import Function

# Functions of PostgreSQL and its extensions that read what a string argument names.
_DYNAMIC_READERS = re.compile(
    r"(query|table|cursor|schema|database)_to_xml.*|ts_stat|ts_rewrite|pg_read_.*"
    r"|dblink.*|crosstab\d?|connectby|xpath_table"
)
_NON_CONSTRAINING = (exp.NEQ, exp.NullSafeNEQ, exp.GT, exp.GTE, exp.LT, exp.LTE)


class Translator(QueryTranslator):
    def __init__(self, policy: Policy, reader: SchemaReader | None) -> None:
        super().__init__(policy, reader)
        self.unreadable_functions: list[str] = []  # those in conditions, which therefore prove nothing

    def assume_condition(self, node: exp.Expr, environment: Environment) -> None:
        self._assume_predicate(strip_wrappers(node), replace(environment, is_output=False))

    def _assume_predicate(self, node: exp.Expr, environment: Environment) -> None:
        block = environment.block
        match node:
            case exp.And():
                for operand in node.flatten():
                    self.assume_condition(operand, environment)
            case exp.Or():
                operands = environment.select_alternatives(node.flatten())
                for operand, alternative in zip(operands, block.add_choice(len(operands)), strict=True):
                    self.assume_condition(operand, replace(environment, block=alternative))
            case exp.Is(this=operand) if isinstance(node.expression, exp.Null):
                if node.args.get("negate"):
                    block.non_null_terms.append(self.translate_value(operand, environment))
            case exp.Not():
                operand = strip_wrappers(node.this)
                if isinstance(operand, exp.Is) and operand.expression == exp.null() and not operand.args.get("negate"):
                    block.non_null_terms.append(self.translate_value(operand.this, environment))
            case _ if node.args.get("negate"):
                pass
            case exp.Is() | exp.EQ() if node.expression == exp.true():
                self.assume_condition(node.this, environment)
            case exp.Escape():
                self.assume_condition(node.this, environment)
            case exp.Exists():
                self.open_query(node.this, environment)
            case exp.Subquery() | exp.Select():
                self._assume_query(node, environment)
            case exp.In():
                self._assume_membership(node.this, node.args.get("query") or node.expressions, environment)
            case exp.EQ():
                self._assume_equality(node.this, node.expression, environment)
            case exp.ArrayContainsAll() | exp.ArrayContainedBy() | exp.ArrayOverlaps():
                self._assume_containment(node.this, node.expression, environment)
            case exp.Between():
                value, *bounds = (self.translate_value(node.args[key], environment) for key in ("this", "low", "high"))
                if not node.find(exp.Placeholder):
                    block.matches.append((value, ComputedTerm(bounds)))
            case exp.NEQ():
                self._assume_skipped_descendant(node, environment)
            case _ if get_function_name(node):
                self._assume_call(node, environment)
            case exp.Binary() if not isinstance(node, (*_NON_CONSTRAINING, exp.Is)):
                left, right = (self.translate_value(side, environment) for side in (node.this, node.expression))
                block.matches.append((left, right))

    def _assume_query(self, query: exp.Expr, environment: Environment) -> None:
        """Assume that `query` returns true."""
        select = query.unnest()
        if isinstance(select, exp.Select) and select.expressions and not is_never_empty(select):
            self.assume_condition(select.expressions[0], self.open_select(select, self.bind_ctes(select, environment)))

    def _assume_equality(self, left: exp.Expr, right: exp.Expr, environment: Environment) -> None:
        right = strip_wrappers(right)
        if isinstance(right, exp.Any) or get_function_name(right) == "some":
            array = strip_wrappers(right.this if isinstance(right, exp.Any) else right.expressions[0])
            self._assume_element(left, array, environment)
        elif get_function_name(right) == "all" or isinstance(right, exp.All):
            return  # true for an empty array
        elif isinstance(right, exp.Subquery) and len(_list_members(left)) > 1:
            self._assume_membership(left, right, environment)
        else:
            for pair in zip(_list_members(left), _list_members(right), strict=False):
                left_term, right_term = (self._translate_non_null_value(side, environment) for side in pair)
                environment.block.equalities.append((left_term, right_term))

    def _translate_non_null_value(self, node: exp.Expr, environment: Environment) -> Term:
        """Like `translate_value`, given that `node` is not null. If it is a subquery, it therefore has a row."""
        if isinstance(subquery := strip_wrappers(node), exp.Subquery):
            return self.open_query(subquery, environment).get_column_at(0)
        return self.translate_value(node, environment)

    def _assume_element(self, element: exp.Expr, array: exp.Expr, environment: Environment) -> None:
        if isinstance(array, exp.Subquery):
            self._assume_membership(element, array, environment)
        elif isinstance(array, exp.Array) or get_function_name(array) == "array":
            is_subquery = len(array.expressions) == 1 and is_query(array.expressions[0])
            self._assume_membership(element, array.expressions[0] if is_subquery else array.expressions, environment)
        else:
            value = self.translate_value(array, environment)
            value = value if isinstance(value, ComputedTerm) else ComputedTerm([value])
            environment.block.equalities.append((self.translate_value(element, environment), value))

    def _assume_membership(
        self, value: exp.Expr, candidates: exp.Expr | Sequence[exp.Expr], environment: Environment
    ) -> None:
        if isinstance(candidates, exp.Expr):
            rows = self.open_query(candidates, environment)
            for index, member in enumerate(_list_members(value)):
                environment.block.equalities.append(
                    (self.translate_value(member, environment), rows.get_column_at(index))
                )
        elif all(isinstance(strip_wrappers(candidate), exp.Literal) for candidate in candidates):
            environment.block.equalities.append((self.translate_value(value, environment), ConstantTerm()))
        else:
            candidates = environment.select_alternatives(candidates)
            for candidate, block in zip(candidates, environment.block.add_choice(len(candidates)), strict=True):
                self._assume_equality(value, candidate, replace(environment, block=block))

    def _assume_containment(self, left: exp.Expr, right: exp.Expr, environment: Environment) -> None:
        """Assume `left @> right`, `left <@ right` or `left && right`."""
        operator = left.parent
        container, contained = (right, left) if isinstance(operator, exp.ArrayContainedBy) else (left, right)
        array = strip_wrappers(contained)
        if isinstance(array, exp.Array) and len(array.expressions) == 1:
            self._assume_element(array.expressions[0], strip_wrappers(container), environment)
        elif not isinstance(strip_wrappers(container), exp.Array) or isinstance(operator, exp.ArrayOverlaps):
            # An empty array is contained in every array, so `readers <@ array[:account]` proves nothing.
            environment.block.matches.append(
                (self.translate_value(left, environment), self.translate_value(right, environment))
            )

    def _assume_skipped_descendant(self, node: exp.NEQ, environment: Environment) -> None:
        """Record `t.tableoid <> 'name'::regclass`, if it applies to every row of t."""
        column, literal = strip_wrappers(node.this), strip_wrappers(node.expression)
        if isinstance(column, exp.Column) and column.name == "tableoid" and literal.is_string:
            term = self.translate_value(column, environment)
            if isinstance(term, ColumnTerm) and term.source.block.is_within(environment.block):
                term.source.skipped_descendants.add(literal.name)

    def _assume_call(self, node: exp.Expr, environment: Environment) -> None:
        if get_function_name(node) == "coalesce":
            if (arguments := _list_arguments(node))[1:] == [exp.false()]:
                self.assume_condition(arguments[0], environment)
            return
        functions = self._list_functions(node, environment)
        if len(functions) == 1 and (body := self._open_body(functions[0], node, environment)):
            self._assume_query(*body)
        elif isinstance(call := self._translate_call(node, environment), ComputedTerm) and not call.is_opaque:
            environment.block.matches += [(first, second) for first in call.operands for second in call.operands]

    def translate_value(self, node: exp.Expr, environment: Environment) -> Term:
        node = strip_wrappers(node)
        match node:
            case exp.Column():
                return environment.resolve_column(node)
            case exp.Placeholder():
                return ACCOUNT
            case exp.Parameter():
                return environment.parameters.get(f"${node.name}") or ConstantTerm()
            case exp.Null():
                return NULL
            case exp.Literal():
                return ConstantTerm(node.name if node.is_string else None)
            case exp.Subquery() | exp.Select() | exp.SetOperation():
                return self.open_query(node, environment.enter_optional_block()).get_column_at(0)
            case exp.Exists():
                self.open_query(node.this, environment.enter_optional_block())
                return ConstantTerm()
            case exp.Case():
                return self._translate_case(node, environment)
            case exp.Window():
                return self._translate_window(node, environment)
            case exp.Dot() if not get_function_name(node):
                if isinstance(row := self.translate_value(node.this, environment), RowTerm) and not node.is_star:
                    return row.rows.find_column(get_identifier(node.expression)) or row
                return ComputedTerm([row])
            case _ if get_function_name(node):
                return self._translate_call(node, environment)
        operands = [self.translate_value(child, environment) for child in node.iter_expressions()]
        is_concatenation = isinstance(node, exp.DPipe) and all(map(_is_injective, operands))
        is_injective = is_concatenation and any(isinstance(operand, ConstantTerm) for operand in operands)
        return ComputedTerm(operands, is_injective, is_aggregate=is_aggregate(node))

    def _translate_case(self, case: exp.Case, environment: Environment) -> Term:
        column = self.create_derived_column(environment)
        branches = [(branch.this, branch.args["true"]) for branch in case.args["ifs"]]
        branches.append((None, case.args.get("default") or exp.null()))
        for (condition, result), block in zip(branches, environment.block.add_choice(len(branches)), strict=True):
            branch_environment = replace(environment, block=block)
            if condition and case.this:
                self._assume_equality(case.this, condition, replace(branch_environment, is_output=False))
            elif condition:
                self.assume_condition(condition, branch_environment)
            column.add_definition(block, self.translate_value(result, branch_environment))
        if environment.is_output:
            conditions = filter(None, (case.this, *(condition for condition, _ in branches)))
            column.operands += (self.translate_value(condition, environment) for condition in conditions)
        return column

    def _translate_window(self, window: exp.Window, environment: Environment) -> Term:
        """A window function reads the other rows of its partition, like a subquery on the same FROM clause."""
        select, outer = environment.select, environment.outer
        # A row number is commonly a view's surrogate key, and contains no value of another row.
        if not (select and outer and environment.is_output) or get_function_name(window.this) == "row_number":
            return ComputedTerm([], is_opaque=True)
        peer_environment = self.open_select(select, replace(outer, block=environment.enter_optional_block().block))
        named_windows = {get_identifier(named.this): named for named in select.args.get("windows") or ()}
        definitions = [window]
        while named_window := named_windows.pop(get_identifier(definitions[-1].args.get("alias")), None):
            definitions.append(named_window)
        for key in (key for definition in definitions for key in definition.args.get("partition_by") or ()):
            value = self.translate_value(key, environment)
            equal_block, null_block = peer_environment.block.add_choice(2)  # all nulls form one partition
            equal_block.equalities.append((value, self.translate_value(key, peer_environment)))
            null_block.null_terms.append(value)
        return ComputedTerm([self.translate_value(window.this, peer_environment)], is_aggregate=True)

    def open_function(self, node: exp.Expr, environment: Environment) -> Rows:
        call = node.this if isinstance(node, exp.Lateral | exp.Table) and node.this else node
        functions = self._list_functions(call, environment) if get_function_name(call) else []
        if len(functions) == 1:
            inner = environment if functions[0].returns_set else environment.enter_optional_block()
            if body := self._open_body(functions[0], call, inner):
                rows = rename_columns(self.open_query(*body), functions[0].result_names)
                if not functions[0].result_names:
                    rows.get_unlisted_column = lambda _: rows.get_column_at(0)
                return rows
        value = self.translate_value(call, environment)
        value = value if isinstance(value, ComputedTerm) else ComputedTerm([value])
        return Rows(get_unlisted_column=lambda _: replace(value))

    def _translate_call(self, node: exp.Expr, environment: Environment) -> Term:
        name, arguments = get_function_name(node) or "", _list_arguments(node)
        if name == "coalesce":
            return self.choose_non_null([self.translate_value(value, environment) for value in arguments], environment)
        if functions := self._list_functions(node, environment):
            results = [self._translate_vendor_call(function, node, environment) for function in functions]
            return results[0] if len(results) == 1 else ComputedTerm(results)
        if _DYNAMIC_READERS.fullmatch(name) and not self._is_asserted(name):
            return self._reject_unreadable_function(name, environment)
        operands = [self.translate_value(argument, environment) for argument in arguments]
        # Without a schema, a function that is not one of PostgreSQL's for JSON could be a vendor's that takes a row.
        if name == "count" or not (self.reader or "json" in name):
            operands = [operand for operand in operands if not isinstance(operand, RowTerm)]
        is_filter = environment.outer is not None and not environment.outer.is_output
        if name in ("min", "max", "array_agg") and is_filter and len(arguments) == 1:
            # In a condition it suffices that some row of the group has the value.
            return ComputedTerm(operands, is_injective=True) if name == "array_agg" else operands[0]
        is_injective = name == "lower" and all(map(self._is_case_insensitive_key, operands))
        return ComputedTerm(operands, is_injective, is_aggregate=is_aggregate(node))

    def _is_case_insensitive_key(self, term: Term) -> bool:
        if isinstance(term, ColumnTerm) and term.source.relation:
            return self.policy.is_case_insensitive_key(term.source.relation, term.name)
        return self.reader is None  # without a schema, the best case is assumed

    def _translate_vendor_call(self, function: Function, node: exp.Expr, environment: Environment) -> Term:
        if body := self._open_body(function, node, environment.enter_optional_block()):
            rows = self.open_query(*body)
            return build_row_term(rows, f"{function.name}(…)") if function.result_names else rows.get_column_at(0)
        operands = [self.translate_value(argument, environment) for argument in _list_arguments(node)]
        if self._is_asserted(function.name, function.schema):
            return ComputedTerm([operand for operand in operands if not isinstance(operand, RowTerm)])
        if self._is_pure(function):
            return ComputedTerm(operands, is_aggregate=function.is_aggregate)
        return self._reject_unreadable_function(function.name, environment)

    def _reject_unreadable_function(self, name: str, environment: Environment) -> Term:
        if environment.is_output:
            raise UnsafeSqlError(describe_unreadable_function(name))
        self.unreadable_functions.append(name)
        return ComputedTerm([], is_opaque=True)

    def _list_functions(self, call: exp.Expr, environment: Environment) -> list[Function]:
        """Return the vendor's functions that `call` can refer to."""
        qualifier = call.this if isinstance(call, exp.Dot) else call.parent and call.parent.args.get("db")
        search_path = (get_identifier(qualifier),) if qualifier else environment.search_path
        return [
            function
            for function in (self.reader.list_functions(get_function_name(call) or "") if self.reader else ())
            if (function.schema in search_path if search_path else function.is_visible)
            and function.is_callable_with(len(_list_arguments(call)))
        ]

    def _open_body(
        self, function: Function, call: exp.Expr, environment: Environment
    ) -> tuple[exp.Expr, Environment] | None:
        """Return the query of `function` and its environment, or None unless it is to be analyzed and can be."""
        origin, body = f"the function {function.name}", None
        if (
            function.query
            and origin not in environment.origins
            and not self._is_asserted(function.name, function.schema)
        ):
            with suppress(UnsafeSqlError):
                body = parse_sql(function.query)
        if not isinstance(body, exp.Query):
            return None
        parameters: dict[str, Term] = dict.fromkeys(function.parameter_names, ConstantTerm())
        for index, argument in enumerate(_list_arguments(call)):
            position = index
            if isinstance(argument, exp.Kwarg):
                named_positions = {name.lower(): index for index, name in enumerate(function.parameter_names)}
                position, argument = named_positions.get(argument.name.lower(), index), argument.expression  # noqa: PLW2901
            value = self.translate_value(argument, environment)
            parameters |= dict.fromkeys((f"${position + 1}", *function.parameter_names[position : position + 1]), value)
        inner = environment.enter_definition(origin)
        return body, replace(inner, parameters=parameters, search_path=function.search_path or environment.search_path)

    def _is_asserted(self, name: str, schema: str = "") -> bool:
        return not self.policy.catalog.assertions.functions.keys().isdisjoint((name, f"{schema}.{name}"))

    def _is_pure(self, function: Function, callers: tuple[Function, ...] = ()) -> bool:
        """Return whether the text of a PL/pgSQL function, and of those that it calls, shows that it reads no table."""
        assert self.reader is not None, "only a reader returns functions"
        if function.text is None or re.search(
            r"(?i)\b(from|table|execute|fetch|call)\b", _strip_from_operators(function.text)
        ):
            return False
        names = {name for word in re.findall(r'([\w$]+)"?\s*\(', function.text) for name in (word, word.lower())}
        return not any(map(_DYNAMIC_READERS.fullmatch, names)) and all(
            self._is_pure(callee, (*callers, function))
            for name in sorted(names)
            for callee in self.reader.list_functions(name)
            if callee not in (*callers, function)
        )


def describe_unreadable_function(name: str) -> str:
    return (
        f"calls the function {name}, whose body cannot be analyzed, so it could read other accounts' rows; rewrite it "
        f'as one SELECT in LANGUAGE sql, or if it is safe, add functions.{name} = "the reason" to [assertions]'
    )


def _strip_from_operators(text: str) -> str:
    return re.sub(r"(?i)\bis\s+(not\s+)?distinct\s+from\b|\bextract\s*\(\s*\w+\s+from\b", " ", text)


def _is_injective(term: Term) -> bool:
    return not isinstance(term, ComputedTerm) or term.is_injective


def _list_arguments(call: exp.Expr) -> list[exp.Expr]:
    return (call.expression if isinstance(call, exp.Dot) else call).expressions


def _list_members(node: exp.Expr) -> list[exp.Expr]:
    """Return the members of a row constructor, or `node` alone if it is not one."""
    node = strip_wrappers(node)
    return node.expressions if isinstance(node, exp.Tuple) or get_function_name(node) == "row" else [node]
