import os
import re
import runpy
import shlex
import sys
from pathlib import Path
from unittest import mock

from lightning_mcdu import load_result

ROOT = Path(__file__).parents[2]


def run_example(*arguments):
    with mock.patch.dict(os.environ), mock.patch.object(sys, "argv", ["serving.py", *arguments]):
        runpy.run_path(str(ROOT / "examples/serving.py"), run_name="__main__")


def test_the_example_serves_a_checkpoint_and_the_documented_command_scores_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_example()
    printed = capsys.readouterr().out
    digit_novelty, noise_novelty = map(float, re.findall(r"novelty (\S+)", printed))
    coverage, accepted, error = map(float, re.findall(r"(\S+)%", printed.splitlines()[-1]))
    assert digit_novelty < 3 < noise_novelty
    assert 91 < coverage < 99
    assert accepted > 50
    assert error < 3

    command = re.search(r"serving\.py (predict .*?)```", (ROOT / "docs/serving.md").read_text(), re.DOTALL)[1]
    run_example(*shlex.split(command.replace("\\\n", "")))
    (directory,) = Path("lightning_logs/version_0/mcdu/predict").iterdir()
    result = load_result(directory)
    assert len(result) == 297
    assert result.bald.min() > 0
