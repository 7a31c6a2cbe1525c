"""Try a speaker and a listener on your own photos, in a browser."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from refgen.cli import options, served_options
from refgen.cli.commands.describe import add_detector, add_search, chosen_detector, load_describer
from refgen.cli.page_options import add_port, serve_until_stopped


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `refgen demo`."""
    parser.add_argument("run", nargs="?", type=Path, metavar="SPEAKER", help="any that refgen describe takes")
    parser.add_argument("--listener", help="picks the box that a text means; any that refgen locate takes")
    add_port(parser, 7860)
    add_detector(parser)
    add_search(parser)
    parser.add_argument("--prompt", metavar="TEXT", help="what a model that is not a run is asked about the red box")
    options.add_steering(parser)
    options.add_weights(parser)
    options.add_data(parser, "the data set, for a run that says it needs it")
    options.add_plugins(parser)
    options.add_device(parser)
    served_options.add_server(parser)
    parser.set_defaults(best=1, rerank=None)


def run(arguments: Namespace) -> None:
    """Load the models, and serve the page until the user stops it."""
    from refgen.app.demo import Demo
    from refgen.inference.defaults import default_listener
    from refgen.inference.locate import Locator

    options.import_plugins(arguments)
    steering = options.steering(arguments)
    describer = load_describer(arguments)
    describer.detector = chosen_detector(arguments)
    describer.may_guess = False
    listener = Locator(arguments.listener or default_listener(), arguments.device)
    serve_until_stopped(Demo(describer, listener, arguments.beam, steering).page, arguments.port)
