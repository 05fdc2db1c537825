"""Answer the page's requests. Each public method takes the query parameters of one route."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from lightning_mcdu.board import presentation
from lightning_mcdu.board.catalog import Catalog
from lightning_mcdu.board.comparison import Comparison
from lightning_mcdu.board.contents import read_contents, read_maps
from lightning_mcdu.board.exports import ExportView
from lightning_mcdu.board.lists import Ranking, SampleList, find_lists, sort_rows
from lightning_mcdu.board.query import Query
from lightning_mcdu.board.scatter import bin_samples, compute_box_mask
from lightning_mcdu.board.series import Series
from lightning_mcdu.board.sheet import render_sheet
from lightning_mcdu.board.storage import Array
from lightning_mcdu.board.timeline import read_timeline
from lightning_mcdu.errors import MCDropoutError, check_choice, describe_error
from lightning_mcdu.reporting.cells import escape_text
from lightning_mcdu.reporting.terms import get_task_terms

_PAGE_SIZE = 48
_CACHED_RANKING_COUNT = 8

Json = dict[str, Any]


class Api:
    """Serves the exports under ``roots``, which maps a prefix for run names to a log directory."""

    def __init__(self, roots: Mapping[str, str]) -> None:
        self.catalog = Catalog(roots)
        self._compare = lru_cache(2)(Comparison)
        self._rank = lru_cache(_CACHED_RANKING_COUNT)(_rank_samples)

    def list_datasets(self, query: Query) -> Json:
        """Return the datasets of all runs."""
        return {"sets": [dataset._asdict() for dataset in self.catalog.list_datasets()]}

    def list_validations(self, query: Query) -> Json:
        """Return the validations of one dataset, oldest first."""
        validations = [
            {"name": name, "modified": modified, "error": error, "outputs": export.output_names if export else []}
            for name, modified, export, error in self.catalog.get_series(query.get_required("set")).list_validations()
        ]
        return {"validations": validations}

    def get_overview(self, query: Query) -> Json:
        """Return the findings of one export, and the choices for its lists, sort orders and filters."""
        series, export = self._open_export(query)
        comparison = self._open_comparison(query, export)
        lists = [_describe_list(key, each) for key, each in find_lists(series, export).items()]
        report = _read_report(export)
        overview: Json = {
            "sample_count": export.sample_count,
            "findings": presentation.parse_findings(report),
            "report": report,
            "lists": lists,
            "scores": export.score_names,
            "targets": presentation.list_classes(export, "target"),
            "predictions": presentation.list_classes(export, "pred"),
            "has_outcomes": get_task_terms(export).has_classes and "error" in export.columns,
        }
        if comparison:
            changes = comparison.find_lists(query.get("change")).items()
            overview["comparison"] = {
                "lists": [_describe_list(key, each) | {"count": count} for key, (each, count) in changes],
                "scores": comparison.score_names,
                "matched_count": int(np.count_nonzero(comparison.baseline_rows >= 0)),
            }
        return overview

    def list_samples(self, query: Query) -> Json:
        """Return one page of the selected samples, and the plot of those that pass the other filters."""
        series, export = self._open_export(query)
        comparison = self._open_comparison(query, export)
        ranking = self._filter_ranking(query, series, export, comparison)
        selected_rows = _select_box(query, export, ranking.rows)
        page_count = max(math.ceil(len(selected_rows) / _PAGE_SIZE), 1)
        page = min(max(query.get_integer("page") or 0, 0), page_count - 1)
        rows = selected_rows[page * _PAGE_SIZE :][:_PAGE_SIZE]
        samples, warning = _describe_samples(export, rows)
        for sample, row in zip(samples, rows.tolist(), strict=True):
            if ranking.scores is not None:
                sample["score"] = presentation.encode_number(float(ranking.scores[row]))
            if comparison and (baseline_row := int(comparison.baseline_rows[row])) >= 0:
                sample["baseline"] = _describe_values(comparison.baseline, comparison.baseline.read_row(baseline_row))
        return {
            "total": len(selected_rows),
            "page": page,
            "page_count": page_count,
            "page_size": _PAGE_SIZE,
            "score_name": ranking.score_name,
            "samples": samples,
            "plot": bin_samples(export, ranking.rows),
            "warning": warning,
        }

    def get_sample(self, query: Query) -> Json:
        """Return one sample with its maps, and its scores at each validation of the training run."""
        series, export = self._open_export(query)
        index = query.get_integer("index")
        if index is None or (rows := export.find_rows(np.array([index])))[0] < 0:
            raise MCDropoutError(f"This validation did not score a sample with `index` {index}.")
        (sample,), warning = _describe_samples(export, rows)
        try:
            sample["maps"] = presentation.encode_maps(export, read_maps(export, index))
        except (MCDropoutError, OSError) as error:
            warning = f"The maps could not be read. {describe_error(error)}"
        sample["timeline"] = [
            {"step": other.info.step, "epoch": other.info.epoch, "is_current": other is export}
            | _describe_values(other, values)
            for other, values in read_timeline(series, export, int(rows[0]))
        ]
        return sample | {"warning": warning}

    def render_sheet(self, query: Query) -> bytes:
        """Return all selected samples as a labelling sheet."""
        series, export = self._open_export(query)
        ranking = self._filter_ranking(query, series, export, self._open_comparison(query, export))
        return render_sheet(export, _select_box(query, export, ranking.rows))

    def _open_export(self, query: Query) -> tuple[Series, ExportView]:
        series = self.catalog.get_series(query.get_required("set"))
        return series, series.get_export(query.get_required("validation")).select_output(query.get("output"))

    def _open_comparison(self, query: Query, export: ExportView) -> Comparison | None:
        if (name := query.get("baseline")) is None:
            return None
        baseline = self.catalog.get_series(query.get("baseline_set") or query.get_required("set")).get_export(name)
        return self._compare(export, baseline.select_output(query.get("output")))

    def _filter_ranking(
        self, query: Query, series: Series, export: ExportView, comparison: Comparison | None
    ) -> Ranking:
        order = query.get("sort"), query.get("order") != "ascending"
        ranking = self._rank(series, export, comparison, query.get("change"), query.get_required("list"), *order)
        return ranking._replace(rows=ranking.rows[query.get_filters().compute_mask(export)[ranking.rows]])


def _rank_samples(
    series: Series,
    export: ExportView,
    comparison: Comparison | None,
    compared_score: str | None,
    list_key: str,
    sort_score: str | None,
    is_descending: bool,
) -> Ranking:
    """Return the members of a list, in its own order or by ``sort_score``."""
    lists = find_lists(series, export)
    if comparison:
        lists |= {key: each for key, (each, _) in comparison.find_lists(compared_score).items()}
    check_choice("list", list_key, lists)
    ranking = lists[list_key].rank()
    if sort_score is None:
        return ranking if is_descending else ranking._replace(rows=ranking.rows[::-1])
    check_choice("sort", sort_score, export.score_names)
    scores = export.read_array(sort_score)
    rows = np.sort(ranking.rows)
    return Ranking(rows[sort_rows(scores[rows], is_descending)], sort_score, scores)


def _select_box(query: Query, export: ExportView, rows: Array) -> Array:
    box = query.get_box()
    return rows if box is None else rows[compute_box_mask(export, box)[rows]]


def _read_report(export: ExportView) -> str:
    try:
        with export.storage.open_file(export.directory, "report.txt") as file:
            return file.read().decode(errors="replace")
    except (MCDropoutError, OSError) as error:
        return f"The report could not be read. {describe_error(error)}"


def _describe_list(key: str, sample_list: SampleList) -> Json:
    return {"key": key, "title": sample_list.title, "description": sample_list.description}


def _describe_values(export: ExportView, values: Mapping[str, Any]) -> Json:
    scores = {name: presentation.encode_number(values[name]) for name in export.score_names}
    if "pred" in values and not get_task_terms(export).has_classes:
        scores["pred"] = presentation.encode_number(values["pred"])
    return presentation.describe_prediction(export, values) | {"scores": scores}


def _describe_samples(export: ExportView, rows: Array) -> tuple[list[Json], str | None]:
    """Return what the grid shows of each of ``rows``, and a warning if their contents are unreadable."""
    ids = export.read_ids()
    columns = {name: export.read_array(name)[rows] for name in export.columns}
    contents, warning = read_contents(export, columns["index"])
    samples = []
    for position, (row, content) in enumerate(zip(rows.tolist(), contents, strict=True)):
        values = {name: column[position].item() for name, column in columns.items()}
        sample = {"index": values["index"], "id": escape_text(str(ids[row])), "text": content.text}
        samples.append(sample | {"image": presentation.encode_image(content.image)} | _describe_values(export, values))
    return samples, warning
