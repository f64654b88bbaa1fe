"""Sums up the records of a run, for the terminal and for the support table in the docs."""

import collections
import re
import textwrap

from tests.opinfo.catalog import is_foreach
from tests.opinfo.draw import DTYPES
from tests.opinfo.judge import VERDICTS
from tests.opinfo.tolerances import LOOSENED

MARKER = "<!-- The rest is written by python -m tests.opinfo --write-table. -->"


def verdicts(records, dtype):
    """Each entry's worst verdict. It is untraceable only if none of its trials can be traced."""
    seen = collections.defaultdict(set)
    for record in records:
        if record["dtype"] == dtype and record["verdict"] in VERDICTS:
            seen[record["op"]].add(record["verdict"])
    return {op: max(found - {"untraceable"} or found, key=VERDICTS.index) for op, found in seen.items()}


def _table(rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def totals(records):
    rows = [["entries", "dtype", "trials", *VERDICTS]]
    for title, foreach in (("op_db", False), ("foreach", True)):
        own = [record for record in records if is_foreach(record["op"]) == foreach and record["verdict"] in VERDICTS]
        for dtype in DTYPES:
            if counts := collections.Counter(verdicts(own, dtype).values()):
                trials = sum(record["dtype"] == dtype for record in own)
                rows.append([title, dtype, trials, *(counts[verdict] for verdict in VERDICTS)])
    return _table(rows)


def describe(record):
    name = f"{record['op']} {record['dtype']} #{record['number']}"
    return f"{record['verdict']}: {name} ({record.get('trial', '')}) {record['detail']}"


def _names(ops):
    """Grouped by namespace, which keeps hundreds of names short."""
    spaces = collections.defaultdict(list)
    for op in sorted(ops):
        space = re.match(r"(nn\.functional\.|special\.|linalg\.|fft\.|masked\.|signal\.windows\.|_foreach_)?", op)[0]
        spaces[space].append(op.removeprefix(space).replace("_", "\\_") if "__" in op else op.removeprefix(space))
    items = [f"- {f'`{space}`: ' if space else ''}{', '.join(names)}" for space, names in sorted(spaces.items())]
    return "\n".join(textwrap.fill(item, 120, subsequent_indent="  ") for item in items)


def _loosened():
    groups = collections.defaultdict(list)
    for key, rule in LOOSENED.items():
        groups[rule].append(f"`{key}`" if isinstance(key, str) else f"`{key[0]}` in {key[1]}")
    rows = [["entries", "comparison", "reason"]]
    for rule, keys in groups.items():
        changes = [f"rtol {rule.rtol}, atol {rule.atol}"] * (rule.rtol is not None)
        changes += ["no values"] * (not rule.values) + ["no strides"] * (not rule.strides)
        changes += [f"{rule.slack} times eager's error"] * (rule.slack != 1)
        changes += ["gradients against the CPU's"] * rule.gradients_from_cpu
        rows.append([", ".join(keys), ", ".join(changes), rule.reason])
    return _table(rows)


def write_table(path, records, setting):
    """Replace what follows the marker in the page."""
    fp32 = verdicts(records, "fp32")
    parts = [MARKER, "## Results", setting, totals(records), "## Loosened comparisons", _loosened()]
    if wrong := [record for record in records if record["verdict"] == "wrong"]:
        rows = [[f"`{r['op']}`", r["dtype"], r["detail"][:120].replace("|", "/")] for r in wrong]
        parts += ["## Wrong trials", _table([["entry", "dtype", "what differs"], *sorted(rows)])]
    for verdict in VERDICTS[:-1]:
        parts += [f"## {verdict.capitalize()}, in fp32", _names(op for op in fp32 if fp32[op] == verdict)]
    introduction = path.read_text().partition(MARKER)[0] if path.exists() else ""
    path.parent.mkdir(exist_ok=True)
    path.write_text(introduction + "\n\n".join(parts) + "\n")
