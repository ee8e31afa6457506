from types import SimpleNamespace

from fastvar.training import time_estimate


def test_estimate_excludes_the_warm_up_and_is_printed_once(monkeypatch, capsys):
    times = iter([0, 20, 22, 26, 28])  # the first step takes 20 seconds, and each other one 2
    monkeypatch.setattr(time_estimate, "time", SimpleNamespace(monotonic=lambda: next(times)))
    estimator = time_estimate.TimeEstimator("rgb", ["rgb", "flow"], epoch_count=10, batch_count=10)
    times_left = [estimator.estimate_time_left({"steps": step, "train_seconds": 20}) for step in (1, 2, 4, 5)]
    assert [time_left.total_seconds() for time_left in times_left] == [1980, 196, 192, 190]
    assert capsys.readouterr().err == "Time estimate for rgb: 0:03:38; then flow.\n"
