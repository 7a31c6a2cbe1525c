"""`refgen prepare`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from refgen.cli import options

SUMMARY = "read annotations into a data set folder"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="a RefCOCO archive, its folder, or toy")
    parser.add_argument("--out", type=Path, required=True, metavar="DATA")
    options.add_images(parser, skip=True)
    parser.add_argument("--split-by", metavar="NAME", help="read refs(NAME).p (default: unc, or the only one)")


def run(arguments: Namespace) -> None:
    from refgen.data.prepare import prepare
    from refgen.results.text import counts_table

    dataset = prepare(
        arguments.sources,
        arguments.out,
        images=arguments.images,
        skip_missing_images=arguments.skip_missing_images,
        split_by=arguments.split_by,
    )
    print(counts_table(dataset))
