"""`refgen annotate` against a plain loop over the boxes with the same models, and on ten times the photos."""

import random
import shutil
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

import refgen
from benchmarks.setting import Setting
from benchmarks.turns import Remote, peak_gigabytes, ratio, take_turns, timed
from refgen.data.bad_rows import BadRows
from refgen.data.photos import read_photo
from refgen.data.readers.box_sources import BoxReader
from refgen.decoding.steering import Steering
from refgen.inference.annotate import AnnotationJob
from refgen.inference.annotator import Annotator, Choice
from refgen.inference.defaults import default_listener, default_speaker
from refgen.inference.describe import Request, _Target
from refgen.inference.locate import Locator
from refgen.results.columns import table

PHOTOS = 32
_BOXES_PER_PHOTO = 7
"""As in COCO."""
_CATEGORIES = ("person", "car", "chair", "dog", "cup", "book", "bottle", "zebra")


def write_boxes(folder: Path, photos: int) -> Path:
    """Write photos of 640×480 with random boxes of three categories each, and return the file of rows."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    lines = ["image,x,y,w,h,category"]
    for index in range(photos):
        pixels = np.random.default_rng(index).integers(0, 255, (60, 80, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((640, 480)).save(folder / f"{index}.jpg")
        for category in rng.choices(rng.sample(_CATEGORIES, 3), k=_BOXES_PER_PHOTO):
            width, height = rng.randint(30, 300), rng.randint(30, 300)
            x, y = rng.randint(0, 640 - width), rng.randint(0, 480 - height)
            lines.append(f"{index}.jpg,{x},{y},{width},{height},{category}")
    (folder / "boxes.csv").write_text("\n".join(lines))
    return folder / "boxes.csv"


class Annotate:
    """All that the command does once its models are loaded, with the output in every format."""

    def __init__(self, speaker: str, listener: str, device: str) -> None:
        self.choice = Choice()
        self.speaker = refgen.load(speaker, device=device)
        self.listener = Locator(listener, device)
        self.annotator = Annotator(self.speaker, self.listener, None, self.choice)

    def run(self, rows: Path) -> list[str | None]:
        """Return the expression that each box keeps."""
        out = rows.with_name("out")
        shutil.rmtree(out, ignore_errors=True)
        source = BoxReader(BadRows()).read(rows)
        folder = AnnotationJob(self.annotator, source, out, BadRows(), ["refcoco", "odvg", "parquet"]).run()
        return [box.expression if box.kept else None for box in folder.read()]

    def turn(self, rows: Path) -> float:
        return timed(lambda: self.run(rows))

    def peak(self) -> float:
        return peak_gigabytes()


class PlainLoop(Annotate):
    """Decodes and encodes each photo once. Then it asks the speaker and the listener box by box, and writes nothing."""

    def run(self, rows: Path) -> list[str | None]:
        source = BoxReader(BadRows()).read(rows)
        kept = []
        for boxed in source.photos:
            image = read_photo(source.images / boxed.photo.file_name)
            request = Request(image, [box.box for box in boxed.boxes], [box.category for box in boxed.boxes])
            tables = self.speaker._encode(request).tables
            unroll = Steering().on(self.speaker._model.speaker, (), tables)
            for row, category in enumerate(request.categories):
                (beam,) = self.speaker._search([_Target(tables, row)], unroll, self.choice.beam, self.choice.beam)
                is_alone = request.categories.count(category) == 1
                candidates = self.annotator._reword(list(beam.probabilities), category, is_alone)
                kept.append(self._shortest_resolved([text for text, _ in candidates], request, row))
        return kept

    def _shortest_resolved(self, texts: list[str], request: Request, row: int) -> str | None:
        if not texts:
            return None
        probabilities = self.listener.logits(texts, *request).softmax(-1)[:, row].tolist()
        resolved = [
            text for text, value in zip(texts, probabilities, strict=True) if value >= self.choice.min_probability
        ]
        return min(resolved, key=lambda text: len(text.split()), default=None)


def compare(setting: Setting) -> None:
    options = setting.options
    models = (str(options.speaker or default_speaker()), str(options.listener or default_listener()), options.device)
    few, many = (write_boxes(setting.folder / "annotate" / str(count), count) for count in (PHOTOS, 10 * PHOTOS))
    remotes = {"annotate": Remote(Annotate, *models), "plain loop": Remote(PlainLoop, *models)}
    seconds = take_turns(remotes, options.rounds, few)
    ours, plain = (remote("run", few) for remote in remotes.values())
    rows = [["", "photos", "boxes a second", "slow-down", "peak GB"]]
    for name, remote in remotes.items():
        speed = len(ours) / median(seconds[name])
        slow_down = ratio(seconds[name], seconds["annotate"])
        rows.append([name, str(PHOTOS), f"{speed:.1f}", slow_down, f"{remote('peak'):.2f}"])

    tenfold = remotes["annotate"]("turn", many)
    slow_down = f"{tenfold / median(seconds['annotate']):.2f}×"
    peak = remotes["annotate"]("peak")
    rows.append(["annotate", str(10 * PHOTOS), f"{10 * len(ours) / tenfold:.1f}", slow_down, f"{peak:.2f}"])
    print(table(rows))
    same = sum(first == second for first, second in zip(ours, plain, strict=True))
    print(f"Both keep the same words for {same} of {len(ours)} boxes. The loop checks no sides, and allows repeats.")
    for remote in remotes.values():
        remote.close()
