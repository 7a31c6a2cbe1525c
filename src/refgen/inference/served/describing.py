"""Describes boxes with a served model: on photos in memory, or for a file of photos and boxes."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from tqdm import tqdm

from refgen.data.bad_rows import BadRows
from refgen.data.photos import check_photo, read_photo
from refgen.data.readers.queries import read_queries
from refgen.decoding.steering import Steering
from refgen.errors import RefgenError, file_errors, require
from refgen.features.backbones import photo_key
from refgen.files import digest
from refgen.inference.bulk import list_left_out, only_writer_of
from refgen.inference.bulk_output import WRITERS
from refgen.inference.describe import Describer, Expression, Request
from refgen.inference.served.asking import Question, ReplyJournal, ask_all, report_answers, write_replies
from refgen.inference.served.client import Reply
from refgen.inference.served.model import ServedModel

_MODELS = "models.journal"


class ServedDescriber(Describer):
    """A served model, ready to describe new photos. It gives one expression for a box, whose probability is NaN.

    Args:
        model: The server and its model.
        journals: A folder that keeps the replies of each call, so that the same call after a kill asks only the rest.
    """

    def __init__(self, model: ServedModel, journals: Path | None = None) -> None:
        self._served = model
        self._journals = journals
        self._first_replies = ReplyJournal(journals / _MODELS if journals else None)
        """The job's first reply from each model, by the server's name for that model."""
        self._earlier_models = list(self._first_replies.replies)
        self.reranker = None
        self.looks = None
        self.detector = None

    @property
    def categories(self) -> Sequence[str]:
        """No categories, since the model sees no labels."""
        return ()

    @property
    def sees_pixels(self) -> bool:
        """True, since the model is sent the photo."""
        return True

    def rerank_with(self, listener: str | Path) -> None:
        """Refuse, since there is no beam to order."""
        raise RefgenError(f"{self._served.name} gives one expression for a box, so none can be reranked.")

    @property
    def identity(self) -> str:
        """A digest of the server, the model's name and what it is asked."""
        return self._served.identity

    def check_categories(self, categories: Sequence[str] | None) -> None:
        """Take any categories, since the model is not told them."""

    def describe_photos(
        self, requests: Iterable[Request], best: int, beam: int | None, steering: Steering
    ) -> list[list[list[Expression]]]:
        """Give each box one expression, whatever `best` and `beam` are. It is empty if the answer has a fault."""
        require(steering == Steering(), f"{self._served.name} is a served model, whose search cannot be steered.")
        by_photo = []
        for request in requests:
            content = digest(request.image.tobytes(), repr(request.image.size))
            by_photo.append([Question(content, request.image.copy, box) for box in request.boxes])
        questions = [question for photo in by_photo for question in photo]
        answers = [reply.answer for reply in self._ask(questions)]
        report_answers(answers)
        remaining = (Expression(answer.expression, math.nan) for answer in answers)
        return [[[next(remaining)] for _ in photo] for photo in by_photo]

    def _ask(self, questions: Sequence[Question]) -> list[Reply]:
        """Ask what the journal of these questions lacks, and refuse another model than a stopped job began with."""
        if not self._journals:
            return ask_all(self._served, questions, ReplyJournal())
        with file_errors("write", self._journals):
            self._journals.mkdir(parents=True, exist_ok=True)
        name = digest(self.identity, *(question.key for question in questions))
        journal = ReplyJournal(self._journals / f"{name}.journal")
        replies = ask_all(self._served, questions, journal, self._earlier_models)
        for reply in replies:
            if reply.model and reply.model not in self._first_replies.replies:
                self._first_replies.add(reply.model, reply)
        return replies


def describe_served_file(
    model: ServedModel,
    source: Path,
    images: Path,
    out: Path,
    *,
    box_format: str | None = None,
    orientation: str | None = None,
    fields: Sequence[str] = (),
    skip_bad_rows: bool = False,
) -> int:
    """Write the expression of each row, in the rows' order, and return the number of rows.

    The arguments are as for `bulk.describe_file`. Every photo is checked before the first request is sent.
    """
    bad_rows = BadRows(skip_bad_rows, "--skip-bad-rows", "describe")
    queries, photos = read_queries(source, images, box_format, orientation, bad_rows, fields)

    def checked_key(name: str) -> tuple[str, str]:
        check_photo(images / photos[name].file_name)
        return name, photo_key(images, photos[name])

    names = dict.fromkeys(query.entry.file_name for query in queries)
    keys = dict(bad_rows.read_all(tqdm(names, "Reading photos", unit=" photos", delay=5), checked_key))
    queries = [query for query in queries if query.entry.file_name in keys]
    questions = []
    for entry, _ in queries:
        photo = photos[entry.file_name]
        load_image = partial(read_photo, images / photo.file_name, photo.upright)
        questions.append(Question(keys[entry.file_name], load_image, entry.box, entry.size))

    with only_writer_of(out):
        journal = ReplyJournal(out.with_name(f"{out.name}.{model.identity}.journal"))
        replies = ask_all(model, questions, journal)
        answers = [reply.answer for reply in replies]
        require(not out.exists(), f"{out} has appeared meanwhile. Move it away, and run this again to finish.")
        list_left_out(out, bad_rows.left_out)
        write_replies(out, [ids | {"image": entry.file_name, "box": entry.box} for entry, ids in queries], replies)
        results = [(query, [(answer.expression, None)]) for query, answer in zip(queries, answers, strict=True)]
        WRITERS[out.suffix.lower()](out, results)
        journal.delete()
    report_answers(answers)
    return len(results)
