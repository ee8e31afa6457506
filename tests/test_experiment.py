import json

import pytest

from fastvar import cli
from fastvar.datasets.layouts.detection import read_layout
from fastvar.experiments.papers import get_published_top1, identify_dataset, list_experiment_sets
from fastvar.experiments.runner import list_default_splits
from fastvar.experiments.variants import create_variants
from fastvar.recipes.files import list_recipes
from fastvar.runs.run_directory import RunDirectory
from fastvar.training.stream_trainer import StreamTrainer
from tests.tiny_runs import TINY_ARGUMENTS, make_train_command
from tests.videos import write_class_directories

QUICK_ARGUMENTS = (*TINY_ARGUMENTS, "train.epochs=1", "flow.data.test_views=1")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("videos"), videos=8, frames=6, size=(48, 40))


@pytest.fixture(scope="module")
def finished_experiment(data, tmp_path_factory):
    """The directory and the arguments of an experiment that has run."""
    output_directory = tmp_path_factory.mktemp("experiment")
    options = ["--data", str(data), "--out", str(output_directory), "--splits", "1,2", *QUICK_ARGUMENTS]
    with pytest.raises(SystemExit, match="0"):
        cli.main(["experiment", "streams", *options])
    return output_directory, options


@pytest.fixture
def forbid_training(monkeypatch):
    monkeypatch.setattr(StreamTrainer, "fit_stream", lambda _: pytest.fail("a stream was trained"))


@pytest.mark.parametrize("name", list_experiment_sets())
def test_every_set_loads(name):
    assert name not in list_recipes()
    assert [variant.name for variant in create_variants([name], [])] == list_experiment_sets()[name].configs


def test_streams_are_trained_once_and_fused_as_train_would(finished_experiment, data, tmp_path, run_command):
    output_directory, _ = finished_experiment
    assert len(list(output_directory.glob("*/checkpoints/*.safetensors"))) == 4
    rows = json.loads((output_directory / "results-test.json").read_text())["rows"]
    assert [row["name"] for row in rows] == ["mcn", "flow", "htsnet"]
    for row in rows:
        top1 = [RunDirectory(output_directory / run["folder"]).read_summary()["top1"] for run in row["runs"]]
        assert row["top1"]["value"] == pytest.approx(sum(top1) / 2) and row["published"] is None
    assert rows[2]["difference"]["value"] == pytest.approx(rows[2]["top1"]["value"] - rows[0]["top1"]["value"])

    assert run_command(*make_train_command(data, tmp_path, *QUICK_ARGUMENTS, "--split", 2, config="htsnet"))[0] == 0
    fused = RunDirectory(output_directory / rows[2]["runs"][1]["folder"]).read_scores()["fused"]
    expected_logits = RunDirectory(tmp_path).read_scores()["fused"].logits
    # Undoing each run's calibration rounds its float32 logits.
    assert abs(fused.logits - expected_logits).max() <= 1e-6 * abs(expected_logits).max()


def test_finished_runs_are_found_under_any_name(finished_experiment, run_command, forbid_training, tmp_path):
    output_directory, options = finished_experiment
    recipe_path = tmp_path / "a|b <i>=1.yaml"
    recipe_path.write_text("base: htsnet\nfusion: {learn: false}")
    status, table, _ = run_command(
        "experiment", "mcn", recipe_path, *options, "--score", "val", "--published", "ucf101"
    )
    assert status == 0 and table.strip() == (output_directory / "results-val.md").read_text().strip()
    assert table.startswith("Validation") and r"a\|b \<i\>=1.yaml" in table and "90.6" in table


def test_interrupted_experiment_resumes(data, tmp_path, run_command, monkeypatch):
    command = ("experiment", "flow", "--data", data, "--out", tmp_path, "--seeds", "0,1", *QUICK_ARGUMENTS)
    fit, seeds = StreamTrainer.fit_stream, []

    def interrupt_second_fit(trainer):
        seeds.append(trainer.seed)
        if len(seeds) == 2:
            raise KeyboardInterrupt
        return fit(trainer)

    monkeypatch.setattr(StreamTrainer, "fit_stream", interrupt_second_fit)
    assert run_command(*command)[0] == 130
    status, table, _ = run_command(*command)
    assert (status, seeds) == (0, [0, 1, 1]) and "Seed 1" in table


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["frame"], "did you mean frames"),
        (["train.lr=1"], "name a config"),
        (["mcn", "train.lrr=1"], "train.lr"),
        (["frames", "flow.train.lr=1"], "none of these configs"),
        (["mcn", "seed=1"], "--seeds"),
        (["mcn", "--splits", "1-3"], "1,2,3"),
        (["mcn", "--splits", "1,0"], "counted from 1"),
        (["mcn", "--score", "val", "data.holdout=0"], "data.holdout"),
        (["mcn", "--published", "kinetics"], "UCF101"),
        (["mcn", "--out", __file__], "must be a directory"),
    ],
)
def test_experiment_rejects_invalid_arguments_before_training(
    data, tmp_path, run_command, forbid_training, arguments, message
):
    status, _, errors = run_command("experiment", "--data", data, "--out", tmp_path / "out", *arguments)
    assert status == 2 and message in errors
    assert not (tmp_path / "out").exists()


def test_published_top1_lists_its_splits():
    assert get_published_top1("UCF101", "htsnet", [1, 2, 3]) == {"top1": pytest.approx(0.9527), "splits": [1, 2, 3]}
    assert get_published_top1("UCF101", "mcn-n4", [2, 3]) == {"top1": pytest.approx(0.8971), "splits": [1]}
    assert get_published_top1("UCF101", "mdf", [1]) is None


def test_official_data_sets_are_identified(real_data, data):
    ucf101 = [line.split()[1] for line in next(real_data.glob("splits/**/classInd.txt")).read_text().splitlines()]
    hmdb51 = [path.name.removesuffix("_test_split1.txt") for path in real_data.glob("splits/**/*_test_split1.txt")]
    subset = read_layout(real_data / "ucf10", 1).classes
    assert [identify_dataset(classes) for classes in (ucf101, hmdb51, subset)] == ["UCF101", "HMDB51", None]
    assert (list_default_splits(real_data / "ucf10"), list_default_splits(data)) == ([1, 2, 3], [1])
