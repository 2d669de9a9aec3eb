"""``torchmc audit``."""

import json
from argparse import Namespace

import pyarrow as pa

from torchmc._audit.auditing import audit
from torchmc.command.grouping import assign, declare, fit_groups
from torchmc.command.outputs import refuse_overwriting, writing
from torchmc.command.scores import read_labelled
from torchmc.tables.results import result_format, write_results


def run(options: Namespace) -> int:
    """Audit a file. Returns 1 if ``--check`` was given and the verdict is not "leave"."""
    refuse_overwriting([options.html, options.table], [options.file, options.conditions])
    if options.table:
        result_format(options.table)
    groups = declare(options)
    table, scores, target, weight = read_labelled(options, groups)
    if groups:
        fit_groups(groups, table)
    members = assign(groups, table)
    del table  # its memory is better spent on the audit
    pa.default_memory_pool().release_unused()
    result = audit(
        scores.confidence(),
        scores.outcomes(target),
        members,
        group_names=groups.names if groups else None,
        weight=weight,
        alpha=options.alpha,
        tolerance=options.tolerance,
        seed=options.seed,
        simulations=options.simulations,
        top_label=scores.multiclass,
    )
    if options.html:
        with writing(options.html):
            result.to_html(options.html)
    if options.table:
        with writing(options.table):
            write_results(result.to_frame(), options.table)
    print(json.dumps(result.to_dict(), indent=2, allow_nan=False) if options.json else result)
    return int(options.check and result.verdict != "leave")
