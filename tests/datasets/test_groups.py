from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastvar.datasets.groups import (
    match_group_pattern,
    merge_groups,
    parse_source_name,
    select_test_groups,
    select_validation_groups,
)


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("v_Archery_g08_c01.avi", "v_Archery_g08"),
        ("v_Archery_g08_c01", "v_Archery_g08"),
        ("v_walk_dog_01_04.mpg", "v_walk_dog_01"),
        ("RATRACE_wave_f_nm_np1_fr_goo_37.avi", "RATRACE_wave"),
        ("-aB_aaaaaaa_000003_000013.mp4", "-aB_aaaaaaa"),
        ("walk_01_02.mp4", ""),
    ],
)
def test_parse_source_name(name, source):
    assert parse_source_name(name) == source


def test_merge_groups_is_transitive():
    assert merge_groups([["d", "c"], ["x"], ["b", "a"], ["e"], ["c", "e", "b"]]) == ["a", "x", "a", "a", "a"]


def make_clips(group_count, labels="ab"):
    return [(label, f"{label}{group}") for label in labels for group in range(group_count) for _ in range(4)]


def test_validation_takes_the_fraction_of_each_class():
    held_out = select_validation_groups(make_clips(25), 0.3, "0")
    assert sorted(group[0] for group in held_out) == ["a"] * 7 + ["b"] * 7
    assert held_out != select_validation_groups(make_clips(25), 0.3, "1")


def test_validation_on_recordings_with_rare_classes_is_near_the_fraction():
    clips = [(label, f"day{day}") for day in range(10) for label in ["walk"] * 9 + [f"rare{day % 5}"]]
    for seed in "01234":
        assert len(select_validation_groups(clips, 0.1, seed)) == 1


@pytest.mark.parametrize("select_groups", [select_test_groups, select_validation_groups])
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from("0123456789"))), st.floats(0.01, 0.99))
def test_every_class_retains_a_training_group_in_any_order(select_groups, clips, fraction):
    held_out = select_groups(clips, fraction, "0")
    assert {label for label, group in clips if group not in held_out} == {label for label, _ in clips}
    assert held_out == select_groups(reversed(clips), fraction, "0")


def test_multi_class_groups_yield_test_samples_for_each_class():
    clips = [(label, str(group)) for group, labels in enumerate(["ab", "ab", "bc", "bc", "b"]) for label in labels]
    held_out = select_test_groups(clips, 0.2, "0")
    assert {label for label, group in clips if group in held_out} == set("abc")


def test_added_groups_rarely_move_a_test_group():
    pairs = [[select_test_groups(make_clips(count), 0.2, str(seed)) for count in (25, 50)] for seed in range(40)]
    small_count, large_count = (sum(len(pair[side]) for pair in pairs) for side in (0, 1))
    assert (small_count / 2000, large_count / 4000) == pytest.approx((0.2, 0.2), abs=0.02)
    assert sum(len(small - large) for small, large in pairs) <= 0.02 * small_count


@pytest.mark.parametrize("seed", range(20))
def test_added_groups_move_no_group_of_the_previous_split(seed):
    test_groups = select_test_groups(make_clips(4), 0.2, str(seed))
    previous = {group: group in test_groups for _, group in make_clips(4)}
    assert select_test_groups(make_clips(11), 0.2, str(seed), previous) & previous.keys() == test_groups


@pytest.mark.parametrize(
    ("pattern", "group"),
    [(r"Session_(\d+)", "007"), (r"Session_\d+", "Session_007"), (r"/(site\w)/", "siteB"), ("Day", "")],
)
def test_match_group_pattern(pattern, group):
    assert match_group_pattern(pattern, Path("/Session_1/siteB/Session_007_A_03.mp4")) == group
