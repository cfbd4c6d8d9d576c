"""Reads what the demo prints."""

import re

ROW = re.compile(r"^  (\w+(?: \d)?) +on ([AB]) \|([ .#x]+)\| (\D+?)(?: ([\d.]+) s)?$", re.MULTILINE)


def check_demo(output):
    scenes = [ROW.findall(scene) for scene in re.split(r"\n\d\. ", output)[1:]]
    assert [[row[3] for row in scene] for scene in scenes] == [
        ["ran", "skipped", "skipped", "skipped"],
        ["ran", "skipped"],
        ["ran", "ran", "ran", "ran"],
        ["ran"] * 6,
        ["killed after", "ran"],
    ], output
    _, (long_run, _), in_turn, _, crash = scenes
    assert float(long_run[4]) > 3
    for scene in (in_turn, crash):
        columns = [column for row in scene for column, mark in enumerate(row[2]) if mark == "#"]
        assert columns == sorted(set(columns)), output
        assert {row[1] for row in scene} == {"A", "B"}
    assert "They ran as: first, acme 1, zeta 1, acme 2, zeta 2, acme 3\n" in output, output
    assert output.endswith("Runs: 14. No two overlapped on one resource.\n")
