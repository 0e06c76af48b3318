"""Searches a stack's DynamoDB tables, S3 objects, logs and workflow histories for text."""

import gzip
from contextlib import suppress


def decompress_if_gzip(content):
    with suppress(gzip.BadGzipFile):
        return gzip.decompress(content)
    return content


def find_text_locations(stack, texts, kinds=("table", "object", "log", "history")):
    """Map each of `texts` to the set of locations that contain it. A location is the string "<kind> <name>"."""
    locations = {text: set() for text in texts}
    for kind in kinds:
        for name, content in _READERS[kind](stack):
            for text in texts:
                if text in content:
                    locations[text].add(f"{kind} {name}")
    return locations


def _read_tables(stack):
    dynamodb = stack.client("dynamodb")
    for table_name in dynamodb.list_tables()["TableNames"]:
        pages = dynamodb.get_paginator("scan").paginate(TableName=table_name)
        yield table_name, str([page["Items"] for page in pages])


def _read_objects(stack):
    s3 = stack.client("s3")
    for key in stack.objects():
        with suppress(s3.exceptions.NoSuchKey):
            content = s3.get_object(Bucket=stack.bucket, Key=key)["Body"].read()
            yield key, key + decompress_if_gzip(content).decode(errors="replace")


def _read_logs(stack):
    yield "functions", "\n".join(stack.logs())


def _read_histories(stack):
    stepfunctions = stack.client("stepfunctions")
    for state_machine_arn in stack.workflows.values():
        for page in stepfunctions.get_paginator("list_executions").paginate(stateMachineArn=state_machine_arn):
            for execution in page["executions"]:
                history_pages = stepfunctions.get_paginator("get_execution_history").paginate(
                    executionArn=execution["executionArn"]
                )
                yield execution["name"], str([history_page["events"] for history_page in history_pages])


_READERS = {"table": _read_tables, "object": _read_objects, "log": _read_logs, "history": _read_histories}
