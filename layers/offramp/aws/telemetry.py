"""Logs and metrics. Both contain ids and counts, never rows, keys, secrets or presigned URLs."""

import traceback

from aws_lambda_powertools import Logger
from aws_lambda_powertools.metrics import MetricUnit, single_metric

from offramp.aws.errors import AwsError
from offramp.common.deployment import MetricName

logger = Logger()


def emit_metric(name: MetricName, value: int) -> None:
    with single_metric(name=name, unit=MetricUnit.Count, value=value):
        pass


def log_exception(error: BaseException) -> None:
    """Log the type, code and stack of `error`. Its message is omitted, because it can quote a row's value."""
    aws_error = error if isinstance(error, AwsError) else None
    logger.error(
        "Unexpected fault",
        fault=type(error).__name__,
        code=None if aws_error else getattr(error, "code", None),
        aws_code=aws_error and aws_error.code,
        aws_operation=aws_error and aws_error.operation,
        stack=traceback.format_tb(error.__traceback__),
    )
