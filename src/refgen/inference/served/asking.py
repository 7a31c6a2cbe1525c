"""Asks a served model about many boxes at once, and keeps each reply as it comes, so that a stopped job resumes."""

import json
import logging
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgspec
from PIL import Image
from tqdm import tqdm

from refgen.data.answers import Answer, Fault
from refgen.data.records import Box, Size
from refgen.errors import RefgenError, file_errors, require
from refgen.features.drawing import draw_box
from refgen.files import digest, read_bytes, write_text
from refgen.inference.served.client import Client, Reply
from refgen.inference.served.model import ServedModel
from refgen.speakers.pretrained.speaker import BOX, RED_BOX_PROMPT

log = logging.getLogger(__name__)

_LONGEST_SIDE = 1024
_LINE_WIDTH = 0.012
"""The red box's line, as a share of the picture's shorter side."""


class Question(NamedTuple):
    """A box to ask about."""

    photo_key: str
    """Identifies the photo's content."""
    load_image: Callable[[], Image.Image]
    box: Box
    size: Size | None = None
    """The size of photo that the box refers to, if that may not be the image's."""

    @property
    def key(self) -> str:
        """Identifies what the model is shown."""
        return digest(self.photo_key, repr((tuple(map(float, self.box)), self.size)))


class ReplyJournal:
    """The replies so far, by their questions' keys. Each is appended at once to the file, if there is one.

    A line that a kill cut short counts as not written.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.replies: dict[str, Reply] = {}
        self._lock = threading.Lock()
        for line in read_bytes(path).splitlines() if path and path.exists() else []:
            try:
                key, reply = msgspec.json.decode(line, type=tuple[str, Reply])
            except (msgspec.DecodeError, UnicodeDecodeError):
                continue
            self.replies[key] = reply

    def add(self, key: str, reply: Reply) -> None:
        """Keep a reply. Any thread may call this."""
        with self._lock:
            if self.path:
                with file_errors("write", self.path), self.path.open("ab") as file:
                    file.write(b"\n" + msgspec.json.encode((key, reply)))  # The break ends a line that was cut short.
            self.replies[key] = reply

    def delete(self) -> None:
        """Delete the file, once the output is written. The next job asks again, as the server's model may change."""
        if self.path:
            self.path.unlink(missing_ok=True)


def ask_all(
    model: ServedModel, questions: Sequence[Question], journal: ReplyJournal, job_models: Sequence[str] = ()
) -> list[Reply]:
    """Return the reply to each question, in their order. No question is asked whose reply `journal` has.

    A reply from another model than the job began with is refused. `job_models` names those of its other journals.
    """
    keys = [question.key for question in questions]
    distinct = dict(zip(keys, questions, strict=True))
    unasked = [question for key, question in distinct.items() if key not in journal.replies]
    answered = len(distinct) - len(unasked)
    if answered:
        log.info("Resuming: %d of %d boxes are answered.", answered, len(distinct))

    earlier_models = sorted({*job_models, *models_of(journal.replies.values())})
    to_start_anew = "give --out a new folder" if job_models else f"delete {journal.path}"
    failures: list[RefgenError] = []

    def ask(question: Question) -> bool:
        if failures:  # Nothing more is sent, and the requests that are under way may finish.
            return False
        try:
            reply = client.ask(*_show(question, model.prompt or RED_BOX_PROMPT))
            require(
                not earlier_models or not reply.model or reply.model in earlier_models,
                f"{model.base_url} now answers as {reply.model!r}, and this job began with {earlier_models}. "
                f"Serve that model again, or {to_start_anew} to start anew.",
            )
            journal.add(question.key, reply)
        except RefgenError as error:
            failures.append(error)
            return False
        return True

    # Unlike an executor, this pool does not keep an interrupted job waiting for a silent server.
    with (
        closing(Client(model)) as client,
        ThreadPool(model.requests) as pool,
        tqdm(desc="Asking", total=len(distinct), initial=answered, unit=" boxes", delay=2) as progress,
    ):
        for is_answered in pool.imap_unordered(ask, unasked):
            progress.update(int(is_answered))
    if failures and journal.path and journal.replies:
        raise RefgenError(f"{failures[0]} The answers so far are kept, and the same command continues.")
    if failures:
        raise failures[0]
    replies = [journal.replies[key] for key in keys]
    if len(models := models_of(replies)) > 1:
        log.warning("The answers come from %d models, as the server names them: %s.", len(models), models)
    return replies


def models_of(replies: Iterable[Reply]) -> list[str]:
    """List the server's names for the models that gave some replies."""
    return sorted({reply.model for reply in replies if reply.model})


def _show(question: Question, prompt: str) -> tuple[Image.Image, str]:
    """Make the picture with the red box, and the words that go with it."""
    image = question.load_image()
    width, height = question.size or image.size
    x, y, box_width, box_height = question.box
    corners = (x / width, y / height, (x + box_width) / width, (y + box_height) / height)
    fractions = [min(max(corner, 0), 1) for corner in corners]

    picture = image.copy()
    picture.info.clear()  # The photo's metadata stays on this machine.
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    sides = 2 * picture.size
    left, top, right, bottom = (int((side - 1) * fraction) for side, fraction in zip(sides, fractions, strict=True))
    line_width = max(1, round(_LINE_WIDTH * min(picture.size)))
    draw_box(picture, (left, top, right - left, bottom - top), "red", line_width)
    return picture, prompt.replace(BOX, str([round(100 * fraction) for fraction in fractions]))


def count_answers(answers: Iterable[Answer]) -> dict[str, int]:
    """Count the answers with each fault, and those `with_reasoning`."""
    counts = dict.fromkeys([*get_args(Fault), "with_reasoning"], 0)
    for answer in answers:
        if answer.fault:
            counts[answer.fault] += 1
        counts["with_reasoning"] += answer.has_reasoning
    return counts


def report_answers(answers: Sequence[Answer]) -> None:
    """Tell the user how many answers have each fault, and how many came with reasoning."""
    counts = count_answers(answers)
    if with_reasoning := counts.pop("with_reasoning"):
        log.info("%d of %d answers came with reasoning, which is left out.", with_reasoning, len(answers))
    if any(counts.values()):
        listed = ", ".join(f"{count} {fault}" for fault, count in counts.items() if count)
        advice = " Raise --max-tokens, or ask for fewer words with --prompt." if counts["cut"] else ""
        log.warning("%d of %d answers give no expression: %s.%s", sum(counts.values()), len(answers), listed, advice)


def write_replies(out: Path, boxes: Sequence[Mapping[str, Any]], replies: Sequence[Reply]) -> None:
    """Write beside the output `out` what the server said of each box. `boxes` has the fields that name each."""
    lines = []
    for box, reply in zip(boxes, replies, strict=True):
        row = {**box, "fault": reply.answer.fault, **msgspec.to_builtins(reply)}
        lines.append(json.dumps(row, ensure_ascii=False) + "\n")
    write_text(out.with_name(f"{out.name}.replies.jsonl"), "".join(lines))
