from benchmarks import trees


def test_the_benchmark_runs_at_a_tiny_size(capsys):
    trees.main(["--layers", "3", "--arrays", "4", "--rounds", "1"])
    *_, walks, step = capsys.readouterr().out.splitlines()
    assert len(walks.split()) == 1 + len(trees.WALKS)
    assert step.startswith("A step on 4 arrays")
