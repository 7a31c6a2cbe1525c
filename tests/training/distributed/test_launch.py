"""The port on which the ranks of one machine meet."""

import errno
import os
import socket
from functools import partial

import pytest
import torch

from refgen.training.distributed.launch import launch, reserved_port
from refgen.training.signals import StopRequests


def is_taken(port):
    with socket.socket() as other_program:
        try:
            other_program.bind(("127.0.0.1", port))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False


def note_the_port(folder):
    (folder / "taken").write_text(str(is_taken(int(os.environ["MASTER_PORT"]))))


def test_the_first_rank_can_listen_on_a_reserved_port():
    with reserved_port() as port:
        assert is_taken(port)
        server = torch.distributed.TCPStore("127.0.0.1", port, is_master=True)
        torch.distributed.TCPStore("127.0.0.1", port).set("rank", "1")
        assert server.get("rank") == b"1"


@pytest.mark.system
def test_the_port_is_kept_while_the_ranks_start(tmp_path):
    launch(partial(note_the_port, tmp_path), devices=1, nodes=1, requests=StopRequests())

    assert (tmp_path / "taken").read_text() == "True"
