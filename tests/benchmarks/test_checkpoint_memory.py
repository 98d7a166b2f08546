from benchmarks import checkpoint_memory


def test_the_model_that_is_measured_is_really_saved_and_loaded(tmp_path):
    path = tmp_path / "model.safetensors"
    for action in ("save", "load"):  # Each raises unless the model then holds the saved values.
        checkpoint_memory.measure(action, path, arrays=3, array_kib=4)
    assert path.stat().st_size > 3 * 4096
