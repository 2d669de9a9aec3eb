"""``torchmc audit``."""

import json
from argparse import Namespace

import pyarrow as pa

from torchmc._audit.auditing import check_settings
from torchmc._inputs.tasks import task_named
from torchmc._workflow.fitting import audits
from torchmc.command.grouping import assign, declare, fit_groups
from torchmc.command.labelled import audit_settings, read_labelled
from torchmc.command.outputs import refuse_overwriting, writing
from torchmc.tables.results import result_format, write_results


def run(options: Namespace) -> int:
    """Audit a file. Returns 1 if ``--check`` was given and the verdict is not "leave"."""
    refuse_overwriting([options.html, options.table], [options.file, options.conditions])
    if options.table:
        result_format(options.table)
    check_settings(options.alpha, options.tolerance, options.simulations)
    groups = declare(options)
    table, rows, task, outputs = read_labelled(
        options.file, options, task_named(options.task), groups
    )
    if groups:
        fit_groups(groups, table, None, rows.count)
    rows = rows._replace(groups=assign(groups, table))
    del table  # its memory is better spent on the audit
    pa.default_memory_pool().release_unused()
    result = audits(
        rows, task, None, audit_settings(options), groups.names if groups else None, outputs
    )["raw"]
    if options.html:
        with writing(options.html):
            result.to_html(options.html)
    if options.table:
        with writing(options.table):
            write_results(result.to_frame(), options.table)
    print(json.dumps(result.to_dict(), indent=2, allow_nan=False) if options.json else result)
    return int(options.check and result.verdict != "leave")
