"""Writes what `refgen annotate` kept for a data set's referents as a predictions file, for `refgen table`."""

import argparse
import sys
from pathlib import Path

from refgen.data.dataset import Dataset
from refgen.data.records import Predictions
from refgen.data.writers.predictions import write_predictions
from refgen.errors import RefgenError
from refgen.features.names import LABELS
from refgen.inference.annotation_folder import AnnotationFolder


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kept", description=__doc__)
    parser.add_argument("annotated", type=Path, help="the --out of refgen annotate")
    parser.add_argument("--data", type=Path, required=True, help="the data set that was annotated")
    parser.add_argument("--out", type=Path, required=True, help="the predictions file")
    options = parser.parse_args()
    boxes = AnnotationFolder(options.annotated).boxes
    referents = [
        referent for referent in Dataset.open(options.data).annotations.referents if referent.object_id in boxes
    ]
    kept = {}
    for referent in referents:
        box = boxes[referent.object_id]
        if box.kept and box.expression:
            kept[referent.ref_id] = box.expression
    write_predictions(options.out, Predictions(kept, {"backbone": LABELS}))
    print(f"{len(kept):,} of {len(referents):,} referred objects kept an expression.")


if __name__ == "__main__":
    try:
        main()
    except RefgenError as error:
        sys.exit(f"error: {error}")
