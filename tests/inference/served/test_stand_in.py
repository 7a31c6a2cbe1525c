"""`describe` and `evaluate` with a served model, against a stand-in that misbehaves."""

import json
import math
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest
from PIL import ExifTags, Image

import refgen
from refgen.data.prepare import prepare
from support import snapshot
from support.chat_server import Response, chat_server, failed, said, where
from support.workspace import rows_of

pytest.importorskip("openai", reason="needs refgen[served]")
pytestmark = pytest.mark.system  # Importing the client alone takes a second.

KEY = "sk-stand-in-0123456789"
BOXES = [(f"{photo}.png", 5.5 + 20 * place + photo, 10.5 + photo) for photo in range(4) for place in range(3)]
EXPECTED = [f"Box at {int(x * 99 / 100)} {int(y * 79 / 80)}" for _, x, y in BOXES]
ONE_BOX = ["describe", "openai:m", "0.png", "--box", 10.5, 20.5, 30, 40]
BULK = ["describe", "openai:m", "boxes.csv", "--out", "said.jsonl"]
EVALUATE = ["evaluate", "openai:m", "--data", "data", "--no-meteor"]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    for photo in range(4):
        Image.new("RGB", (100, 80), (0, 60 * photo, 90)).save(f"{photo}.png")
    lines = ["id,image,x,y,w,h,expression,split"]
    for row, (name, x, y) in enumerate(BOXES):
        lines.append(f"{row},{name},{x},{y},15,30,{EXPECTED[row]},{'val' if row < 6 else 'testA'}")
    Path("boxes.csv").write_text("\n".join(lines))


@pytest.fixture
def server():
    with chat_server() as server:
        yield server


@pytest.fixture
def dataset(tmp_path):
    return prepare(["boxes.csv"], tmp_path / "data", images=tmp_path)


def lines_of(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def written():
    return [row["expression"] for row in lines_of("said.jsonl")]


def test_one_photo_is_sent_upright_with_its_box_and_without_its_metadata(cli, server):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = 6
    tags[ExifTags.Base.Artist] = "private"
    Image.new("RGB", (80, 100)).save("0.png", exif=tags)
    result = cli.json(*ONE_BOX, "--base-url", server.url, "--prompt", "What is at {box}?")
    assert result["boxes"][0]["expressions"] == [{"text": "Box at 10 20", "probability": None}]
    (asked,) = server.asked
    assert (asked.picture.size, asked.picture.info, asked.corners) == ((100, 80), {}, (10, 20, 40, 59))
    assert asked.body["messages"][0]["content"][1]["text"] == "What is at [10, 26, 40, 76]?"
    assert (asked.body["model"], asked.body["temperature"]) == ("m", 0)
    assert "Box at 10 20" in cli(*ONE_BOX, "--base-url", server.url).out


def test_python_loads_a_served_model_and_a_large_photo_is_shrunk(server):
    speaker = refgen.load("openai:m", base_url=server.url)
    ((first,), (second,)) = speaker.describe(Image.new("RGB", (2048, 1024)), [[201, 101, 500, 500], [0, 0, 90, 90]])
    assert (first.text, second.text) == ("Box at 100 50", "Box at 0 0")
    assert math.isnan(first.probability)


def test_replies_out_of_order_429s_and_time_outs_shift_no_text(cli, server):
    tries = Counter()
    overtaken = threading.Event()

    def respond(asked):
        row = EXPECTED.index("Box at {} {}".format(*asked.corners))
        tries[row] += 1
        if row == 0:  # It is answered only once the last has been asked, so several are under way at once.
            overtaken.wait()
        if row == 11:
            overtaken.set()
        if row == 4 and tries[row] == 1:
            server.closing.wait()
        return failed(429 if row % 2 else 503) if row in (1, 2, 3) and tries[row] < 3 else where(asked)

    server.respond = respond
    cli(*BULK, "--base-url", server.url, "--requests", 4, "--timeout", 2)
    assert written() == EXPECTED
    assert [row["id"] for row in lines_of("said.jsonl")] == [str(row) for row in range(12)]
    assert min(tries[1], tries[2], tries[3]) >= 3 and tries[4] >= 2


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM], ids=lambda stop: stop.name)
def test_a_killed_job_asks_nothing_again_that_was_answered(cli, server, stop):
    stalled = threading.Semaphore(0)

    def respond(asked):
        if "Box at {} {}".format(*asked.corners) not in EXPECTED[:5]:
            stalled.release()
            server.closing.wait()
        return where(asked)

    server.respond = respond
    command = [*BULK, "--base-url", server.url]
    with subprocess.Popen([sys.executable, "-m", "refgen", *command, "--requests", "2"]) as process:
        assert stalled.acquire(timeout=300) and stalled.acquire(timeout=300)
        process.send_signal(stop)
        assert process.wait(timeout=120) != 0
    (journal,) = Path().glob("*.journal")
    assert KEY not in journal.read_text()
    with journal.open("a") as file:
        file.write('\n["0123",{"te')

    server.respond, server.asked = where, []
    assert "Resuming: 5 of 12" in cli(*command).err
    assert (written(), len(server.asked), journal.exists()) == (EXPECTED, 7, False)


@pytest.mark.parametrize(("change", "asked_again"), [("nothing", 7), ("photo", 10), ("prompt", 12)])
def test_a_failed_job_keeps_the_answers_that_still_hold(cli, server, dataset, change, asked_again):
    server.respond = lambda asked: where(asked) if len(server.asked) <= 5 else failed(400)
    command = [*EVALUATE, "--split", "val,testA", "--base-url", server.url, "--requests", 1]
    assert "the same command continues" in cli.refuses(*command)
    assert len(server.asked) == 6

    server.respond, server.asked = where, []
    if change == "photo":
        Image.new("RGB", (100, 80)).save("0.png")
    scores = cli.json(*command, *["--prompt", "Which?"] * (change == "prompt"))
    assert len(server.asked) == asked_again
    assert scores["bleu_1"] == pytest.approx(1) == scores["splits"]["testA"]["bleu_1"]


def test_a_job_does_not_resume_with_another_model_behind_the_same_name(cli, server):
    command = [*BULK, "--base-url", server.url, "--requests", 1]
    server.respond = lambda asked: where(asked) if len(server.asked) <= 5 else failed(400)
    cli.refuses(*command)
    (journal,) = Path().glob("*.journal")

    server.respond = lambda _: said("dog", model="stand-in-2")
    message = cli.refuses(*command)
    assert "stand-in-1" in message and "stand-in-2" in message and journal.name in message
    server.respond = where
    cli(*command)
    assert written() == EXPECTED


def test_answers_from_several_models_are_reported(cli, server):
    server.respond = lambda _: said("dog", model=f"version-{len(server.asked) % 2}")
    assert "come from 2 models" in cli(*BULK, "--base-url", server.url, "--requests", 1).err


def test_faults_are_counted_and_never_scored_as_words(cli, server, dataset):
    responses = [
        said("<think>Box at 5 10. Hm.</think>The St. Bernard. It sleeps."),
        said("I'm sorry, I can't say which box is at 25 10."),
        said(None, refusal="Box at 45 10"),
        failed(400, code="content_filter"),
        said("Box at 26 11. But wait, the", "length"),
        said(" ", reasoning_content="Box at 46 11"),
    ]
    server.respond = lambda _: responses.pop(0)
    result = cli(*EVALUATE, "--base-url", server.url, "--requests", 1, "--out", "val.json", "--json")
    scores = json.loads(result.out)
    counts = {key: scores[key] for key in ("referents", "refused", "cut", "empty", "with_reasoning", "cider")}
    assert counts == {"referents": 6, "refused": 3, "cut": 1, "empty": 1, "with_reasoning": 2, "cider": 0}
    assert "5 of 6 answers give no expression: 3 refused, 1 cut, 1 empty" in result.err
    predictions = json.loads(Path("val.json").read_text())["predictions"]
    assert [row["sent"] for row in predictions] == ["The St. Bernard", *[""] * 5]
    assert [row["fault"] for row in lines_of("val.json.replies.jsonl")] == [None, *["refused"] * 3, "cut", "empty"]
    assert cli.json("score", "val.json", "--data", "data", "--no-meteor").items() <= scores.items()


def test_a_finished_evaluation_is_neither_reused_nor_overwritten(cli, server, dataset):
    first = cli.json(*EVALUATE, "--base-url", server.url)
    server.respond = lambda _: said([{"type": "thinking", "thinking": []}, {"type": "text", "text": "dog"}])
    second = cli.json(*EVALUATE, "--base-url", server.url)
    assert (first["bleu_1"], second["bleu_1"], second["with_reasoning"]) == (pytest.approx(1), pytest.approx(0), 6)
    assert "|decoding:greedy|backbone:openai:m+box|photos:" in first["signature"]
    files = sorted(Path("predictions/data/openai--m").glob("*.json"))
    assert len(files) == 2
    cli("compare", *files, "--data", "data", "--no-meteor")


def test_a_csv_file_has_no_probabilities_and_a_damaged_photo_stops_the_job_before_it_asks(cli, server):
    Path("3.png").write_bytes(Path("3.png").read_bytes()[:60])
    command = [*BULK[:-1], "said.csv", "--base-url", server.url]
    assert "3.png" in cli.refuses(*command) and not server.asked
    cli(*command, "--skip-bad-rows")
    assert [(row["expression"], row["probability"]) for row in rows_of("said.csv")] == [(t, "") for t in EXPECTED[:9]]
    assert "3.png" in Path("said.csv.left_out.txt").read_text()


def test_photos_go_to_no_address_from_the_environment_or_a_redirect(cli, server, monkeypatch):
    with chat_server() as other:
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, other.address)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert "Give --base-url" in cli.refuses(*ONE_BOX)
        cli(*ONE_BOX, "--base-url", server.url)
        server.respond = lambda _: Response({}, 307, (("Location", f"{other.url}/chat/completions"),))
        assert f"redirects to {other.url}" in cli.refuses(*ONE_BOX, "--base-url", server.url)
        assert (len(server.asked), other.asked) == (2, [])


def test_the_key_is_sent_and_never_stored_or_shown(cli, server, dataset, tmp_path, monkeypatch):
    shown = cli(*EVALUATE, "--base-url", server.url) + cli(*BULK, "--base-url", server.url)
    assert server.asked[0].headers["Authorization"] == f"Bearer {KEY}"
    assert not any(KEY.encode() in content for content in snapshot(tmp_path).values())
    server.respond = lambda _: failed(401, f"{KEY} is wrong")
    message = cli.refuses(*ONE_BOX, "--base-url", server.url)
    assert "Set OPENAI_API_KEY" in message and KEY not in f"{shown} {message}"

    monkeypatch.delenv("OPENAI_API_KEY")
    server.respond = where
    cli(*ONE_BOX, "--base-url", server.url)


def test_extra_fields_reach_the_server_and_the_signature(cli, server, dataset):
    scores = cli.json(*EVALUATE, "--base-url", server.url, "--extra-body", '{"temperature": null, "seed": 3}')
    assert "temperature" not in server.asked[0].body and server.asked[0].body["seed"] == 3
    assert "|decoding:sample-body" in scores["signature"]


@pytest.mark.parametrize(
    ("response", "words"),
    [
        (Response(b"<title>Sign in</title>"), "sent no chat completion (<title>Sign in"),
        (Response({"choices": []}), "sent no chat completion"),
        (said("left", "abort"), "broke off"),
        (failed(404), "usually ends in /v1"),
        (failed(429), "Lower --requests"),
    ],
)
def test_a_servers_failure_gets_one_message(cli, server, response, words):
    server.respond = lambda _: response
    assert words in cli.refuses(*ONE_BOX, "--base-url", server.url)


def test_a_server_that_is_down_or_silent_gets_one_message(cli, server, monkeypatch):
    monkeypatch.setattr("refgen.inference.served.client._RETRIES", 0)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        assert "cannot be reached" in cli.refuses(*ONE_BOX, "--base-url", url)
    server.respond = lambda asked: server.closing.wait() and where(asked)
    assert "Raise --timeout" in cli.refuses(*ONE_BOX, "--base-url", server.url, "--timeout", 0.2)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ([*ONE_BOX, "--best", 3], "takes no --best"),
        ([*ONE_BOX, "--beam", 3], "takes no --beam"),
        ([*ONE_BOX, "--requests", 0], "from 1 to"),
        ([*ONE_BOX, "--extra-body", "[]"], "JSON object"),
        ([*ONE_BOX, "--extra-body", '{"n": 2}'], "refgen sets"),
        ([*EVALUATE, "--beam", 3], "takes no"),
        (EVALUATE[:2], "Add --data"),
        (["evaluate", "runs/mle"], "--base-url is for a served model"),
    ],
)
def test_a_flag_without_a_use_is_refused(cli, server, dataset, command, words):
    assert words in cli.refuses(*command, "--base-url", server.url)
    assert not server.asked


def test_an_address_with_a_secret_or_no_scheme_is_refused(cli, server):
    for url in (server.url.replace("//", "//me:secret@"), f"{server.url}?key=secret", server.url[7:]):
        assert "secret" not in cli.refuses(*ONE_BOX, "--base-url", url)
    assert not server.asked


@pytest.fixture
def annotate(server):
    Path("plain.csv").write_text("\n".join(["image,x,y,w,h", *(f"{name},{x},{y},15,30" for name, x, y in BOXES)]))
    models = ["--speaker=openai:m", "--listener=support.annotation.Painter", "--plugins=support.annotation"]
    return ["annotate", "plain.csv", "--out=out", *models, "--detector=none", "--requests=1", "--base-url", server.url]


def test_a_stopped_annotate_does_not_ask_again_about_its_unfinished_batch(cli, server, annotate):
    server.respond = lambda asked: failed(400) if len(server.asked) == 6 else where(asked)
    assert "the same command continues" in cli.refuses(*annotate)
    cli(*annotate)
    assert len(server.asked) == len(BOXES) + 1
    assert len(lines_of("out/expressions.jsonl")) == len(BOXES)
    assert not list(Path("out").rglob("*.journal"))


def test_a_stopped_annotate_refuses_another_model_for_its_next_batch(cli, server, annotate, monkeypatch):
    monkeypatch.setattr("refgen.inference.annotate._PHOTOS_PER_BATCH", 2)
    server.respond = lambda asked: failed(400) if len(server.asked) == 7 else where(asked)
    cli.refuses(*annotate)
    server.respond = lambda _: said("Other words.", model="stand-in-2")
    assert "now answers as 'stand-in-2'" in cli.refuses(*annotate)
    assert len(server.asked) == 8
    server.respond = where
    cli(*annotate)
    assert "other words" not in Path("out/expressions.jsonl").read_text().lower()
