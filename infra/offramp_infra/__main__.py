"""The entry point of the CDK app, as configured in cdk.json."""

import os
import sys

from aws_cdk import App

from offramp.errors import OfframpError
from offramp_infra.settings import Settings
from offramp_infra.stack import OfframpStack

if "CDK_OUTDIR" not in os.environ:
    sys.exit("This app must be started by the CDK CLI, which passes it cdk.json. Run: npx aws-cdk synth --quiet")

app = App()
try:
    OfframpStack(app, Settings.from_context(app.node.get_all_context()))
except OfframpError as error:
    sys.exit(str(error))
app.synth()
