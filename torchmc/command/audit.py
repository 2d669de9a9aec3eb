"""``torchmc audit``."""

from argparse import Namespace
from dataclasses import replace

import pyarrow as pa

from torchmc._audit.presenting import Audit
from torchmc._inputs.tasks import task_named
from torchmc._workflow.fitting import audits, discovery
from torchmc.command.grouping import assign, declare, fit_groups, located
from torchmc.command.labelled import audit_settings, read_labelled
from torchmc.command.reporting import check_report, report


def run(options: Namespace) -> int:
    """Audit a file. Returns 1 if ``--check`` was given and the verdict is not "leave"."""
    check_report(options)
    groups = declare(options)
    if groups and options.features is not None:
        raise ValueError("--discover finds its own groups, so it takes no --groups or --conditions")
    table, rows, task, outputs = read_labelled(
        options.file, options, task_named(options.task), groups
    )
    result: Audit
    if rows.features is not None:
        with located(table):
            result = discovery(rows, task, options.keep, audit_settings(options))
        places = {name: [int(table.rows[n]) for n in own] for name, own in result.examples.items()}
        result = replace(result, examples=places)
    else:
        if groups:
            fit_groups(groups, table, None, rows.count)
        rows = rows._replace(groups=assign(groups, table))
        del table  # its memory is better spent on the audit
        pa.default_memory_pool().release_unused()
        names = groups.names if groups else None
        result = audits(rows, task, None, audit_settings(options), names, outputs)["raw"]
    report(result, options)
    return int(options.check and result.verdict != "leave")
