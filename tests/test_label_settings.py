"""The settings of label files, through the commands and the Python loader."""

import json

import fastvar
from tests.datasets.layouts.files import write_test_videos
from tests.tiny_runs import make_train_command


def test_table_settings_apply_to_training_evaluation_and_the_loader(tmp_path, run_command):
    rows = [f"{n}.mp4;{'ab'[n % 2]};{'train' if n < 6 else 'test'};2;10" for n in range(8)]
    media, table, run = tmp_path / "media", tmp_path / "table.csv", tmp_path / "run"
    write_test_videos(media, [f"{n}.mp4" for n in range(10)], frames=12)
    table.write_text("\n".join(["Datei;Art;Teil;Von;Bis", *rows]))
    columns = [f"data.columns.{pair}" for pair in ("path=Datei", "label=Art", "split=Teil", "start=Von", "end=Bis")]
    settings = [*columns, "data.time_unit=frames", f"data.root={media}"]
    assert fastvar.loader(table, split="test", overrides=settings, device="cpu").classes == ["a", "b"]
    assert run_command(*make_train_command(table, run, "--epochs", 1, *settings))[0] == 0
    for arguments in ([], ["--data", table]):
        assert json.loads(run_command("evaluate", run, "--json", *arguments)[1])["videos"] == 2

    other = tmp_path / "other.csv"
    other.write_text("clip,kind\n7.mp4,b\n8.mp4,a\n9.mp4,b\n")
    status, _, error = run_command("evaluate", run, "--data", other)
    assert status == 2 and "data.columns.label" in error
    output = run_command("evaluate", run, "--data", other, "--json", "data.columns.label=kind")[1]
    assert json.loads(output)["videos"] == 3
