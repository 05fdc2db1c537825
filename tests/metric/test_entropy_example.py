"""The example that draws entropy against BALD."""

import runpy
from pathlib import Path


def test_example_plots_and_separates_the_three_cases(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "entropy_vs_bald.py"), run_name="__main__")
    steady, jittered, flipping = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[:3])
    assert steady == 0 < jittered < 0.01
    assert flipping == 0.6931
    assert (tmp_path / "entropy_vs_bald.png").read_bytes().startswith(b"\x89PNG")
