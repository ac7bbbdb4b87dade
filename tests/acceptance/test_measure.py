from shardwright.compiler import cli, compile_program


def test_a_measured_machine_gives_a_step_time_and_is_not_overwritten(tmp_path):
    file = tmp_path / "mine.yaml"
    command = ["measure", "--out", str(file), "--device", "cpu"]
    assert cli.main(command) == 0
    config = {"model": {"spec": "gpt", "args": {"layers": 2, "hidden": 32, "heads": 2}}}
    settings = [f"cluster={file}", "parallel.dp=2", "memory.offload.optimizer=cpu"]
    predicted = compile_program(config, [*settings, f"out={tmp_path}/out"]).manifest["predicted"]
    assert predicted["unknown"] == []
    assert 0 < predicted["exposed_communication_seconds"] < predicted["step_seconds"]
    text = file.read_text()
    assert cli.main(command) == 2
    assert file.read_text() == text
