"""The page of `oneshape inspect --html`. The template escapes everything, and the page runs no script."""

from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2
import numpy as np

from oneshape.collators.objectives.objective import sizes_after
from oneshape.core.printable import printable
from oneshape.pipeline import Pipeline
from oneshape.schedule.report import Report
from oneshape.tools.showing import describe, shortened, show
from oneshape.tools.thumbnails import thumbnails

_ROWS_DRAWN, _ROWS_DECODED = 32, 8
_BINS = 48


def page(
    pipe: Pipeline,
    headline: str,
    tables: Mapping[str, list[list[str]]],
    report: Report,
    samples: Sequence[np.ndarray],
    step: int,
    tokenizer: Any,
) -> str:
    """The whole page."""
    budget = pipe.collator.budget
    batch = show(pipe, step, rows=range(min(len(pipe._places), _ROWS_DRAWN)), tokenizer=tokenizer)
    sizes = sizes_after(pipe.collator.needs.objective, budget, np.concatenate(samples))
    histograms = [
        _histogram(name, limit, sizes[:, axis])
        for axis, (name, limit) in enumerate(budget.items())
        if sizes[:, axis].max() > 1
    ]
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if isinstance(value, str) else value,
    )
    environment.filters |= {"describe": describe, "shortened": shortened}
    template = environment.from_string(resources.files("oneshape.tools").joinpath("page.html").read_text("utf-8"))
    drawn = "tokens" if "tokens" in budget else next(iter(budget))
    return template.render(
        headline=headline,
        tables=tables,
        report=report,
        hues={source.name: (215 + 137 * index) % 360 for index, source in enumerate(report.sources)},
        histograms=histograms,
        batch=batch,
        drawn=drawn,
        limit=budget[drawn],
        decoded=_ROWS_DECODED,
        thumbnails=lambda segment: thumbnails(pipe.collator, segment.example or {}),
    )


def _histogram(name: str, limit: int, sizes: np.ndarray) -> dict[str, Any]:
    """Bars with one edge on the budget. The longest examples share the last bar, so that the rest can be seen."""
    reach = max(int(np.quantile(sizes, 0.995, method="higher")), min(limit, 4 * int(sizes.max())))
    per_limit = max(1, min(limit, round(_BINS * limit / reach)))
    count = min(2 * _BINS, max(1, -(-reach * per_limit // limit)) + int(sizes.max() > reach))
    edges = np.arange(count + 1) * limit // per_limit
    counts = np.bincount(np.searchsorted(edges[1:-1], sizes[sizes > 0]), minlength=count)
    bars = [
        {"low": int(edges[i]) + 1, "high": int(edges[i + 1]), "count": int(n), "height": float(100 * n / counts.max())}
        for i, n in enumerate(counts)
    ]
    bars[-1]["high"] = max(bars[-1]["high"], int(sizes.max()))
    facts = {"median": int(np.median(sizes[sizes > 0])), "largest": int(sizes.max()), "end": int(edges[-1])}
    return {"name": name, "limit": limit, "bars": bars, **facts}
