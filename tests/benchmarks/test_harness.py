import itertools
import json
import os
import sys
from xml.etree import ElementTree

import pytest

from benchmarks import chart, harness
from benchmarks.harness import OTHER, OURS, Contender
from benchmarks.worker import Case

CASE = """
import os, time
from benchmarks.worker import Case

def build(name, log, parameters=1):
    def step():
        print("chatter that is no reply")
        with open(log, "a") as file:
            print(name, file=file)
    return Case(step, parameters=parameters, notes={"arenas": os.getenv("MALLOC_ARENA_MAX")})
"""


@pytest.fixture
def contender(tmp_path):
    (tmp_path / "logged.py").write_text(CASE)

    def make(name, **arguments):
        arguments |= {"name": name, "log": str(tmp_path / "log")}
        return Contender("logged:build", arguments, {"PYTHONPATH": os.fspath(tmp_path)})

    return make


def test_contenders_take_turns_and_only_peers_get_malloc_settings(contender, tmp_path):
    names = [OURS, OTHER, "peer"]
    results = harness.compare({name: contender(name) for name in names}, rounds=2, seconds=0)
    turns = [name for name, _ in itertools.groupby((tmp_path / "log").read_text().splitlines())]
    assert turns == names * 3
    assert [results[name]["notes"]["arenas"] for name in names] == [None, None, "1"]
    assert len(results[OURS]["round_ms"]) == 2


def test_unequal_parameter_counts_are_refused(contender):
    contenders = {OURS: contender(OURS), "peer": contender("peer", parameters=2)}
    with pytest.raises(ValueError, match="parameter counts differ"):
        harness.compare(contenders, rounds=1, seconds=0)


def test_a_failing_contender_is_named(contender):
    with pytest.raises(RuntimeError, match="peer stopped with status 1"):
        harness.first_step_seconds("peer", contender("peer", unknown=1))


def test_a_case_waits_for_its_last_step():
    steps, waited = itertools.count(), []
    Case(lambda: next(steps), waited.append).seconds_per_step(3)
    assert waited == [2]


def test_the_chart_shows_the_lead_over_the_fastest_peer(tmp_path, monkeypatch):
    times = {OURS: 4.0, OTHER: 5.0, "torch": 12.0, "torch-channels-last": 10.0, "flax": 40.0}
    results = {name: {"step_ms": time} for name, time in times.items()}
    assert harness.lead(results) == ("torch-channels-last", 2.5)
    rows = {"lenet": {"fastest_peer": "torch-channels-last", "results": results}}
    output = {"machine": harness.machine(), "device": "cpu", "rows": rows}
    assert [bar.get_height() for bar in chart.draw([output]).axes[0].patches] == [2.5, 1, 0.25]
    (tmp_path / "float32.json").write_text(json.dumps(output))
    results[OURS]["step_ms"] = 0.5
    (tmp_path / "bf16.json").write_text(json.dumps(output | {"precision": "bf16"}))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["chart", "float32.json", "bf16.json", "chart.svg"])
    chart.main()
    texts = set(ElementTree.parse("chart.svg").getroot().itertext())
    assert {"float32", "2.50x", "bf16", "20.00x", "lenet"} <= texts
    with pytest.raises(ValueError, match="different machines, devices"):
        chart.draw([output, output | {"device": "gpu"}])


def test_rows_are_printed_and_written_with_their_leads(tmp_path, capsys):
    def measure(row, options):
        times = {harness.OURS: 2.0, "slow": 9.0, "quick": 3.0 * options.rounds}
        return harness.judged({name: {"step_ms": ms} for name, ms in times.items()}, 1.2)

    parser = harness.row_parser("example", None, ["first", "second"], seconds=1)
    file = tmp_path / "results.json"
    options = parser.parse_args(["--rows", "second", "--rounds", "1", "--json", str(file)])
    harness.report_rows(options, measure, {"step_ms": "ms"})
    assert "1.50x quick (target 1.2x)" in capsys.readouterr().out
    assert list(json.loads(file.read_text())["rows"]) == ["second"]
