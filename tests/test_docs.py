import html
import re
from pathlib import Path

import pytest

from headrace.benchmarks.chart import draw, speedups

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md")]), ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_chart_shows_the_page_s_figures(tmp_path):
    def labels(chart):
        return re.findall(r">([^<]+)</text>", html.unescape(chart.read_text(encoding="utf-8")))

    rows = speedups(prose(DOCS / "benchmarks.md"))
    draw(rows, tmp_path / "speed.svg")
    assert labels(DOCS / "speed.svg") == labels(tmp_path / "speed.svg")
    assert {name for name, _ in rows} < set(labels(DOCS / "speed.svg"))
