#!/usr/bin/env python3
"""Rewrites the tables in docs/performance.md, and its plot, from the JSON reports of `glim bench`.

Each card has a folder of reports, all from one commit:

    build/glim bench --json > docs/figures/h200/default.json
    build/glim bench deep --deterministic --json > docs/figures/h200/deterministic.json
    scripts/figures.py

A folder CARD-earlier holds workloads that the card's latest run did not repeat.
A card's subfolder `race` holds the results of tests/peers/race.py.

A table replaces whatever is between `<!-- figures: NAME -->` and `<!-- end -->` in the page.
"""

import argparse
import json
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

# The released model that a benchmark's architecture stands for: its name, layers and experts.
RELEASED = {
    "Glm5NextForConditionalGeneration": ("Flash", 45, 288),
    "GlmMoeDsaForCausalLM": ("GLM-5.3", 78, 256),
}
PLOTTED_WORKLOAD = "wide-decode"
BREAKDOWN_WORKLOADS = ["deep", "wide-decode", "wide-prefill", "dsa-decode", "dsa-prefill"]
BREAKDOWN_OPERATIONS = ["moe", "experts", "linear", "mlp", "kda", "select", "attend", "mix"]
ASSUMED_ALL_REDUCE_SECONDS = 5e-6


class FiguresError(Exception):
    """The reports cannot make a truthful page."""


@dataclass(frozen=True)
class Result:
    """One workload of a report. `flags` are the options that it ran with, apart from --deterministic."""

    fields: dict[str, Any]
    flags: str
    is_deterministic: bool

    def __getitem__(self, key: str) -> Any:
        return self.fields[key]

    @property
    def label(self) -> str:
        return f"`{self['name']}{self.flags}`"

    @property
    def cached_tokens(self) -> int:
        return int(self.fields.get("cached_tokens", 0))

    @property
    def is_swept(self) -> bool:
        """Whether it is one size of a sweep, whose names have the form PHASE:MODEL@SIZE."""
        return ":" in self["name"]

    @property
    def has_floor(self) -> bool:
        """The floor counts no misses for experts that were offloaded though they fit, so it then says nothing."""
        return bool(self["host_experts"] == 0 or self["missed_bytes"] > 0 or self["name"].endswith("prefill"))

    @property
    def is_plotted(self) -> bool:
        return (
            self["name"].startswith(f"{PLOTTED_WORKLOAD}@") and not self.flags and not self.is_deterministic
        )


@dataclass(frozen=True)
class Card:
    device: str
    commit: str
    limits: list[dict[str, float]]
    results: list[Result]


# One card's results of the race: for each server ("glim", "vllm" or "vllm-BACKEND"), its rows by name.
Race = dict[str, dict[str, dict[str, Any]]]


# ---- Reading ----


def read_results(report: dict[str, Any]) -> list[Result]:
    options = report["options"]
    flags = "".join(
        f" --{key.replace('_', '-')} fp8"
        for key in ("kv_cache_dtype", "quantization")
        if options[key] == "fp8"
    )
    with_floor = [fields for fields in report["workloads"] if fields["phase"] != "agents"]
    return [Result(fields, flags, options["deterministic"]) for fields in with_floor]


def read_card(folder: Path) -> Card:
    reports = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    runs = {(report["device"], report["commit"]) for report in reports}
    if len(runs) != 1:
        raise FiguresError(
            f"{folder} must hold reports from one device and one commit, but has {sorted(runs)}"
        )
    results = [result for report in reports for result in read_results(report)]
    for (label, _), count in Counter((r.label, r.is_deterministic) for r in results).items():
        if count > 1:
            raise FiguresError(f"{folder} has {label} {count} times")
    ((device, commit),) = runs
    return Card(device, commit, [report["limits"] for report in reports if report["limits"]], results)


def without_repeats(cards: Sequence[Card]) -> list[Card]:
    """Keeps only the first result of each workload on each device."""
    seen: set[tuple[str, str]] = set()
    kept = []
    for card in cards:
        kept.append(replace(card, results=[r for r in card.results if (card.device, r.label) not in seen]))
        seen |= {(card.device, r.label) for r in card.results}
    return kept


def read_race(folder: Path) -> Race:
    race = {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}
    devices = {row["device"] for rows in race.values() for row in rows.values()}
    if len(devices) > 1:
        raise FiguresError(f"{folder} must hold results from one device, but has {sorted(devices)}")
    for server, rows in race.items():
        if len(runs := {(row["version"], row["extra_flags"]) for row in rows.values()}) > 1:
            raise FiguresError(
                f"{folder} must hold one version and one set of flags of {server}, but has {sorted(runs)}"
            )
    return race


# ---- Cells ----


def describe_model(r: Result) -> str:
    """Names the model, and everything that the benchmark's copy of it lacks."""
    name, n_layers, n_experts = RELEASED[r["architecture"]]
    parts = [
        name,
        f"all {n_layers} layers" if r["layers"] == n_layers else f"**{r['layers']} of {n_layers} layers**",
    ]
    if r["experts"] != n_experts:
        parts.append(f"{r['experts']} of {n_experts} experts")
    if r["tp_size"] > 1:
        parts.append(f"one rank of {r['tp_size']}")
    if r["host_experts"] > 0:
        parts.append(f"{r['host_experts']} experts offloaded")
        if r["phase"] == "decode":
            parts.append(f"{r['hit_rate']:.0%} hits")
    return ", ".join(parts)


def describe_work(r: Result) -> str:
    if r["phase"] == "prefill":
        n_cached = r.cached_tokens
        return f"Prefill of {r['tokens']:,}" + (f" after {n_cached:,}" if n_cached else "")
    if r["phase"] == "http":
        return f"{r['streams']} HTTP clients"
    step = f"Verifying {r['drafts']} drafts" if r["drafts"] > 0 else "Decode"
    return f"{step}, {r['streams']} × {r['tokens']:,}"


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{1e3 * seconds:,.{2 if seconds < 0.1 else 0}f}"


def percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.1%}"


def value_range(values: Iterable[float], unit: float) -> str:
    rounded = sorted({round(value / unit) for value in values})
    return f"{rounded[0]:,}" if len(rounded) == 1 else f"{rounded[0]:,}–{rounded[-1]:,}"


def table(text_columns: Sequence[str], number_columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return "These have not been measured."
    rule = ["---"] * len(text_columns) + ["--:"] * len(number_columns)
    return "\n".join(f"|{'|'.join(row)}|" for row in [[*text_columns, *number_columns], rule, *rows])


# ---- Tables ----


def describe_card(card: Card) -> str:
    text = f"**{card.device}**, at commit `{card.commit}`."
    if not card.limits:
        return text
    bandwidth = value_range((x["read_bytes_per_second"] for x in card.limits), 1e9)
    bf16 = value_range((x["bf16_flops_per_second"] for x in card.limits), 1e12)
    fp8 = value_range((x["fp8_flops_per_second"] for x in card.limits), 1e12)
    text += f" It read {bandwidth} GB/s, and cuBLASLt reached {bf16} TFLOPS in BF16 and {fp8} in block FP8."
    if hosts := [x for x in card.limits if x["host_read_bytes_per_second"]]:
        reading = value_range((x["host_read_bytes_per_second"] for x in hosts), 1e9)
        uploading = value_range((x["upload_bytes_per_second"] for x in hosts), 1e9)
        text += f" Its host read memory at {reading} GB/s, and uploaded at {uploading} GB/s."
    return text


def speed_tables(cards: Sequence[Card]) -> str:
    sections = []
    for card in cards:
        rows = [
            [
                r.label,
                describe_model(r),
                describe_work(r),
                milliseconds(r["seconds"]),
                percent(r["spread"]),
                ""
                if r["drafts"] > 0
                else f"{r['tokens_per_second']:,.0f}",  # random weights accept no drafts
                milliseconds(r["floor_seconds"]) if r.has_floor else "",
                percent(r["share"]) if r.has_floor else "",
            ]
            for r in card.results
            if not (r.is_deterministic or r.is_plotted or r.is_swept) and r["tp_size"] == 1
        ]
        numbers = ["Time, ms", "Spread", "Tokens/s", "Floor, ms", "Share"]
        sections += [describe_card(card), table(["Workload", "Model", "Work"], numbers, rows)]
    return "\n\n".join(sections)


def swept_model(r: Result) -> str:
    offloaded = f", {r['host_experts']} experts offloaded" if r["host_experts"] > 0 else ""
    return f"`{r['model']}`{offloaded}"


def sweep_tables(cards: Sequence[Card]) -> str:
    """Makes a table for each card, with a row for each size and a column for each model."""
    sections = []
    for card in cards:
        swept = [
            r
            for r in card.results
            if r.is_swept and r["tp_size"] == 1 and not r.flags and not r.is_deterministic
        ]
        swept.sort(key=lambda r: (r["phase"], r["drafts"], r["streams"], r["tokens"]))
        rows: dict[str, dict[str, str]] = {}
        for r in swept:
            share = f" ({r['share']:.0%})" if r["share"] and r.has_floor else ""
            # Contexts differ by a few tokens between runs, so a row does not name its own.
            work = describe_work(r).partition(" × ")[0]
            rows.setdefault(work, {})[swept_model(r)] = milliseconds(r["seconds"]) + share
        if models := sorted({swept_model(r) for r in swept}):
            cells = [[work, *(row.get(model, "") for model in models)] for work, row in rows.items()]
            sections.append(table([f"{card.device}, at `{card.commit}`"], models, cells))
    return "\n\n".join(sections) or table([], [], [])


def breakdown_table(cards: Sequence[Card]) -> str:
    rows = []
    for card in cards:
        for r in card.results:
            if r["name"] not in BREAKDOWN_WORKLOADS or r.flags or r.is_deterministic:
                continue
            total = sum(kernel["seconds"] for kernel in r["breakdown"])
            seconds = [
                sum(kernel["seconds"] for kernel in r["breakdown"] if kernel["operation"] == operation)
                for operation in BREAKDOWN_OPERATIONS
            ]
            rows.append(
                [r.label, describe_model(r), card.device, *(f"{x / total:.0%}" if x else "" for x in seconds)]
            )
    return table(["Workload", "Model", "Card"], [f"`{name}`" for name in BREAKDOWN_OPERATIONS], rows)


def deterministic_table(cards: Sequence[Card]) -> str:
    rows = []
    for card in cards:
        defaults = {r.label: r["seconds"] for r in card.results if not r.is_deterministic}
        for r in card.results:
            if not r.is_deterministic:
                continue
            if r.label not in defaults:
                raise FiguresError(f"{card.device} has {r.label} only with --deterministic")
            ratio = defaults[r.label] / r["seconds"]
            rows.append(
                [
                    r.label,
                    describe_model(r),
                    card.device,
                    milliseconds(r["seconds"]),
                    percent(r["spread"]),
                    percent(ratio),
                ]
            )
    return table(["Workload", "Model", "Card"], ["Time, ms", "Spread", "Of the default's speed"], rows)


def one_rank_table(cards: Sequence[Card]) -> str:
    rows = []
    for card in cards:
        for r in card.results:
            if r["tp_size"] == 1 or r.is_deterministic:
                continue
            n_all_reduces = 2 * r["layers"]
            slowest = r["seconds"] + n_all_reduces * ASSUMED_ALL_REDUCE_SECONDS
            projection = value_range([r["streams"] / slowest, r["streams"] / r["seconds"]], 1)
            if r["phase"] != "decode" or r["drafts"] > 0:
                projection = ""  # its all-reduces are large, or its drafts are never accepted
            times = [
                milliseconds(r["seconds"]),
                percent(r["spread"]),
                milliseconds(r["floor_seconds"]),
                percent(r["share"]),
            ]
            rows.append([r.label, describe_model(r), card.device, *times, str(n_all_reduces), projection])
    numbers = ["Time, ms", "Spread", "Floor, ms", "Share", "All-reduces", "Projected tokens/s"]
    return table(["Workload", "Model", "Card"], numbers, rows)


def describe_racer(rows: dict[str, dict[str, Any]]) -> str:
    row = next(iter(rows.values()))
    return str(row["version"]) + (f", with `{row['extra_flags']}`" if row["extra_flags"] else "")


def race_table(race: Race) -> str:
    """Has every row that both servers have run, whichever of them is faster."""
    ours, theirs = race["glim"], race["vllm"]
    backends = {
        server.removeprefix("vllm-"): rows for server, rows in race.items() if server.startswith("vllm-")
    }
    cells = []
    for name, row in ours.items():
        if name in theirs:
            peers = [rows[name]["seconds"] if name in rows else None for rows in (theirs, *backends.values())]
            ratios = [f"{seconds / row['seconds']:.2f}" if seconds else "" for seconds in peers]
            times = [milliseconds(row["seconds"]), milliseconds(peers[0])]
            cells.append([f"`{row['model']}`", row["work"], *times, *ratios])
    device = next(iter(ours.values()))["device"]
    columns = ["glim, ms", "vLLM, ms", "Ratio", *(f"With `{backend}`" for backend in backends)]
    heading = f"**{device}**: {describe_racer(ours)}, against {describe_racer(theirs)}."
    return f"{heading}\n\n{table(['Model', 'Work'], columns, cells)}"


def race_tables(races: Sequence[Race]) -> str:
    return "\n\n".join(race_table(race) for race in races if {"glim", "vllm"} <= race.keys()) or table(
        [], [], []
    )


TABLES: dict[str, Callable[[Sequence[Card]], str]] = {
    "speed": speed_tables,
    "sweeps": sweep_tables,
    "breakdown": breakdown_table,
    "deterministic": deterministic_table,
    "one-rank": one_rank_table,
}


def rewrite_page(page: str, cards: Sequence[Card], races: Sequence[Race]) -> str:
    def content(name: str) -> str:
        if name == "race":
            return race_tables(races)
        # Deterministic mode is compared with the default of its own run.
        return TABLES[name](cards if name == "deterministic" else without_repeats(cards))

    return re.sub(
        r"<!-- figures: (\S+) -->\n.*?<!-- end -->",
        lambda match: f"<!-- figures: {match[1]} -->\n{content(match[1])}\n\n<!-- end -->",
        page,
        flags=re.DOTALL,
    )


# ---- The plot ----


def axis_ticks(largest: float) -> range:
    """At most nine round numbers, from 0 to at least `largest`."""
    magnitude = 10 ** max(math.floor(math.log10(largest / 8)), 0)
    step = next(n * magnitude for n in (1, 2, 5, 10) if 8 * n * magnitude >= largest)
    return range(0, math.ceil(largest / step) * step + 1, step)


def throughput_plot(card: Card) -> str:
    """An SVG of the total throughput against each user's speed."""
    results = sorted((r for r in card.results if r.is_plotted), key=lambda r: r["streams"])
    x_ticks = axis_ticks(max(1 / r["seconds"] for r in results))
    y_ticks = axis_ticks(max(r["tokens_per_second"] for r in results))

    def x(value: float) -> int:
        return round(70 + 550 * value / x_ticks[-1])

    def y(value: float) -> int:
        return round(300 - 260 * value / y_ticks[-1])

    points = [(x(1 / r["seconds"]), y(r["tokens_per_second"]), r["streams"]) for r in results]
    title = f"{describe_model(results[0]).replace('**', '')}, synthetic weights, {card.device}; labels count streams"
    lines = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 350" font-family="sans-serif" font-size="12" fill="#222">',
        '<rect width="640" height="350" fill="#fff"/>',
        f'<text x="70" y="22" font-size="14">{title}</text>',
        *(
            f'<path d="M70 {y(n)}H620" stroke="#ddd"/><text x="62" y="{y(n) + 4}" text-anchor="end">{n:,}</text>'
            for n in y_ticks
        ),
        *(f'<text x="{x(n)}" y="318" text-anchor="middle">{n:,}</text>' for n in x_ticks),
        '<text x="345" y="340" text-anchor="middle">Tokens/s for each user</text>',
        '<text transform="translate(14 170) rotate(-90)" text-anchor="middle">Total tokens/s</text>',
        f'<polyline fill="none" stroke="#1f62b4" stroke-width="2" points="{" ".join(f"{a},{b}" for a, b, _ in points)}"/>',
        *(
            f'<circle cx="{a}" cy="{b}" r="3.5" fill="#1f62b4"/><text x="{a + 6}" y="{b - 7}">{n}</text>'
            for a, b, n in points
        ),
        "</svg>",
    ]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--docs", type=Path, default=Path(__file__).resolve().parents[1] / "docs", help="the manual's folder"
    )
    docs = parser.parse_args().docs
    # In reverse order of their names, an H200 comes before an H100.
    folders = sorted(docs.glob("figures/*"), reverse=True)
    folders.sort(key=lambda folder: folder.name.endswith("-earlier"))
    cards = [read_card(folder) for folder in folders if any(folder.glob("*.json"))]
    races = [read_race(folder / "race") for folder in folders]
    cards.sort(key=lambda card: " as " in card.device)  # Those that stand in for other cards come last.
    if not cards:
        raise FiguresError(f"{docs}/figures has no folder of reports")
    page = docs / "performance.md"
    page.write_text(rewrite_page(page.read_text(), cards, races))
    for card in cards:
        if any(r.is_plotted for r in card.results):
            (docs / "throughput.svg").write_text(throughput_plot(card))
            break


if __name__ == "__main__":
    try:
        main()
    except FiguresError as problem:
        sys.exit(f"figures: {problem}")
