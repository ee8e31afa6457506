"""Formatting that the tables of the benchmark suite and of the GPU report share."""


def format_duration(seconds):
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.2f} s"


def format_table(headings, rows):
    lines = [headings, ["---"] * len(headings), *([cell.replace("|", "/") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def format_environment(environment):
    """Return one sentence with the driver, the CPU and the versions of a `describe_environment` result."""
    versions = ", ".join(f"{name} {version}" for name, version in environment["versions"].items())
    driver = f"Driver {environment['driver']}; " if environment.get("driver") else ""
    return f"{driver}{environment['cpu_count']} cores of {environment['cpu']}; {versions}."
