"""`refgen extract`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from refgen.cli import options

SUMMARY = "cache a backbone's features for a data set"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--backbone", metavar="NAME", help=f"{options.BACKBONE} (default: resnet152.tv_in1k)")
    options.add_images(parser, skip=False)
    options.add_weights(parser)
    parser.add_argument("--name", help="what to call these features (default: the backbone's name)")
    parser.add_argument(
        "--all-objects", action="store_true", help="the unreferred objects too, and not only once a run needs them"
    )
    options.add_device(parser)


def run(arguments: Namespace) -> None:
    from refgen.data.dataset import Dataset
    from refgen.features.backbones import DEFAULT_BACKBONE
    from refgen.features.extract import extract

    cache = extract(
        Dataset.open(arguments.data),
        arguments.backbone or DEFAULT_BACKBONE,
        images=arguments.images,
        weights=arguments.weights,
        name=arguments.name,
        device=arguments.device,
        all_objects=arguments.all_objects,
    )
    (regions, width), images = cache.block("regions").values.shape, len(cache.block("images").values)
    print(f"{cache.path} holds {regions:,} regions and {images:,} images, each {width:,} wide.")
