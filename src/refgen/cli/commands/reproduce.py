"""Train what a paper's table or figure needs, and write it with error bars and verdicts."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from refgen.cli import options
from refgen.config.shipped import shipped

log = logging.getLogger(__name__)

TAKES_SETTINGS = True


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Any other --KEY VALUE overrides the rows' recipes, and the table says so."
    parser.add_argument("table", metavar="TABLE", help=f"a YAML file, or one of: {', '.join(shipped('table'))}")
    options.add_training_data(parser, "toy")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: runs/DATA/tables/BACKBONE")
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="use random seeds 0 to N-1 (default: 3)")
    parser.add_argument("--seed-models", type=Path, metavar="DIR", help="take the seed models of this other --out")
    parser.add_argument("--no-meteor", dest="meteor", action="store_false", help="leave METEOR's cells empty")
    options.add_placement(parser)
    options.add_parallel(parser)


def run(arguments: Namespace) -> None:
    from refgen.tables.table_file import read_table

    table = read_table(arguments.table)

    from refgen.jobs.job import require_no_failure, what_remains
    from refgen.metrics.scores import Scorer
    from refgen.tables.output import markdown
    from refgen.tables.reproduce import reproduce
    from refgen.tables.rows import Budget

    source, slurm = options.data_source(arguments), options.chosen_slurm(arguments)
    budget = Budget(arguments.seeds, arguments.overrides, arguments.seed_args, arguments.seed_models)
    with Scorer() as scorer:
        done = reproduce(
            table,
            source,
            budget,
            arguments.out,
            scorer,
            meteor=arguments.meteor,
            slurm=slurm,
            parallel=options.parallel(arguments),
        )
    if done.filled:
        print(markdown(done.filled))
        log.info("Wrote %s in %s.", ", ".join(file.name for file in done.files), done.files[0].parent)
    if remaining := what_remains(done.outcomes):
        print(remaining)
    require_no_failure(done.outcomes)
