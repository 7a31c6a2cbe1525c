"""`transformers serve` gives the text that the same model gives here."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest
import transformers as hf
from PIL import Image

from refgen.speakers.pretrained.subwords import Subwords
from refgen.text import normalise
from refgen.training.distributed.launch import reserved_port
from support.vision_language import SIDE, save_tiny

pytest.importorskip("openai", reason="needs refgen[served]")
pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not hf.utils.import_utils.is_serve_available(), reason="needs transformers[serving]"),
]

WORDS = ["User:", "Assistant:", "left", "right", "man", "dog", "red", "small"]
BOXES = [(0, 0, 12, 12), (16, 2, 14, 26), (3, 18, 26, 12), (9, 9, 9, 9)]


@contextmanager
def serving(model):
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", model, "--device=cpu"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with (
        reserved_port() as port,
        subprocess.Popen([*command, "--host=127.0.0.1", f"--port={port}"], env=environment) as process,
    ):
        try:
            while not _listens(port):
                assert process.poll() is None
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_the_served_text_is_the_local_greedy_text(cli, tmp_path):
    model = save_tiny(tmp_path / "model", words=WORDS, seed=10)  # Most random models never end an answer.
    # As a trained model would, this one has one way to end, says no other special token, and says some word.
    hf.AutoTokenizer.from_pretrained(model, eos_token="<end_of_utterance>").save_pretrained(model)
    tokens = Subwords(model, 24)
    rules = {"suppress_tokens": tokens.banned, "begin_suppress_tokens": tokens.ends, "eos_token_id": tokens.ends}
    hf.GenerationConfig(**rules, pad_token_id=0, do_sample=True, temperature=5.0).save_pretrained(model)
    photo = tmp_path / "photo.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (SIDE, SIDE, 3), np.uint8)).save(photo)
    flags = [photo, "--beam", 1, *(word for box in BOXES for word in ("--box", *box))]

    def texts(*arguments):
        return [normalise(row["expressions"][0]["text"]) for row in cli.json("describe", *arguments)["boxes"]]

    local = texts(model, *flags)
    assert all(local) and len(set(local)) > 1
    with serving(model) as url:
        assert texts(f"openai:{model}", *flags, "--base-url", url, "--max-tokens", 24) == local
