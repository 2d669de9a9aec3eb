"""``torchmc apply``."""

import json
from argparse import Namespace

from torchmc._inputs.slips import check_outputs
from torchmc._inputs.tasks import task_named
from torchmc.command.features import read_encoded
from torchmc.command.grouping import assign, mention_unseen
from torchmc.command.outputs import refuse_overwriting, writing
from torchmc.command.scores import read_scores
from torchmc.files import replacing
from torchmc.heads import Head, load
from torchmc.heads.batches import scored_by
from torchmc.tables import TableError, open_table
from torchmc.tables.formats import refuse_other_format
from torchmc.tables.header import loose


def run(options: Namespace) -> int:
    """Copy a file with one more column, or one for each class or label."""
    refuse_overwriting([options.output], [options.file, options.head])
    refuse_other_format(options.output, options.file)
    if not options.column.strip():
        raise ValueError("--column needs a name")
    head = load(options.head)
    names, are_logits = _score_columns(head, options)
    groups = head.groups if head.num_groups else None
    if head.num_groups and not groups:
        raise ValueError(f"{options.head} lacks its groups; use head.save(path, groups=groups)")
    if head.encoding and head.encoding.width:
        raise ValueError(f"{options.head} reads embeddings, not columns; call it from Python")
    wanted = names + [name for each in (groups, head.encoding) if each for name in each.columns]
    table = open_table(options.file, wanted, sheet=options.sheet, decimal=options.decimal)
    task, added = task_named(head.metadata.get("task")) or head.task, [options.column]
    if task.output:
        outputs = json.loads(head.metadata.get("output_names", "null")) or names
        added = [f"{options.column}_{output}" for output in outputs]
    taken = set(map(loose, table.header))
    for column in (column for column in added if loose(column) in taken):
        problem = "the file has this column already; name the new one with --column"
        raise TableError(table.path, problem, column=column)
    (logits, _), members = read_scores(table, names, are_logits, task), assign(groups, table)
    if are_logits:
        check_outputs(task, logits)
    if groups:
        mention_unseen(groups, members, table)
    features = read_encoded(table, head.encoding) if head.encoding else None
    probs = scored_by(task, head, logits, members, features)
    with writing(options.output), replacing(options.output) as draft:
        table.write_with(draft, added, probs.double().numpy())
    columns = " to ".join(map(repr, dict.fromkeys([added[0], added[-1]])))
    print(f"Wrote {options.output}: {len(probs):,} rows with {columns}, {task.scored}.")
    return 0


def _score_columns(head: Head, options: Namespace) -> tuple[list[str], bool]:
    """The score columns and whether they hold logits: as given, or as they were at fit."""
    stored = json.loads(head.metadata.get("score_columns", "[]"))
    were_logits = head.metadata.get("logits") == "true"
    if not options.score and not stored:
        raise ValueError(f"{options.head} does not name its score column; give it with --score")
    if options.score and were_logits and not (options.logits or options.probabilities):
        raise ValueError(f"{options.head} was fitted on logits; add --logits or --probabilities")
    names = options.score or stored
    if stored and len(names) != len(stored) and max(len(names), len(stored)) > 2:
        raise ValueError(f"{options.head} was fitted on the score columns {stored}; give as many")
    return names, options.logits or (were_logits and not options.probabilities)
