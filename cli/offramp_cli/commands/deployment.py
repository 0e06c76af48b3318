"""`offramp deployment check`: test a deployed stack."""

from typing import Annotated

import typer

from offramp_cli.commands.options import AccountOption

app = typer.Typer(help="Test a deployed stack.", no_args_is_help=True)


@app.command("check")
def run_check_command(
    stack_name: Annotated[str, typer.Option("--stack", help="The CloudFormation stack that contains Offramp.")],
    account_id: AccountOption,
    region: Annotated[
        str | None,
        typer.Option("--region", envvar="AWS_REGION", help="The stack's region.", show_default="the profile's"),
    ] = None,
    profile: Annotated[str | None, typer.Option("--profile", help="The AWS profile with your credentials.")] = None,
    outbound_url: Annotated[
        str | None,
        typer.Option(
            "--outbound-url",
            help="A public HTTPS URL with which the functions test their route to the internet.",
            show_default="https://checkip.amazonaws.com/",
        ),
    ] = None,
    timeout_seconds: Annotated[
        int, typer.Option("--timeout", min=10, max=3600, help="The time limit of the whole check, in seconds.")
    ] = 60,
) -> None:
    """Test each function's role and network paths, then run, verify and withdraw a full export of a small account.

    Exits with 1 if a check failed, and with 3 if none failed but one was skipped.
    """
    from offramp_cli.deployment_check.check import check_deployment

    report = check_deployment(
        stack_name,
        account_id.strip(),
        region=region,
        profile=profile,
        outbound_url=outbound_url,
        timeout_seconds=timeout_seconds,
    )
    report.print_summary()
    raise typer.Exit(report.exit_code)
