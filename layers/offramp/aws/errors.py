"""The error that this package raises in place of botocore's."""

from collections.abc import Iterator
from contextlib import contextmanager

from botocore.exceptions import BotoCoreError, ClientError


class AwsError(Exception):
    """A call to one of the service's own AWS resources failed, after botocore's retries.

    `code` is AWS's error code, or botocore's exception name if no response arrived. This is not an OfframpError, so
    that a step raises it and Step Functions retries the step.
    """

    def __init__(self, code: str | None, operation: str) -> None:
        super().__init__(code, operation)
        self.code = code
        self.operation = operation

    def __str__(self) -> str:
        return f"{self.operation} failed with {self.code}"


def get_error_code(error: ClientError) -> str | None:
    return error.response.get("Error", {}).get("Code")


@contextmanager
def translate_aws_errors(operation: str) -> Iterator[None]:
    """Convert botocore's errors in the block to AwsError. `operation` names the call if the error itself does not."""
    try:
        yield
    except ClientError as error:
        raise AwsError(get_error_code(error), error.operation_name) from error
    except BotoCoreError as error:
        raise AwsError(type(error).__name__, operation) from error
