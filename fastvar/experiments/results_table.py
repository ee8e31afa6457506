"""An experiment's results, as JSON and as a Markdown table."""

import re
from collections.abc import Sequence
from dataclasses import asdict
from statistics import mean
from typing import Any

from fastvar.experiments.papers import get_published_top1, identify_dataset
from fastvar.experiments.runner import Trial
from fastvar.metrics.confidence_intervals import estimate_top1, estimate_top1_difference
from fastvar.metrics.scores import Scores
from fastvar.structures.samples import get_clip_key
from fastvar.utils.console import escape_text


def collect_results(trials: Sequence[Trial], scored_split: str, published: str | None) -> dict[str, Any]:
    """Return the JSON-serializable results of `trials`, with one row per variant.

    Args:
        trials: The finished runs.
        scored_split: "val" or "test".
        published: The data set whose published results are shown. None infers it from the class names.
    """
    by_name: dict[str, list[Trial]] = {}
    for trial in trials:
        by_name.setdefault(trial.variant.name, []).append(trial)
    scores = {
        name: [trial.run.read_model_scores(scored_split) for trial in variant_trials]
        for name, variant_trials in by_name.items()
    }
    summary = trials[0].run.read_summary()
    if scored_split == "test":
        published = published or identify_dataset(summary["classes"])
    splits = list(dict.fromkeys(trial.split for trial in trials))
    rows, baselines = [], dict[str, str]()
    for name, variant_trials in by_name.items():
        variant = variant_trials[0].variant
        baseline = baselines.setdefault(_get_sample_list_key(variant_trials, scored_split), name)
        difference = None
        if baseline != name:
            difference = {"from": baseline, **asdict(estimate_top1_difference(scores[name], scores[baseline]))}
        rows.append(
            {
                "name": name,
                "config": variant.recipe,
                "settings": variant.settings,
                "top1": asdict(estimate_top1(scores[name])),
                "difference": difference,
                "published": get_published_top1(published, variant.recipe, splits) if published else None,
                "runs": [
                    _summarize_run(trial, result) for trial, result in zip(variant_trials, scores[name], strict=True)
                ],
            }
        )
    seeds = list(dict.fromkeys(trial.seed for trial in trials))
    header = {"data": summary["data"], "scored": scored_split, "splits": splits, "seeds": seeds}
    return header | {"published_on": published, "rows": rows}


def _get_sample_list_key(trials: Sequence[Trial], scored_split: str) -> str:
    """Return a key that is equal for variants that are scored on the same clips."""
    return str(
        [
            sorted(str(get_clip_key(sample)) for sample in getattr(trial.run.read_dataset(), scored_split))
            for trial in trials
        ]
    )


def _summarize_run(trial: Trial, scores: Scores) -> dict[str, Any]:
    metrics = {"top1": scores.top1, "loss": scores.loss, "videos": len(scores.samples)}
    return {"split": trial.split, "seed": trial.seed, **metrics, "folder": trial.run.path.name}


def format_markdown(results: dict[str, Any]) -> str:
    """Return the `results` of `collect_results` as a caption and a Markdown table, in percent."""
    rows, splits, seeds = results["rows"], results["splits"], results["seeds"]
    columns = {"Config": [_escape_markdown(row["name"]) for row in rows]}
    for key, values in (("split", splits), ("seed", seeds)):
        for value in values if len(values) > 1 else []:
            means = [mean(run["top1"] for run in row["runs"] if run[key] == value) for row in rows]
            columns[f"{key.title()} {value}"] = [f"{100 * top1:.1f}" for top1 in means]
    columns["Top-1 (95% interval)"] = [_format_estimate(row["top1"], ".1f") for row in rows]
    columns["Difference"] = [_format_difference(row["difference"]) for row in rows]
    columns["Videos"] = [str(row["top1"]["videos"]) for row in rows]
    columns[f"Published, {results['published_on']}"] = [_format_published(row["published"], splits) for row in rows]
    columns = {title: cells for title, cells in columns.items() if any(cells)}

    widths = [max(map(len, (title, *cells))) for title, cells in columns.items()]
    lines = [list(columns), ["-" * width for width in widths], *zip(*columns.values(), strict=True)]
    table = "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
    scored_split = "Test" if results["scored"] == "test" else "Validation"
    scope = f"{_format_enumeration('split', splits)}; {_format_enumeration('seed', seeds)}"
    return f"{scored_split} top-1 in percent on {_escape_markdown(results['data'])} ({scope}).\n\n{table}\n"


def _format_estimate(estimate: dict[str, Any], format_spec: str) -> str:
    value, low, high = (format(100 * fraction, format_spec) for fraction in (estimate["value"], *estimate["interval"]))
    return f"{value} ({low} to {high})"


def _format_difference(difference: dict[str, Any] | None) -> str:
    return f"{_format_estimate(difference, '+z.1f')} from {_escape_markdown(difference['from'])}" if difference else ""


def _format_published(published: dict[str, Any] | None, splits: list[int]) -> str:
    if not published:
        return ""
    note = "" if published["splits"] == splits else f" ({_format_enumeration('split', published['splits'])})"
    return f"{100 * published['top1']:.1f}{note}"


def _format_enumeration(noun: str, values: Sequence[object]) -> str:
    return f"{noun}{'s' * (len(values) > 1)} {', '.join(map(str, values))}"


def _escape_markdown(name: str) -> str:
    """Escape the Markdown and HTML syntax in a user-supplied `name`."""
    return re.sub(r"[\\`*_|<>\[\]&~$]", r"\\\g<0>", escape_text(name))
