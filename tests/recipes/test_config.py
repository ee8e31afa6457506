from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from fastvar.recipes.config import load_config, parse_layout_config
from fastvar.recipes.files import list_recipes
from fastvar.runs.run_identity import get_default_run_directory
from fastvar.utils.errors import UserError


@pytest.mark.parametrize("name", list_recipes())
def test_recipe_round_trips_through_yaml(name, tmp_path):
    config = load_config(name)
    (tmp_path / "resolved.yaml").write_text(yaml.safe_dump(config.to_plain()))
    assert load_config(tmp_path / "resolved.yaml") == config


def test_htsnet_combines_the_two_published_streams():
    rgb, flow = load_config("htsnet").streams.values()
    assert (rgb, flow) == (load_config("mcn").streams["rgb"], load_config("flow").streams["flow"])
    assert (rgb.data.segments, rgb.train.epochs, rgb.train.clip_norm, rgb.data.test_views) == (16, 50, 50, 1)
    assert (flow.data.segments, flow.train.epochs, flow.train.clip_norm, flow.data.test_views) == (3, 300, 20, 10)


def test_stream_override_takes_precedence_in_any_order():
    rgb, flow = load_config(
        "htsnet", ["flow.train.epochs=7", "train.epochs=3", "model.backbone=resnet18"]
    ).streams.values()
    assert (rgb.train.epochs, flow.train.epochs) == (3, 7)
    assert rgb.model.backbone == flow.model.backbone == "resnet18"


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("model.pretrained=false", False),
        ("model.pretrained=True", True),
        ("model.pretrained=my runs/a=1: #2", "my runs/a=1: #2"),
        ("train.lr=1e-4", 1e-4),
        ("data.resize=[320, 240]", (320, 240)),
        ("data.resize=320,240", (320, 240)),
        ("data.scales=[]", ()),
        ("data.test_views=10", 10),
        ("data.holdout=0", 0.0),
    ],
)
def test_values_are_converted_to_the_field_type(setting, expected):
    section, key = setting.partition("=")[0].split(".")
    value = getattr(getattr(load_config("mcn", [setting]).streams["rgb"], section), key)
    assert (value, type(value)) == (expected, type(expected))


@given(st.floats(1e-12, 1e3))
def test_learning_rate_is_parsed_exactly(rate):
    assert load_config("mcn", [f"train.lr={rate}"]).streams["rgb"].train.lr == rate


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.bakbone=x", "did you mean model.backbone?"),
        ("lr=0.1", "did you mean train.lr?"),
        ("data.batch_size=4", "did you mean train.batch_size?"),
        ("rgb.train.epoch=4", "did you mean train.epochs?"),
        ("train.epochs=2.5", "train.epochs must be a whole number"),
        ("train.epochs=0", "train.epochs must be above 0"),
        ("train.lr=nan", "train.lr must be a number"),
        ("train.lr=0,01", "train.lr must be a number"),
        ("data.holdout=1", "data.holdout must be"),
        ("data.crop=512", "data.crop must be"),
        ("data.backend=gpu", "one of auto, dali, cpu"),
        ("data.resize=224", "a list of 2 values"),
        ("flow.train.lr=1", "does not have"),
        ("model.name=flow", "--config flow"),
        ("train.accumulate=17", "cannot exceed"),
        ("my_videos", "use --data"),
    ],
)
def test_load_config_rejects_invalid_overrides(setting, message):
    with pytest.raises(UserError, match=message):
        load_config("mcn", [setting])


def test_streams_cannot_have_different_splits():
    with pytest.raises(UserError, match="share one split"):
        load_config("htsnet", ["rgb.data.holdout=0.3"])


def test_file_with_bom_and_crlf_inherits_from_a_relative_base(tmp_path):
    (tmp_path / "parent.yaml").write_text("base: htsnet\ntrain:\n  lr: 1e-2\nmodel:\n")
    (tmp_path / "child.yaml").write_bytes(b"\xef\xbb\xbfbase: parent.yaml\r\nflow:\r\n  train.epochs: 4\r\n")
    assert load_config(tmp_path / "child.yaml") == load_config("htsnet", ["train.lr=0.01", "flow.train.epochs=4"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  lr: 1\ntrain:\n  epochs: 2\n", r"train is given twice[\s\S]*line 3"),
        ("train:\n\tlr: 1\n", "line 2"),
        ("train:\n  epoch: 1\n", "mine.yaml: unknown setting train.epoch"),
        ("base: mine.yaml", "its own base"),
        ("base: mcnn", "did you mean mcn"),
        ("- 1", "must hold sections"),
        ("seed: !!python/name:print", "not valid YAML"),
    ],
)
def test_load_config_rejects_invalid_files(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "mine.yaml")


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("mcn", ["model.echoes=true"]),
        ("mdf", ["model.dropout=0.1"]),
        ("htsnet", ["flow.model.use_3d=false"]),
        ("default", ["rgb.train.lr=0.1"]),
        ("mcn", ["model.name=probe", "train.epochs=3"]),
        ("demo", ["train.backbone_lr=0.1"]),
        ("mcn", ["fusion.learn=false"]),
    ],
)
def test_override_that_no_stream_uses_is_an_error(recipe, overrides):
    with pytest.raises(UserError, match=f"^{overrides[-1].partition('=')[0]} has no effect"):
        load_config(recipe, overrides)


def test_override_applies_only_to_the_streams_that_use_it():
    settings = load_config("default", ["model.dropout=0.25", "train.lr=0.5"]).to_flat()
    assert (settings["flow.model.dropout"], settings["flow.train.lr"]) == (0.25, 0.5)
    assert not {"rgb.model.dropout", "rgb.train.lr"} & settings.keys()


def load_text(tmp_path, text, *overrides):
    (tmp_path / "mine.yaml").write_text(text)
    return load_config(tmp_path / "mine.yaml", overrides)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("flow: {base: flow}\nrgb: {base: mcn}", ["rgb", "flow"]),
        ("slow: {base: mcn}\nfast: {base: mcn}\nmotion: {base: flow}", ["slow", "fast", "motion"]),
        ("base: htsnet\nframes: {base: mdf}\ndata: {partition: given, test_share: 0.2}", ["rgb", "flow", "frames"]),
        ("only: {model: {name: probe}}", ["only"]),
        ("model: {name: flow}\ndata: {modality: flow}", ["flow"]),
    ],
)
def test_recipe_names_its_streams(tmp_path, text, names):
    config = load_text(tmp_path, text)
    assert list(config.streams) == names
    assert config.fusion.weights == ((1 / len(names),) * len(names) if len(names) > 1 else ())
    rewritten = load_text(tmp_path, yaml.safe_dump(config.to_plain(), sort_keys=False))
    assert rewritten == config and list(rewritten.streams) == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trian: {lr: 1}", r"unknown setting trian.lr; did you mean train.lr\?"),
        ("sed: 1", r"unknown setting sed; did you mean seed\?"),
        ("bsae: mcn", r"did you mean base\?"),
        ("base: htsnet\nflwo: {train: {epochs: 1}}", r"flwo stream, which the base does not have; did you mean flow"),
        ("fused: {base: mcn}", "'fused' cannot name a stream"),
        ("a/b: {base: mcn}", "'a/b' cannot name a stream"),
        ("Slow: {base: mcn}", "'Slow' cannot name a stream"),
        ("rgb: {base: flow}\nother: {base: mcn}", "named rgb has data.modality=flow"),
        ("a: {base: htsnet}", "has no a stream"),
        ("base: light\nextra: {base: mcn}", "fusion.weights must be a list of 3 values, for rgb, flow, extra"),
    ],
)
def test_invalid_stream_or_top_level_key_is_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load_text(tmp_path, text)


def test_default_run_directory_depends_only_on_what_defines_the_run(tmp_path):
    def get_name(recipe, *overrides, **options):
        config = load_config(recipe, overrides)
        return get_default_run_directory(tmp_path, "a", config, tmp_path, 1, "amp", "fused", **options).path.name

    assert get_name("mcn") == get_name("mcn", "train.epochs=7", "data.workers=3", "train.momentum=0.9")
    names = [get_name("mcn"), get_name("mdf"), get_name("mcn", "seed=1"), get_name("mcn", "train.lr=0.5")]
    assert len({*names, get_name("mcn", "train.epochs=7", include_epochs=True)}) == 5


def test_experiment_directory_is_that_of_release_0_3_0(tmp_path):
    config, data = load_config("htsnet", ["model.backbone=resnet18"]), Path("/d")
    run = get_default_run_directory(tmp_path, "htsnet", config, data, 1, "torch.float32", "fused", include_epochs=True)
    assert run.path.name == "htsnet-split1-seed0-45b8283b0c"


def test_column_settings_survive_a_recipe_file(tmp_path):
    config = load_config("mcn", ["data.columns.label=Type of action", "data.columns.path=2", "data.root=videos"])
    assert (config.data.columns.label, config.data.columns.path) == ("Type of action", "2")
    assert config.data.root == str(Path.cwd() / "videos")
    (tmp_path / "saved.yaml").write_text(yaml.safe_dump(config.to_plain()))
    assert load_config(tmp_path / "saved.yaml") == config
    changed = parse_layout_config(["data.columns.path=file"], config.data)
    assert (changed.columns.label, changed.columns.path) == ("Type of action", "file")
    with pytest.raises(UserError, match=r"data\.crop does not apply"):
        parse_layout_config(["data.crop=8"])
