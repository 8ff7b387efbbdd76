import csv
import re
from html.parser import HTMLParser

import numpy as np
import pytest

from sharedtraining import DataSet, TrainingStats
from sharedtraining.metrics.history import MAX_SPANS, History, Span
from sharedtraining.testing.inprocess import train
from sharedtraining.training.config import FitConfig
from tests.support import digits, spec


@pytest.fixture(scope="module")
def stats():
    return train(spec(), DataSet(*digits()[0]), 2, FitConfig(32, epochs=2), validation=DataSet(*digits()[1]))


def parse(page):
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(page)
    return tags, " ".join(texts)


def test_the_page_is_self_contained_and_says_where_the_time_went(stats, tmp_path):
    stats.to_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    tags, text = parse(page)
    assert tags.count("svg") == 9
    assert not re.search(r"<script|<link|src=|href=|url\(", page)
    assert re.search(r"\d+% data, \d+% compute, \d+% encode, \d+% wait, \d+% apply", text)
    assert all(plan.strategy in text and plan.reason in text for plan in stats.plans)
    assert stats._repr_html_() in page


def test_users_text_stays_text(stats):
    nasty = '<script>alert("é")</script>'
    stats.hosts[0] = nasty
    stats.note("lost", 0, nasty)
    tags, text = parse(stats.to_html(title=nasty))
    assert "script" not in tags
    assert text.count(nasty) == 5


def test_a_fit_without_rounds_has_a_page():
    assert "No round was trained" in TrainingStats().to_html()


def test_the_table_adds_up_to_the_totals(stats, tmp_path):
    stats.to_csv(tmp_path / "stats.csv")
    rows = list(csv.DictReader((tmp_path / "stats.csv").read_text().splitlines()))
    assert [sum(int(row[name]) for row in rows) for name in ("steps", "examples")] == [44, 2800]
    assert int(rows[-1]["round"]) == stats.rounds < 44
    assert all(0 < float(row["density"]) < 1 and float(row["threshold"]) > 0 for row in rows[8:])
    assert float(rows[-1]["scale"]) > 1
    compute = sum(phases["compute"] for phases in stats.worker_seconds.values())
    assert sum(float(row["compute_seconds"]) for row in rows) == pytest.approx(compute)


def test_a_million_rounds_stay_bounded_and_lose_nothing():
    history = History()
    for index in range(1_000_000):
        history.add(Span(index, 1, 3, worker_seconds={} if index % 1000 else {0: np.ones(5)}))
    assert MAX_SPANS / 2 <= len(history.spans) <= MAX_SPANS
    assert sum(span.examples for span in history.spans) == 3_000_000
    assert TrainingStats(history=history).worker_seconds[0]["wait"] == 1000
