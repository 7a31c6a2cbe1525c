"""One function for each command. Each imports only what it needs: several must run without torch."""

import json
import shlex
from argparse import Namespace

from refgen.data.dataset import Dataset
from refgen.errors import RefgenError
from refgen.metrics.scores import Scorer
from refgen.metrics.signed import SignedScores, score_predictions
from refgen.results.text import counts_table, examples_table, scores_table


def prepare(arguments: Namespace) -> None:
    from refgen.data.prepare import prepare

    dataset = prepare(
        arguments.sources,
        arguments.out,
        images=arguments.images,
        skip_missing_images=arguments.skip_missing_images,
        split_by=arguments.split_by,
    )
    print(counts_table(dataset))


def extract(arguments: Namespace) -> None:
    from refgen.features.backbones import DEFAULT_BACKBONE
    from refgen.features.extract import extract

    cache = extract(
        Dataset.open(arguments.data),
        arguments.backbone or DEFAULT_BACKBONE,
        images=arguments.images,
        weights=arguments.weights,
        name=arguments.name,
        device=arguments.device,
    )
    (regions, width), images = cache.block("regions").values.shape, len(cache.block("images").values)
    print(f"{cache.path} holds {regions:,} regions and {images:,} images, each {width:,} wide.")


def train(arguments: Namespace) -> None:
    from refgen.training.experiment import Experiment, describe_settings
    from refgen.training.fit import train

    if arguments.help:
        print(f"Settings of {arguments.recipe}:\n{describe_settings(arguments.recipe, arguments.settings)}")
        return
    with Scorer() as scorer:
        train(Experiment.from_command(arguments.recipe, arguments.settings), scorer)


def evaluate(arguments: Namespace) -> None:
    from refgen.decoding import Policy
    from refgen.inference.decoders import Decoding
    from refgen.inference.evaluate import evaluate
    from refgen.runs.folder import Run

    policy = Policy(arguments.temperature, arguments.top_k, arguments.top_p)
    decoding = Decoding(arguments.beam, arguments.sample, arguments.mbr, arguments.reward, policy, arguments.seed)
    with Scorer() as scorer:
        evaluation = evaluate(
            Run.open(arguments.run),
            arguments.split,
            scorer,
            decoding,
            data=arguments.data,
            device=arguments.device,
            meteor=arguments.meteor,
        )
    _print_scores(evaluation.signed, arguments.json)


def score(arguments: Namespace) -> None:
    from refgen.data.predictions import read_predictions

    predictions, dataset = read_predictions(arguments.predictions), Dataset.open(arguments.data)
    with Scorer() as scorer:
        signed = score_predictions(predictions, dataset, scorer, arguments.predictions, meteor=arguments.meteor)
    _print_scores(signed, arguments.json)


def pipeline(arguments: Namespace) -> None:
    from refgen.training.pipeline import run_pipeline

    try:
        seed_flags = shlex.split(arguments.seed_args)
    except ValueError as error:
        raise RefgenError(f"--seed-args {arguments.seed_args}: {error}. Check its quotes.") from error
    with Scorer() as scorer:
        results = run_pipeline(
            arguments.recipe,
            arguments.data,
            scorer,
            root=arguments.root,
            split=arguments.split,
            backbone=arguments.backbone,
            images=arguments.images,
            skip_missing_images=arguments.skip_missing_images,
            weights=arguments.weights,
            flags=arguments.settings,
            seed_flags=seed_flags,
        )
    last = results[-1]
    names = [result.run.path.name for result in results]
    if len(set(names)) < len(names):
        names[0] = "seed model"
    named = dict(zip(names, results, strict=True))
    print(f"\n{last.dataset.label}, {last.split}; the runs are in {last.run.path.parent}\n")
    print(scores_table({name: result.signed for name, result in named.items()}), end="\n\n")
    said = {name: result.predictions.expressions for name, result in named.items()}
    print(examples_table(last.dataset.split(last.split), said))


def _print_scores(signed: SignedScores, as_json: bool) -> None:
    print(json.dumps(signed.as_dict()) if as_json else scores_table({"": signed}))
