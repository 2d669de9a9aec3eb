"""The page, table and text that ``torchmc audit`` and ``torchmc compare`` both end with."""

import json
from argparse import Namespace

from torchmc._audit.auditing import check_settings
from torchmc._audit.comparing import Comparison
from torchmc._audit.presenting import Audit
from torchmc.command.labelled import about
from torchmc.command.outputs import refuse_overwriting, writing
from torchmc.tables.results import result_format, write_results


def check_report(options: Namespace) -> None:
    """Refuse a report that could not be made, before any row is read."""
    refuse_overwriting([options.html, options.table], [options.file, options.conditions])
    if options.table:
        result_format(options.table)
    check_settings(options.alpha, options.tolerance, options.simulations)


def report(result: Audit | Comparison, options: Namespace) -> None:
    """Write the files that were asked for, and print the result."""
    if options.html:
        with writing(options.html):
            result.to_html(options.html, about(options))
    if options.table:
        with writing(options.table):
            write_results(result.to_frame(), options.table)
    print(json.dumps(result.to_dict(), indent=2, allow_nan=False) if options.json else result)
