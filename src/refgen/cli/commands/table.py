"""Write a table of any runs and predictions, with intervals, as Markdown and LaTeX."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from refgen.cli import options
from refgen.errors import require

if TYPE_CHECKING:
    from refgen.tables.systems.scoring import Block, Scoring

log = logging.getLogger(__name__)

_METRICS = "cider,meteor,vocabulary"
_DECODING = "greedy"


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `refgen table`."""
    parser.epilog = (
        "Runs that differ only in their random seeds share a row, and so do systems with one LABEL. "
        "RUN@beam3 takes another decoder's expressions, and FILE@DATA says which data set a file is for."
    )
    parser.add_argument(
        "systems", nargs="+", metavar="[LABEL=]SYSTEM", help="a run, a folder of runs, a predictions file, or a glob"
    )
    parser.add_argument(
        "--as-listeners", action="store_true", help="each SYSTEM is a listener: show its accuracy on the references"
    )
    parser.add_argument("--by-size", action="store_true", help="with --as-listeners, add each size of object")
    parser.add_argument("--out", type=Path, metavar="NAME", help="write NAME.md, NAME.tex and NAME.csv")
    options.add_data(parser, "give it once for each data set (default: the runs' own)", action="append", default=[])
    parser.add_argument("--split", help="a group of columns for each, as testA,testB (default: the files', or val)")
    pooling = parser.add_mutually_exclusive_group()
    pooling.add_argument("--pooled", dest="pooling", action="store_const", const="both", help="add the splits together")
    pooling.add_argument("--only-pooled", dest="pooling", action="store_const", const="together", help="show only that")
    parser.set_defaults(pooling="apart")
    parser.add_argument(
        "--decoding", default=_DECODING, metavar="NAME", help="of the runs: greedy (default), beam3, ..."
    )
    options.add_protocol(parser)
    parser.add_argument("--metrics", metavar="KEYS", help=f"the scores to show (default: {_METRICS})")
    parser.add_argument(
        "--listener", dest="listeners", type=Path, action="append", default=[], help="add its accuracy; repeatable"
    )
    options.add_scores(parser)
    parser.add_argument("--baseline", metavar="LABEL", help="add each row's paired difference from this row")
    parser.add_argument(
        "--spread",
        choices=["interval", "sd", "none"],
        default="interval",
        help="behind each mean: its 95%% interval (default), or the standard deviation over random seeds",
    )
    parser.add_argument("--stack", action="store_true", help="put the splits below each other")
    parser.add_argument("--title", metavar="TEXT", help="the first sentence of the caption")
    options.add_labels(parser)
    parser.add_argument("--resamples", type=int, default=10_000, metavar="N", help="of the images (default: 10000)")
    options.add_plugins(parser)
    options.add_device(parser)
    options.add_no_meteor(parser)


def run(arguments: Namespace) -> None:
    """Score the systems, print the table, and write its files."""
    from refgen.tables.cells import Spread
    from refgen.tables.systems.files import table_files, write_files
    from refgen.tables.systems.output import SystemsTable

    if arguments.out:
        table_files(arguments.out)  # This refuses to overwrite a file before any work.
    labels, blocks, scoring = _score_listeners(arguments) if arguments.as_listeners else _score_speakers(arguments)
    table = SystemsTable(labels, blocks, scoring, Spread(arguments.spread), arguments.stack, arguments.title)
    print(table.markdown(), end="")
    if arguments.out:
        log.info("Wrote %s.", ", ".join(map(str, write_files(table, arguments.out))))


def _score_speakers(arguments: Namespace) -> "tuple[list[str], list[Block], Scoring]":
    from refgen.metrics.meteor import MeteorProcess
    from refgen.tables.systems.build import Pooling, open_judges, read_metrics, score_blocks
    from refgen.tables.systems.columns import Selection
    from refgen.tables.systems.entries import read_entries
    from refgen.tables.systems.scoring import Scoring

    require(not arguments.by_size, "--by-size is for --as-listeners. For speakers by size, run refgen report.")
    metrics = read_metrics(_METRICS if arguments.metrics is None else arguments.metrics)
    if not arguments.meteor and "meteor" in metrics:
        metrics.remove("meteor")
    entries = read_entries(arguments.systems, arguments.names)
    selection = Selection(arguments.data, arguments.split, arguments.decoding, options.protocol(arguments))
    scoring = Scoring(
        metrics,
        functions=options.score_functions(arguments),
        listeners=open_judges(arguments.listeners, arguments.device),
        baseline=arguments.baseline,
        resamples=arguments.resamples,
    )
    with MeteorProcess() as meteor:
        blocks = score_blocks(entries, selection, scoring, Pooling(arguments.pooling), meteor)
    return [entry.label for entry in entries], blocks, scoring


def _score_listeners(arguments: Namespace) -> "tuple[list[str], list[Block], Scoring]":
    from refgen.results.scores import HUMAN_ACCURACY
    from refgen.tables.systems.build import Pooling
    from refgen.tables.systems.columns import Selection
    from refgen.tables.systems.listener_rows import listener_blocks, read_listener_rows
    from refgen.tables.systems.scoring import Scoring

    for_speakers = {
        "--metrics": arguments.metrics is not None,
        "--score": arguments.scores,
        "--listener": arguments.listeners,
        "--decoding": arguments.decoding != _DECODING,
        "--protocol": arguments.protocol,
        "--references": arguments.references,
    }
    for flag, is_given in for_speakers.items():
        require(not is_given, f"--as-listeners scores each row on the data set's references. Leave out {flag}.")
    options.import_plugins(arguments)
    rows = read_listener_rows(arguments.systems, arguments.names, arguments.device)
    selection = Selection(arguments.data, arguments.split)
    scoring = Scoring([HUMAN_ACCURACY], baseline=arguments.baseline, resamples=arguments.resamples)
    blocks = listener_blocks(rows, selection, scoring, Pooling(arguments.pooling), arguments.by_size)
    return list(rows), blocks, scoring
