import pytest

from refgen.data.records import Referent
from refgen.metrics.meteor import MeteorProcess
from refgen.metrics.scores import Scorer
from support import needs_java

REFERENTS = [Referent(1, 1, 1, "val", ("left man",)), Referent(2, 2, 1, "val", ("right dog",))]


@needs_java
def test_separators_and_empty_text_leave_the_others_aligned(meteor):
    clean = [("left man", ["man on left"]), ("a b", ["a dog b"]), ("", ["cup"]), ("red car", ["the red car"])]
    messy = [clean[0], ("a\n|||b", ["a ||| dog\nb"]), *clean[2:]]
    scores = meteor.score(messy)[1]
    assert scores == [meteor.score([pair])[1][0] for pair in clean]
    assert scores[2] == 0 < scores[3]


@pytest.mark.parametrize(
    ("script", "notice"),
    [
        (None, "no `java` on the PATH"),
        ("echo 'no heap' >&2; exit 1", "Java stopped (no heap)"),
        ("while read line; do :; done", "no answer in 0.5 s"),
        ("while read line; do echo 0,25; echo 0,25; echo 0,25; done", "no number"),
    ],
)
def test_a_broken_java_gives_one_notice_and_no_number(tmp_path, monkeypatch, caplog, script, notice):
    if script:
        (tmp_path / "java").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "java").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with Scorer() as scorer:
        scorer.meteor = MeteorProcess(timeout=0.5 if "answer" in notice else 60)
        for _ in range(2):
            scores = scorer.score(REFERENTS, {1: "left man", 2: "right dog"})
            assert scores["meteor"] is None
            assert scores["rouge_l"] == 1
    assert [notice in record.message for record in caplog.records] == [True]
