"""A fit's statistics as one self-contained page, and as a table."""

import csv
import dataclasses
import io
import statistics
from collections.abc import Callable, Iterable, Sequence
from html import escape

from sharedtraining.metrics import charts
from sharedtraining.metrics.figures import FitFigures
from sharedtraining.metrics.history import WORKER_PHASES, Span

_SHOWN_EVENTS = 100
_SLOW = 1.5
_TIMELINE_BLOCKS = 4000
_ADVICE = {
    "data": "Reading and transforming batches takes most of it: a cheaper transform would help.",
    "compute": "The model itself takes most of it, so the network is not the limit.",
    "encode": "Encoding takes most of it: larger batches, or a larger steps_per_round, would help.",
    "wait": "Waiting for the network or a slower worker takes most of it: try larger batches or steps_per_round.",
    "apply": "Applying updates takes most of it: larger batches, or a larger steps_per_round, would help.",
}
_STYLE = """
.st-report{font:14px/1.45 system-ui,sans-serif;color:#1c2530;background:#fff;max-width:1080px;margin:auto;padding:16px}
.st-report h1{font-size:22px;margin:0 0 12px}.st-report h2{font-size:16px;margin:20px 0 6px}
.st-report .tiles{display:flex;flex-wrap:wrap;gap:10px}
.st-report .tiles div{background:#f1f4f8;border-radius:6px;padding:8px 14px}
.st-report .tiles b{display:block;font-size:19px}
.st-report .charts{display:grid;grid-template-columns:repeat(auto-fill,minmax(300px,1fr));gap:10px}
.st-report figure{margin:6px 0}.st-report figcaption{font-weight:600}.st-report svg{width:100%;height:auto}
.st-report text{font-size:11px;fill:#56606c}.st-report .grid{stroke:#e1e5ea}.st-report .mark{stroke:#000;stroke-width:2}
.st-report .legend span{margin-right:14px}
.st-report .legend i{display:inline-block;width:10px;height:10px;margin-right:5px}
.st-report polyline{fill:none;stroke-linecap:round}.st-report table{border-collapse:collapse;margin:8px 0}
.st-report td,.st-report th{padding:2px 12px;text-align:right;border-bottom:1px solid #e1e5ea}
"""


def page(stats: FitFigures, title: str) -> str:
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{escape(title)}</title>'
    return f'<!doctype html><html lang="en"><head>{head}</head><body>{fragment(stats, title)}</body></html>'


def fragment(stats: FitFigures, title: str) -> str:
    """The page's body, whose styles touch nothing around it."""
    parts = [f"<h1>{escape(title)}</h1>", _tiles(stats), "<h2>Where the time went</h2>", f"<p>{_verdict(stats)}</p>"]
    parts += [f"<p>{escape(line)}</p>" for line in _slow_hosts(stats)]
    parts += [_timeline(stats), f'<div class="charts">{"".join(_charts(stats))}</div>', *_tables(stats)]
    return f'<div class="st-report"><style>{_STYLE}</style>{"".join(parts)}</div>'


def table(stats: FitFigures) -> str:
    """CSV with a row for each span of rounds. Phase times are summed over the workers."""
    text, rounds = io.StringIO(), 0
    writer = csv.writer(text)
    phases = [f"{phase}_seconds" for phase in WORKER_PHASES]
    writer.writerow(
        ["seconds", "round", "examples", "loss", "bytes", "threshold", "density", *phases, "steps", "scale"]
    )
    for span in stats.history.spans:
        rounds += span.rounds
        means = [
            span.loss_sum / (span.examples or 1),
            span.bytes,
            span.threshold / (span.messages or 1),
            span.density / (span.messages or 1),
        ]
        writer.writerow(
            [
                span.end,
                rounds,
                span.examples,
                *means,
                *map(sum, zip(*span.worker_seconds.values(), strict=True)),
                span.steps,
                span.scale / span.rounds,
            ]
        )
    return text.getvalue()


def _tiles(stats: FitFigures) -> str:
    figures = {
        "seconds": f"{stats.seconds:,.1f}",
        "examples": f"{stats.examples:,}",
        "workers": len(stats.examples_per_worker),
        "rounds": f"{stats.rounds:,}",
        "MB moved": f"{(stats.bytes_sent + stats.bytes_received) / 1e6:,.1f}",
        "fewer bytes than all-reduce": f"{stats.compression:,.0f}&times;" if stats.dense_bytes else None,
        "last epoch's loss": f"{stats.epoch_losses[-1]:.4g}" if stats.epoch_losses else None,
        "restarts": stats.restarts,
    }
    tiles = (f"<div><b>{value}</b>{name}</div>" for name, value in figures.items() if value is not None)
    return f'<div class="tiles">{"".join(tiles)}</div>'


def _verdict(stats: FitFigures) -> str:
    workers = list(stats.worker_seconds.values())
    if not workers:
        return "No round was trained."
    means = {phase: sum(worker[phase] for worker in workers) / len(workers) for phase in WORKER_PHASES}
    rounds = sum(means.values())
    shares = ", ".join(f"{seconds / rounds:.0%} {phase}" for phase, seconds in means.items())
    return (
        f"Rounds took {rounds:,.1f} s of a worker's time: {shares}. {_ADVICE[max(means, key=lambda p: means[p])]} "
        f"The other {max(0, stats.seconds - rounds):,.1f} s went to counting and shuffling the data, starting workers, "
        "validation and snapshots."
    )


def _slow_hosts(stats: FitFigures) -> list[str]:
    """The workers that took much longer for an example than the middling one."""
    trained = {w: own for w, own in stats.worker_seconds.items() if stats.examples_per_worker[w]}
    seconds = {w: (own["data"] + own["compute"]) / stats.examples_per_worker[w] for w, own in trained.items()}
    usual = statistics.median_low(seconds.values()) if seconds else 0
    return [
        f"Worker {worker} on {stats.hosts.get(worker, 'its host')} was slow: it took {own / usual:.1f} times as long "
        "for an example as the others."
        for worker, own in seconds.items()
        if own > _SLOW * usual > 0
    ]


def _timeline(stats: FitFigures) -> str:
    spans, lanes = stats.history.spans, {worker: [] for worker in stats.worker_seconds}  # type: ignore[var-annotated]
    size = max(1, len(spans) // 128, len(spans) * len(lanes) // _TIMELINE_BLOCKS)
    for first in range(0, len(spans), size):
        span = Span()
        for later in spans[first : first + size]:
            span.absorb(later)
        for worker, seconds in span.worker_seconds.items():
            start = max(span.end - seconds.sum(), spans[first - 1].end if first else 0)
            lanes[worker].append((start, span.end, seconds.tolist()))
    marks = [(event.seconds, f"{event.kind} {event.detail}") for event in stats.events[-_SHOWN_EVENTS:]]
    end = max(stats.seconds, spans[-1].end if spans else 0)
    return charts.timeline("Each worker's time, by seconds into the fit", lanes, marks, end, WORKER_PHASES)


def _charts(stats: FitFigures) -> list[str]:
    spans = [span for span in stats.history.spans if span.messages]

    def over_time(title: str, value: Callable[[Span], float], skip: int = 0) -> str:
        return charts.line_chart(f"{title}, by seconds", {title: [(span.end, value(span)) for span in spans[skip:]]})

    by_epoch = {"training": stats.epoch_losses, "validation": stats.validation_losses}
    return [
        over_time("Loss", lambda span: span.loss_sum / span.examples),
        charts.line_chart("Loss, by epoch", {name: list(enumerate(losses, 1)) for name, losses in by_epoch.items()}),
        # The first span also holds the weights that the workers start from.
        over_time("kB a round", lambda span: span.bytes / span.rounds / 1e3, skip=1),
        over_time("Threshold", lambda span: span.threshold / span.messages),
        over_time("Entries sent in %", lambda span: 100 * span.density / span.messages),
        over_time("Update scale", lambda span: span.scale / span.rounds),
        over_time("Steps a round", lambda span: span.steps / span.rounds),
        over_time("Milliseconds a round", lambda s: 1e3 * max(map(sum, s.worker_seconds.values())) / s.rounds, skip=1),
    ]


def _tables(stats: FitFigures) -> list[str]:
    workers = (
        [
            worker,
            stats.hosts.get(worker, ""),
            f"{stats.examples_per_worker[worker]:,}",
            stats.load_seconds.get(worker, ""),
            *phases.values(),
        ]
        for worker, phases in stats.worker_seconds.items()
    )
    plans = (dataclasses.astuple(plan) for plan in stats.plans[-_SHOWN_EVENTS:])
    tables = [
        _table("What the workers exchanged", ["from step", "strategy", "steps a round", "why"], plans),
        _table("Driver, seconds", list(stats.phase_seconds), [list(stats.phase_seconds.values())]),
        _table("Workers, seconds", ["worker", "host", "examples", "load", *WORKER_PHASES], workers),
    ]
    if stats.events:
        events = (
            [e.seconds, e.round, e.kind, "" if e.worker is None else e.worker, e.detail]
            for e in stats.events[-_SHOWN_EVENTS:]
        )
        tables.append(_table("Latest events", ["seconds", "round", "event", "worker", ""], events))
    return tables


def _table(title: str, names: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        texts = (f"{cell:,.2f}" if isinstance(cell, float) else escape(str(cell)) for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{text}</{tag}>" for text in texts) + "</tr>"

    return f"<h2>{title}</h2><table>{line('th', names)}{''.join(line('td', row) for row in rows)}</table>"
