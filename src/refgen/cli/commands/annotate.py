"""Turn a detection data set, or a folder of photos, into a grounding data set that a listener has checked."""

import json
import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from refgen.cli import options, served_options
from refgen.cli.commands.describe import add_detector, chosen_detector
from refgen.cli.commands.extract import parse_shard
from refgen.cli.commands.prepare import add_box_format, add_orientation

if TYPE_CHECKING:
    from refgen.inference.annotation_folder import AnnotationFolder
    from refgen.inference.describe import Describer

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's arguments."""
    parser.add_argument(
        "source", type=Path, metavar="SOURCE", help="COCO, YOLO, Pascal VOC, plain rows, a data set or a photo folder"
    )
    parser.add_argument("--images", type=Path, metavar="DIR", help="the folder of photos (default: the source's)")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder, or one to continue")
    parser.add_argument(
        "--format",
        dest="formats",
        action="append",
        default=[],
        choices=("refcoco", "odvg", "parquet"),
        help="write this beside expressions.jsonl; repeatable",
    )
    parser.add_argument("--shard", metavar="I/N", help="do share I (from 0) of N; the last to end writes the outputs")
    options.add_json(parser)

    models = parser.add_argument_group("the models")
    models.add_argument("--speaker", metavar="SPEAKER", help="any that describe takes (default: the shipped one)")
    models.add_argument("--listener", metavar="LISTENER", help="any that locate takes (default: the shipped one)")
    models.add_argument("--prompt", metavar="TEXT", help="what a speaker that is not a run is asked about the red box")
    add_detector(parser)
    options.add_weights(parser)
    options.add_plugins(parser)
    options.add_device(parser)

    choice = parser.add_argument_group("what is kept")
    choice.add_argument("--count", type=int, default=1, metavar="N", help="different expressions a box (default: 1)")
    choice.add_argument("--beam", type=int, default=20, metavar="WIDTH", help="candidates a box (default: 20)")
    choice.add_argument(
        "--min-probability", type=float, default=0.8, metavar="P", help="the listener's, for the box (default: 0.8)"
    )
    choice.add_argument(
        "--own-words", action="store_true", help="take the speaker's words as they are, without the rules for English"
    )

    parser.add_argument("--split", metavar="NAMES", help="only these splits of the source, such as train or val,test")
    parser.add_argument("--skip-bad-rows", action="store_true", help="leave out and list what cannot be read")
    add_box_format(parser)
    add_orientation(parser)
    options.add_fields(parser, "bbox=obj_box")
    served_options.add_server(parser)


def run(arguments: Namespace) -> None:
    """Annotate the source, or one shard of it, and say how many boxes were kept."""
    from refgen.data.bad_rows import SKIP_ROWS, BadRows
    from refgen.data.prepare import check_images
    from refgen.data.readers.box_sources import BoxReader
    from refgen.inference.annotate import AnnotationJob, check_out
    from refgen.inference.annotator import Annotator, Choice
    from refgen.inference.defaults import default_listener, default_speaker
    from refgen.inference.locate import Locator

    shard = parse_shard(arguments.shard) if arguments.shard else None
    choice = Choice(arguments.count, arguments.beam, arguments.min_probability, arguments.own_words)
    speaker = str(arguments.speaker or default_speaker())
    listener = str(arguments.listener or default_listener())
    check_images(arguments.images, skip_missing=False)
    check_out(arguments.out)
    bad = BadRows(arguments.skip_bad_rows, SKIP_ROWS, "annotate")
    splits = arguments.split.split(",") if arguments.split else ()
    reader = BoxReader(bad, arguments.images, arguments.box_format, arguments.orientation, arguments.fields, splits)
    source = reader.read(arguments.source)

    options.import_plugins(arguments)
    models = _load_speaker(speaker, arguments), Locator(listener, arguments.device), chosen_detector(arguments)
    job = AnnotationJob(Annotator(*models, choice), source, arguments.out, bad, arguments.formats, speaker, listener)
    folder = job.run_shard(*shard) if shard else job.run()
    if folder:
        _print_counts(folder, arguments.json)
    else:
        log.info("Shard %s is done. The last to end writes the outputs, as does annotate alone.", arguments.shard)


def _load_speaker(name: str, arguments: Namespace) -> "Describer":
    from refgen import load
    from refgen.inference.annotate import JOURNALS

    if served := served_options.served_model(name, arguments):
        from refgen.inference.served.describing import ServedDescriber  # imports openai

        served_options.refuse_local_flags({"--count": arguments.count != 1, "--weights": arguments.weights})
        return ServedDescriber(served, arguments.out / JOURNALS)
    return load(name, device=arguments.device, weights=arguments.weights, prompt=arguments.prompt)


def _print_counts(folder: "AnnotationFolder", as_json: bool) -> None:
    from refgen.data.annotated import EXPRESSIONS
    from refgen.data.bad_rows import LEFT_OUT
    from refgen.results.kept import count_kept, kept_tables

    if (folder.path / LEFT_OUT).is_file():
        log.warning("Some rows or photos were left out. %s lists them.", folder.path / LEFT_OUT)
    counts = count_kept(folder.read())
    if as_json:
        print(json.dumps(counts))
        return
    files = ", ".join(str(folder.path / name) for name in (EXPRESSIONS, *folder.manifest.formats))
    print(f"{kept_tables(counts)}\n")
    print(f"Kept model-labelled expressions for {counts['kept']:,} of {counts['boxes']:,} boxes. Wrote {files}.")
