"""Format each command's report as lines of text. With `--json`, a report is printed as it is."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from archiver.cli.terminal import Line, Span, aligned, glyphs
from archiver.errors import printable
from archiver.foreign.notes import counted
from archiver.pickling.profiles.catalog import share
from archiver.tree.outline import format_size

Report = dict[str, Any]

_MOST_COLUMNS = 12
_MOST_PLACES = 20
_CELL_WIDTH = 32
_LINE_WIDTH = 1000
_BAR_WIDTH = 40
_VALIDITY = {
    True: "",
    False: "  INVALID: this key did not sign this content",
    None: "  not checked: install object-archiver[signing]",
}


def _place(place: str) -> str:
    return place.removesuffix(": ") or "the object"


def _what(entry: Report) -> list[Span]:
    """Describe a value in a few words, without its size."""
    text, kind = entry.get("text"), printable(entry["type"])
    if text is not None and not entry.get("length", 1) and entry["type"] not in ("str", "bytes"):
        return [(kind, "cyan"), " (empty)"]
    if text is not None:
        shown = printable(text, 60)
        length = entry.get("length", 0) if shown != text else 0
        return [(shown, "green"), (f" ({length:,} long)" if length else "", "dim")]
    words: list[Span] = [(kind, "cyan")]
    if "dtype" in entry:
        words += [" ", (printable(entry["dtype"], 40), "magenta")]
    if "shape" in entry and "dims" in entry:
        sizes = (f"{dim}: {size}" for dim, size in zip(entry["dims"], entry["shape"]))
        words.append(printable(f" [{', '.join(sizes)}]"))
    elif "shape" in entry:
        words.append(printable(f" {list(entry['shape'])}"))
    elif "length" in entry:
        words.append(f" ({counted(entry['length'], 'item')})")
    if "files" in entry:
        words.append(f" ({counted(entry['files'], 'file')})")
    if "target" in entry:
        words.append(f" to {printable(entry['target'], 100)}")
    if entry.get("executable"):
        words.append(" (executable)")
    if "partitions" in entry:
        words.append(f" in {counted(entry['partitions'], 'partition')}")
    if "layout" in entry:
        words.append(f" {printable(entry['layout'], 20)}")
    if shard := entry.get("shard"):
        held = " and ".join(printable(list(shape)) for shape in shard["shapes"])
        words.append((f"  shard of {_rank(shard)}{f': {held}' if held else ''}", "red"))
    return words


def _rank(shard: Report) -> str:
    return "one rank" if shard["rank"] is None else f"rank {shard['rank']} of {shard['world_size']}"


def _shards(report: Report) -> list[str]:
    return [
        f"only the shard of {_rank(each)}, in {counted(each['tensors'], 'tensor')}"
        for each in report.get("shards", ())
    ]


def _size(entry: Report) -> list[Span]:
    return [(format_size(entry["nbytes"]), "yellow")] if "nbytes" in entry else []


def listing(report: Report) -> list[Line]:
    rows: list[list[Line]] = []
    for number, root in enumerate(report["dumps"]):
        place = root["place"] or ("dump 0" if len(report["dumps"]) > 1 and not number else "")
        rows += _branch(root, [(_place(place), "bold"), "  "] if place else [], "")
    lines = aligned([[size, tree] for tree, size in rows], right=[0])
    return [*lines, *([(f"This holds {text}.", "red")] for text in _shards(report))]


def checkpoints(report: Report) -> list[Line]:
    names = list(dict.fromkeys(name for step in report["steps"] for name in step["metrics"]))
    head = ["step", "saved (UTC)", "size", *(printable(name, 30) for name in names)]
    rows: list[list[Line]] = [[[(text, "bold")] for text in head]]
    for step in report["steps"]:
        saved = step["created"][:19].replace("T", " ") if "created" in step else "unreadable"
        scores = [f"{step['metrics'][n]:.6g}" if n in step["metrics"] else "" for n in names]
        mark: Line = [("latest", "green")] if step["latest"] else []
        rows.append([[str(step["step"])], [saved], _size(step), *([s] for s in scores), mark])
    lines = aligned(rows, right=[0, *range(2, len(head))])
    if any("locked" in step for step in report["steps"]):
        lines.append([("To see encrypted metrics, pass a recipient's --decrypt-with.", "yellow")])
    return [*lines, *([(f"The latest step holds {text}.", "red")] for text in _shards(report))]


def _branch(entry: Report, label: list[Span], indent: str) -> Iterator[list[Line]]:
    same = f"  same as {_place(entry['same_as'])}" if "same_as" in entry else ""
    yield [[*label, *_what(entry), (same, "dim")], [] if same else _size(entry)]
    members, omitted = entry.get("members", []), entry.get("omitted", 0)
    columns = entry.get("columns", [])
    names = [m["key"] if "key" in m else f".{m['attribute']}" for m in members]
    names = [printable(name, 100) or "''" for name in names + [c["name"] for c in columns]]
    pad = max((len(name) for name in names if len(name) <= 48), default=0)
    for number, (name, member) in enumerate(zip(names, members + columns), 1):
        is_last = number == len(names) and not omitted
        twig = glyphs("└─ ", "`- ") if is_last else glyphs("├─ ", "|- ")
        start: list[Span] = [(indent + twig, "dim"), (name.ljust(pad), "bold"), "  "]
        yield from _branch(member, start, indent + ("   " if is_last else glyphs("│  ", "|  ")))
    if omitted and names:
        yield [[(f"{indent}{glyphs('└─ …', '`- ...')} {omitted:,} more", "dim")], []]


def facts(report: Report) -> list[Line]:
    rows: list[list[Line]] = []

    def add(label: str, *texts: str, style: str = "") -> None:
        for number, text in enumerate(texts):
            rows.append([[("" if number else label, "bold")], [(text, style)]])

    add("path", report["path"])
    if "container" in report:
        add("format", f"archiver {report['format']}, {report['container']}")
        add("created", str(report["created"]))
        add("writer", ", ".join(f"{name} {version}" for name, version in report["writer"].items()))
        packed = f", with {', '.join(report['compression'])}" if report.get("compression") else ""
        size = f"{format_size(report['stored_nbytes'])} stored{packed}"
        if "locked" not in report:
            size = (
                f"{format_size(report['nbytes'])} in {counted(report['stores'], 'store')}; {size}"
            )
        add("size", size)
        add("digests", report["digests"])
        signers = [each["fingerprint"] + _VALIDITY[each["valid"]] for each in report["signers"]]
        add("signers", *signers or ["none"])
        add("encrypted", *(f"to {printable(name, 80)}" for name in report["recipients"]))
        if "locked" in report:
            add("content", "hidden: pass --decrypt-with to see it", style="yellow")
            return aligned(rows)
        entries = report["metadata"].items()
        texts = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in entries]
        add("metadata", *[printable(text, 400) for text in texts] or ["none"])
    else:
        add("format", report["format"])
        add("size", format_size(report["nbytes"]))
    if report["dumps"] != 1:
        add("dumps", str(report["dumps"]))
    add("shards", *_shards(report), style="red")
    if report["needs_full_trust"]:
        add("trust", "everything: it holds code, and loading it runs that code", style="red")
        add("names", *report["untrusted"], style="yellow")
    elif report["untrusted"]:
        add("trust", *report["untrusted"], style="yellow")
        hints = [
            f"--trust-profile {name} covers {share(covered, report['untrusted'])} of these names"
            for name, covered in report["profiles"].items()
        ]
        add("profile", *hints, style="green")
    else:
        add("trust", "none needed: it loads as data, and runs no code", style="green")
    add("code", *(line for code in report["code"] for line in _code(code)))
    return aligned(rows)


def _code(code: Report) -> Iterator[str]:
    yield f"{code['kind']} {code['name']}"
    for each in code["globals"]:
        yield f"  captures {each['name']} ({each['type']})"
    if code["closure"]:
        yield f"  closes over {', '.join(code['closure'])}"


def _number(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def summary(report: Report) -> Iterator[Line]:
    if "members" in report:
        yield from listing({"dumps": [report]})
    elif "lines" in report:
        yield from ([printable(line.expandtabs(), _LINE_WIDTH)] for line in report["lines"])
        if not report["whole"]:
            yield [(f"{glyphs('…', '...')} of {format_size(report['nbytes'])}", "dim")]
    elif "repr" in report:
        yield from ([line] for line in report["repr"].split("\n"))
    elif "value" in report:
        yield from ([line] for line in str(report["value"]).split("\n"))
    else:
        yield [*_what(report), "  " if "nbytes" in report else "", *_size(report)]
        yield from _table(report) if "rows" in report else _statistics(report)


def _cell(value: Any) -> Line:
    if value is None:
        return [("null", "dim")]
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)
    return [printable(text, _CELL_WIDTH)]


def _table(report: Report) -> Iterator[Line]:
    header, rows = report["header"][:_MOST_COLUMNS], report["rows"]
    cells = [[_cell(value) for value in row[:_MOST_COLUMNS]] for row in rows]
    numeric = [n for n in range(len(header)) if any(type(row[n]) in (int, float) for row in rows)]
    names: list[Line] = [[(printable(name, _CELL_WIDTH), "bold")] for name in header]
    yield from aligned([names, *cells], right=numeric, widest=4 * _CELL_WIDTH)
    counts = (report.get("shape") or [0])[0] - len(rows), len(report["header"]) - len(header)
    more = [counted(n, f"more {noun}") for n, noun in zip(counts, ("row", "column")) if n > 0]
    if more:
        yield [(f"{glyphs('…', '...')} {' and '.join(more)}", "dim")]


def _statistics(report: Report) -> Iterator[Line]:
    texts: dict[str, str] = {
        name: _number(report[name]) for name in ("min", "max", "mean") if name in report
    }
    if "nan" in report:
        texts["NaN"] = f"{report['nan']:,}"
    if report.get("infinite"):
        texts["infinite"] = f"{report['infinite']:,}"
    if "first" in report:
        texts["first"] = "  ".join(
            printable(_number(item), _CELL_WIDTH) for item in report["first"]
        )
    yield from aligned([[[(name, "bold")], [text]] for name, text in texts.items()])
    bins, rows = report.get("histogram", []), list[list[Line]]()
    for each in bins:
        length = -(-each["count"] * _BAR_WIDTH // max(other["count"] for other in bins))
        low, high = (
            f"{v:.4g}" if isinstance(v, float) else str(v) for v in (each["from"], each["to"])
        )
        span: list[Line] = (
            [[low], [], []] if each["from"] == each["to"] else [[low], [("to", "dim")], [high]]
        )
        rows.append([*span, [f"{each['count']:,}"], [(glyphs("█", "#") * length, "blue")]])
    if rows:
        yield []
        yield from aligned(rows, right=[0, 2, 3])


def _some(
    title: str, style: str, texts: list[str], most: int | None = _MOST_PLACES
) -> Iterator[Line]:
    if texts:
        yield [(title, style)]
        yield from ([f"  {text}"] for text in texts[:most])
    if most and len(texts) > most:
        yield [(f"  and {len(texts) - most:,} more, which --json lists", "dim")]


def damage(report: Report) -> Iterator[Line]:
    if report["ok"]:
        checked = f"{counted(report['chunks'], 'chunk')}, {format_size(report['nbytes'])}"
        if "files" in report:
            checked = f"{counted(report['files'], 'file')}, {checked}"
        yield [("ok", "green"), f"  {report['path']}: no damage found ({checked})"]
        if "signer" in report:
            yield [f"    signed by {report['signer']}"]
        return
    if report.get("signer", "") is None:
        yield [("refused", "bold red"), f"  {report['path']}: {report['faults'][0]}"]
        return
    yield [("damaged", "bold red"), f"  {report['path']}"]
    yield from _some("Faults:", "bold", report["faults"])
    if "locked" in report:
        yield ["It is encrypted. To see which values are lost, pass --decrypt-with."]
        return
    yield from _some("Lost:", "bold red", [_place(place) for place in report["damaged"]], None)
    yield from _some(
        "Intact, and can still be loaded:", "bold green", [*map(_place, report["intact"])]
    )
    if not report["intact"]:
        yield ["No part of it can be loaded."]


_SIGNS = {"added": ("+", "green"), "removed": ("-", "red"), "changed": ("~", "yellow")}


def changes(report: Report) -> Iterator[Line]:
    found = report["changes"]
    yield from aligned(
        [[[_SIGNS[each["change"]], " ", _place(each["place"])], _change(each)] for each in found]
    )
    counts = Counter(each["change"] for each in found)
    yield [
        ", ".join(f"{counts[kind]:,} {kind}" for kind in _SIGNS if counts[kind]) or "no differences"
    ]


def _change(change: Report) -> Line:
    if change["change"] != "changed":
        return _what(change.get("old") or change["new"])
    old, new = change["old"], change["new"]
    if "differing" in change:
        text = f"{change['differing']:,} of {counted(change['items'], 'item')} changed"
        if change["largest_difference"] is not None:
            text += f", by at most {_number(change['largest_difference'])}"
        return [
            text + (f"; {change['nan_changes']:,} to or from NaN" if change["nan_changes"] else "")
        ]
    if "requires_grad" in change:
        return [f"requires_grad is now {change['requires_grad']}"]
    if "executable" in change:
        return ["now executable" if change["executable"] else "no longer executable"]
    if "columns" in change:
        return [f"changed columns: {printable(', '.join(change['columns']))}"]
    before, after = (
        [f"{c['name']} ({c['type']})" for c in side.get("columns", ())] for side in (old, new)
    )
    moves = [f"-{c}" for c in before if c not in after] + [
        f"+{c}" for c in after if c not in before
    ]
    detail = f": {printable(', '.join(moves))}" if moves and before and after else ""
    if _what(old) == _what(new):
        return [*_what(old), detail or ": its content changed"]
    return [*_what(old), glyphs(" → ", " -> "), *_what(new), detail]


def _age(seconds: float) -> str:
    for unit, noun in ((86400, "day"), (3600, "hour"), (60, "minute")):
        if seconds >= unit:
            return counted(int(seconds // unit), noun)
    return counted(max(int(seconds), 0), "second")


def garbage(report: Report) -> Iterator[Line]:
    verb = "would remove" if report["dry_run"] else "removed"
    reasons = {"recent": "kept: too recent", "locked": "kept: still being written"}
    rows: list[list[Line]] = []
    for each in report["leftovers"]:
        action = (reasons[each["kept_because"]], "dim") if each["kept_because"] else (verb, "red")
        size = "upload" if each["nbytes"] is None else format_size(each["nbytes"])
        rows.append([[action], [size], [f"{_age(each['age_seconds'])} old"], [each["url"]]])
    yield from aligned(rows, right=[1, 2])
    gone = [each["nbytes"] or 0 for each in report["leftovers"] if not each["kept_because"]]
    total = f", {format_size(sum(gone))}" if sum(gone) else ""
    yield [f"{verb} {counted(len(gone), 'leftover')}{total}" if gone else "nothing to remove"]
