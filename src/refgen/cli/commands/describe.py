"""Say which object is which, on one photo or for a file of photos and boxes."""

import json
import logging
import math
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from refgen.cli import options, served_options
from refgen.cli.commands.prepare import add_box_format, add_orientation
from refgen.errors import require

if TYPE_CHECKING:
    from refgen.inference.describe import Describer, Expression, Request
    from refgen.inference.detector import Detector

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's arguments."""
    options.add_speaker(parser)
    image = parser.add_argument("image", type=Path, metavar="IMAGE", help="a photo, or a table of photos and boxes")
    image.required = False  # With nargs="?" on RUN, no option could stand between the two.
    parser.usage = "%(prog)s [RUN] IMAGE [--box X Y W H]... [options]"
    add_boxes(parser)
    add_detector(parser)
    parser.add_argument("--best", type=int, default=1, metavar="N", help="expressions for each box (default: 1)")
    add_search(parser)
    parser.add_argument(
        "--rerank",
        nargs="?",
        const="",
        metavar="LISTENER",
        help="order each beam with the run's own listener, or with LISTENER",
    )
    options.add_steering(parser)
    parser.add_argument("--picture", type=Path, metavar="FILE", help="draw the boxes and expressions into this file")
    options.add_weights(parser)
    options.add_data(parser, "the data set, for a run that says it needs it")
    options.add_plugins(parser)
    options.add_device(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    bulk = parser.add_argument_group("for a file of boxes")
    bulk.add_argument("--images", type=Path, metavar="DIR", help="the folder of photos (default: the file's)")
    bulk.add_argument("--out", type=Path, metavar="FILE", help="a new .jsonl or .csv file")
    bulk.add_argument("--skip-bad-rows", action="store_true", help="leave out rows that cannot be used, and list them")
    options.add_fields(bulk, "bbox=obj_box")
    served_options.add_server(parser)


def add_boxes(parser: ArgumentParser) -> None:
    """Add the options that give the boxes on one photo, and their categories."""
    parser.add_argument(
        "--box",
        nargs=4,
        action="append",
        metavar=("X", "Y", "W", "H"),
        help="in pixels from the top left; give it once for each object",
    )
    add_box_format(parser)
    add_orientation(parser)
    parser.add_argument("--category", action="append", metavar="NAME", help="what the object is; once for each box")


def add_search(parser: ArgumentParser) -> None:
    """Add the options for the beam, and for choosing among it by looks."""
    parser.add_argument("--beam", type=int, metavar="WIDTH", help="default: 10, or 30 with looks; 1 is greedy decoding")
    parser.add_argument(
        "--looks",
        action=BooleanOptionalAction,
        help="let SigLIP weigh each beam by what the crop shows (default: for the shipped speaker)",
    )


def add_detector(parser: ArgumentParser) -> None:
    """Add the options that `chosen_detector` reads."""
    parser.add_argument(
        "--detector",
        metavar="NAME",
        help="finds objects, and names boxes that have no category; or none (default: facebook/detr-resnet-50)",
    )
    parser.add_argument(
        "--min-confidence", type=float, default=0.8, metavar="P", help="of an object that is found (default: 0.8)"
    )


def chosen_detector(arguments: Namespace) -> "Detector | None":
    """Read the options of `add_detector`. Nothing is loaded yet."""
    from refgen.inference.detector import DETECTOR, Detector

    if arguments.detector == "none":
        return None
    return Detector(arguments.detector or DETECTOR, arguments.device, arguments.min_confidence)


def run(arguments: Namespace) -> None:
    """Describe one photo or, if IMAGE has the suffix of a table, a file of boxes."""
    from refgen.data.readers.rows import SUFFIXES

    if arguments.image is None:
        arguments.image = Path(arguments.run)
        arguments.run = None
        require(not arguments.image.is_dir(), f"{arguments.image} is a folder. Give a photo, or use refgen annotate.")
    if arguments.image.suffix.lower() in SUFFIXES:
        _describe_file(arguments)
    else:
        _describe_photo(arguments)


def _refuse_flags(values: dict[str, object], source: str) -> None:
    for flag, value in values.items():
        require(not value, f"{flag} has no use with {source}. Leave it out.")


def load_describer(arguments: Namespace) -> "Describer":
    """Open the speaker that the arguments name, with its detector and any listener that reranks."""
    from refgen import load
    from refgen.inference.defaults import default_listener, default_speaker

    if served := served_options.served_speaker(arguments.run, arguments):
        from refgen.inference.served.describing import ServedDescriber  # imports openai

        return ServedDescriber(served)
    options.import_plugins(arguments)
    speaker = arguments.run or default_speaker()
    chooses_by_default = arguments.run is None and arguments.beam != 1
    looks = chooses_by_default if arguments.looks is None else arguments.looks
    options_of_load = {key: getattr(arguments, key) for key in ("device", "weights", "data", "prompt")}
    describer = load(speaker, looks=looks, **options_of_load)
    describer.detector = chosen_detector(arguments)
    describer.may_guess = arguments.run is not None
    if arguments.rerank is not None:
        describer.rerank_with(arguments.rerank or arguments.run or default_listener())
    elif chooses_by_default:
        describer.rerank_with(default_listener())
    return describer


def _describe_file(arguments: Namespace) -> None:
    photo_flags = {
        "--box": arguments.box,
        "--category": arguments.category,
        "--picture": arguments.picture,
        "--json": arguments.json,
    }
    _refuse_flags(photo_flags, "a file of boxes")

    from refgen.data.prepare import check_images
    from refgen.inference.bulk import check_output, describe_file

    out = check_output(arguments.out)
    steering = options.steering(arguments)
    images = arguments.images or arguments.image.parent
    check_images(images, skip_missing=False)
    reading = {key: getattr(arguments, key) for key in ("box_format", "orientation", "fields", "skip_bad_rows")}
    if served := served_options.served_speaker(arguments.run, arguments):
        from refgen.inference.served.describing import describe_served_file  # imports openai

        count = describe_served_file(served, arguments.image, images, out, **reading)
    else:
        search = {"best": arguments.best, "beam": arguments.beam, "steering": steering}
        count = describe_file(load_describer(arguments), arguments.image, images, out, **search, **reading)
    print(f"Wrote the expressions of {count:,} boxes to {out}.")


def _describe_photo(arguments: Namespace) -> None:
    file_flags = {
        "--images": arguments.images,
        "--out": arguments.out,
        "--skip-bad-rows": arguments.skip_bad_rows,
        "--field": arguments.fields,
    }
    _refuse_flags(file_flags, "one photo")
    if not arguments.box:
        _refuse_flags({"--category": arguments.category, "--box-format": arguments.box_format}, "no --box")
        require(arguments.detector != "none", "With --detector none, give each object as --box X Y W H.")

    from refgen.data.orientation import is_upright
    from refgen.data.readers.fields import category_name
    from refgen.inference.describe import Request
    from refgen.inference.doubts import doubts
    from refgen.inference.user_input import boxes_on, rgb_image

    if arguments.picture:
        from refgen.inference.picture import check_picture_path, write_picture  # imports matplotlib

        check_picture_path(arguments.picture, arguments.image)
    image = rgb_image(arguments.image, is_upright(arguments.orientation))
    boxes = boxes_on(image.size, arguments.box or [], arguments.box_format)
    steering = options.steering(arguments)
    describer = load_describer(arguments)
    request = Request(image, boxes, arguments.category and list(map(category_name, arguments.category)))
    if not boxes:
        request = _detected(request, describer.detector or chosen_detector(arguments), arguments.image)
        describer.may_guess = False
    request = describer.categorised(request)
    (expressions,) = describer.describe_photos([request], arguments.best, arguments.beam, steering)

    texts = [ranked[0].text for ranked in expressions]
    box_doubts = doubts(request, texts, describer.reranker, describer.categories)
    if arguments.picture:
        captions = [f"{text} ({doubt})" if doubt else text for text, doubt in zip(texts, box_doubts, strict=True)]
        write_picture(arguments.picture, image, request.boxes, captions)
    if arguments.json:
        print(_as_json(arguments.image, request, expressions, box_doubts))
    elif request.boxes:
        print(_as_table(request, expressions, is_detected=not boxes), flush=True)
    for number, (text, doubt) in enumerate(zip(texts, box_doubts, strict=True), 1):
        if doubt:
            log.warning("Box %d, '%s': %s.", number, text, doubt)


def _detected(request: "Request", detector: "Detector | None", file: Path) -> "Request":
    """Give a request the objects that the detector finds."""
    assert detector
    detections = detector.find(request.image)
    if not detections:
        log.warning("%s finds no object in %s. Lower --min-confidence, or give --box.", detector.name, file)
    boxes = [detection.box for detection in detections]
    return request._replace(boxes=boxes, categories=[detection.category for detection in detections])


def _known(probability: float) -> float | None:
    """Return a probability, or None for the NaN of a served model."""
    return None if math.isnan(probability) else probability


def _as_json(
    image: Path, request: "Request", expressions: "list[list[Expression]]", box_doubts: "list[str | None]"
) -> str:
    categories = request.categories or [""] * len(request.boxes)
    rows = []
    for box, category, ranked, doubt in zip(request.boxes, categories, expressions, box_doubts, strict=True):
        found = [{"text": text, "probability": _known(probability)} for text, probability in ranked]
        rows.append({"box": box, "category": category or None, "expressions": found, "doubt": doubt})
    return json.dumps({"image": str(image), "boxes": rows})


def _as_table(request: "Request", expressions: "list[list[Expression]]", is_detected: bool) -> str:
    """Give each expression a row. Boxes that were detected also get their number and their category."""
    from refgen.results.columns import table

    header = ["", "category", "box"] if is_detected else ["box"]
    rows = [[*header, "probability", "expression"]]
    for index, (box, ranked) in enumerate(zip(request.boxes, expressions, strict=True)):
        cells = [" ".join(f"{value:g}" for value in box)]
        if is_detected and request.categories:
            cells = [str(index + 1), request.categories[index], *cells]
        for text, probability in ranked:
            rows.append([*cells, "n/a" if math.isnan(probability) else f"{probability:.3g}", text])
            cells = [""] * len(cells)
    return table(rows, numbers=False)
