"""Results as tables."""

import statistics

KERNEL_GROUPS = ("pointwise", "reduction")


def cell(value, spec, width):
    return f"{'-' if value is None else format(value, spec):>{width}}"


def label(name, backend):
    return f"{name:31}{backend[:25]:26}"


def banner(results):
    machine = results.machine
    line = f"{machine['name']}, torch {machine['torch']}, Triton {machine['triton']}"
    shrink = results.settings.get("shrink", 1)
    sizes = ", small sizes" if results.settings.get("small") else f", leading sizes over {shrink}" * (shrink > 1)
    if not results.on_gpu:
        note = "a survey only checks the results" if results.is_survey else "these are times on the CPU"
        return f"{line}{sizes}\nNo GPU: {note}."
    note = "\nA survey: speed-ups are in kernel time. It takes no wall times or first calls." * results.is_survey
    return f"{line}, copy {machine['copy_bytes_per_us'] / 1e6:.2f} TB/s{sizes}{note}"


def speed_figure(results):
    """The time by which backends are compared: a sweep and a survey measure only their kernels."""
    return "gpu_us" if (results.kind == "sweep" or results.is_survey) and results.on_gpu else "wall_us"


def heading():
    times = f"{'wall us':>10}{'gpu us':>10}{'speed-up':>9}{'floor':>6}"
    return f"{label('', '')}{times}{'launches':>9}{'first s':>8}{'peak MB':>8}{'error':>7}"


def reason(row):
    return row["failed"].strip().splitlines()[-1][:100]


def row_lines(results, row, kernels=0):
    """A row, and beneath it up to `kernels` of its slowest kernels."""
    start = label(row["workload"], row["backend"])
    if "failed" in row:
        return f"{start}FAILED {reason(row)}"
    cells = (
        cell(row.get("wall_us"), ".1f", 10),
        cell(row.get("gpu_us"), ".1f", 10),
        cell(results.ratio(row, "eager", speed_figure(results)), ".2f", 9),
        cell(results.floor_share(row), ".0%", 6),
        cell(row.get("launches"), ".0f", 9),
        cell(row.get("first_s"), ".1f", 8),
        cell(row.get("peak_mb"), ".0f", 8),
        cell(row.get("error"), ".0e", 7),
    )
    slowest = row.get("kernels", [])[:kernels]
    details = [f"    {k['us']:10.1f} us {k['launches']:5.0f} x {k['name']}" for k in slowest]
    return "\n".join([start + "".join(cells), *details])


def geometric_mean(values):
    values = [value for value in values if value]
    return statistics.geometric_mean(values) if values else None


def mean_line(results, title, backend, rows):
    passed = [row for row in rows if "failed" not in row]
    shares = [share for row in passed if (share := results.floor_share(row))]

    def against(baseline, figure):
        return cell(geometric_mean(results.ratio(row, baseline, figure) for row in passed), ".2f", 8)

    cells = (
        f"{len(passed)}/{len(rows)}".rjust(7),
        against("eager", "wall_us"),
        against("eager", "gpu_us"),
        against("inductor", "wall_us"),
        against("inductor", "gpu_us"),
        cell(geometric_mean(shares), ".0%", 7),
        cell(min(shares, default=None), ".0%", 7),
        cell(geometric_mean(row.get("first_s") for row in passed), ".1f", 8),
    )
    return label(title, backend) + "".join(cells)


def summary(results):
    """Geometric means for each group and backend, over the rows that passed."""
    sections = {group: [group] for group in results.groups}
    if results.kind == "sweep":
        sections["all"] = results.groups
    elif set(KERNEL_GROUPS) <= set(sections):
        sections[" + ".join(KERNEL_GROUPS)] = KERNEL_GROUPS
    lines = [
        f"{'':64}{'over eager':>16}{'over inductor':>16}{'floor':>14}",
        f"{'Geometric means':57}{'passed':>7}"
        + f"{'wall':>8}{'gpu':>8}" * 2
        + f"{'mean':>7}{'least':>7}{'first s':>8}",
    ]
    for title, groups in sections.items():
        for backend in results.backends:
            if rows := [row for row in results.rows if row["backend"] == backend and row["group"] in groups]:
                lines.append(mean_line(results, title, backend, rows))
    return "\n".join(lines)


def table(results, kernels=0):
    rows = [row_lines(results, row, kernels) for row in results.rows]
    return "\n".join([banner(results), heading(), *rows, "", summary(results)])
