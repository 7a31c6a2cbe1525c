"""Decode and score splits with a run, an export, or a published or served model."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from refgen.cli import options, served_options
from refgen.errors import require
from refgen.inference.defaults import BEAM, BEAM_FOR_LOOKS

if TYPE_CHECKING:
    from refgen.inference.decoders import Decoding
    from refgen.inference.evaluate import Evaluation
    from refgen.metrics.scores import Scorer


def add_arguments(parser: ArgumentParser) -> None:
    """Add the command's arguments."""
    options.add_speaker(parser)
    parser.add_argument("--split", default="val", help="val (default), testA, or several to pool, as testA,testB")
    parser.add_argument("--beam", type=int, metavar="WIDTH", help="beam search, in place of greedy decoding")
    parser.add_argument(
        "--rerank",
        nargs="?",
        const="",
        metavar="LISTENER",
        help=f"choose among the beams (default width: {BEAM}) with the run's own listener, or another",
    )
    parser.add_argument(
        "--looks",
        action="store_true",
        help=f"choose among the beams (default width: {BEAM_FOR_LOOKS}) by what SigLIP sees in the crop",
    )
    parser.add_argument("--sample", action="store_true", help="one random draw")
    parser.add_argument("--mbr", type=int, metavar="N", help="minimum Bayes risk over N random draws")
    parser.add_argument("--reward", help="what --mbr agrees on, such as cider (default) or cider+0.5*bleu")
    parser.add_argument("--temperature", type=float, default=1.0, help="of random draws")
    parser.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest words")
    parser.add_argument(
        "--top-p", type=float, default=1.0, metavar="P", help="draw from the likeliest words that sum to P"
    )
    parser.add_argument("--seed", type=int, help="of random draws (default: 0)")
    options.add_steering(parser)
    options.add_data(parser, "the data set to score on (default: the run's own)")
    options.add_weights(parser)
    parser.add_argument("--out", type=Path, metavar="FILE", help="for the predictions of a model that is not a run")
    options.add_protocol(parser)
    options.add_listener(parser)
    options.add_scores(parser)
    options.add_per_item(parser)
    options.add_plugins(parser)
    options.add_device(parser)
    options.add_output(parser)
    served_options.add_server(parser)


def run(arguments: Namespace) -> None:
    """Evaluate the model, and print its scores."""
    from refgen.data.dataset import Dataset
    from refgen.inference.evaluate import own_dataset
    from refgen.metrics.scores import Scorer
    from refgen.results.per_item import Items, check_items_file, write_items
    from refgen.results.splits import score_splits

    functions = options.score_functions(arguments)
    check_items_file(arguments.per_item)
    protocol = options.protocol(arguments)
    benchmark = None
    if arguments.data or protocol.name:  # What cannot be scored is refused before any decoding.
        benchmark = protocol.on(Dataset.open(arguments.data) if arguments.data else own_dataset(arguments.run))
    with Scorer() as scorer:
        evaluation, parts = _evaluate(arguments, scorer)
        predictions = evaluation.predictions
        is_rescored = benchmark and benchmark.dataset.rewritten
        require(
            predictions.expressions or not (arguments.out or functions or arguments.per_item or is_rescored),
            f"{arguments.run} is a listener, and gives no expressions. "
            "Leave out --out, --score, --per-item and --protocol.",
        )
        if benchmark and is_rescored:  # A run has stored the scores under its data set's own protocol.
            predictions = benchmark.items_of(replace(predictions, matched=True))
            items = Items(benchmark.dataset, predictions.expressions, functions, judge=evaluation.judge)
            signed, splits = score_splits(predictions, items, scorer, arguments.run, meteor=arguments.meteor)
        else:
            items = Items(evaluation.dataset, predictions.expressions, functions, judge=evaluation.judge)
            signed = items.added_to(evaluation.signed, predictions.expressions)
            splits = {part.split: items.added_to(part.signed, part.predictions.expressions) for part in parts}
    if arguments.per_item:
        write_items(arguments.per_item, items.rows())
    options.print_scores(signed, arguments.json, splits)


def _evaluate(arguments: Namespace, scorer: "Scorer") -> "tuple[Evaluation, list[Evaluation]]":
    from refgen.inference.decoders import Decoding
    from refgen.inference.pooled import evaluate_splits

    decoding = _decoding(arguments)
    common = {key: getattr(arguments, key) for key in ("data", "device", "meteor", "listener", "out")}
    if served := served_options.served_model(arguments.run, arguments):
        from refgen.inference.served.evaluating import evaluate_served  # imports openai

        served_options.refuse_local_flags({"flag of a decoder": decoding != Decoding(), "--weights": arguments.weights})
        return evaluate_served(served, arguments.split, scorer, **common)
    return evaluate_splits(
        arguments.run, arguments.split, scorer, decoding, weights=arguments.weights, prompt=arguments.prompt, **common
    )


def _decoding(arguments: Namespace) -> "Decoding":
    from refgen.decoding import Policy
    from refgen.inference.decoders import Decoding

    reranker = None if arguments.rerank is None else Path(arguments.rerank or arguments.run)
    beam = arguments.beam
    if (reranker or arguments.looks) and beam is None and not arguments.sample and arguments.mbr is None:
        beam = BEAM_FOR_LOOKS if arguments.looks else BEAM
    return Decoding(
        beam=beam,
        sample=arguments.sample,
        mbr=arguments.mbr,
        reward=arguments.reward,
        policy=Policy(arguments.temperature, arguments.top_k, arguments.top_p),
        seed=arguments.seed,
        rerank=reranker,
        looks=arguments.looks,
        steering=options.steering(arguments),
    )
