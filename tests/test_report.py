import dataclasses
import datetime
import re

import numpy as np
import pytest
from bs4 import BeautifulSoup
from tensorboard.plugin_util import markdown_to_safe_html

import torchmc
from tests.test_plots import simulated
from torchmc._audit import report

AWKWARD = [
    "<script>alert(1)</script>",
    "a|b `c` *d* _e_ \\",
    '"><img src=x onerror=alert(1)>',
    "[link](http://example.com) ![i](x)",
    "{{ 7 * 7 }} $x$ &amp; =1+1",
    "Zoë/東京",
]


def audited(groups=4, **options):
    logits, _, target, members = simulated(groups)
    return torchmc.audit(logits.sigmoid(), target, members, simulations=100, **options)


def page_of(audit, folder):
    audit.to_html(folder / "audit.html")
    return BeautifulSoup((folder / "audit.html").read_bytes(), "html.parser")


def test_the_page_has_the_verdict_and_every_group_worst_first(tmp_path):
    audit = audited(group_names=["off", "b", "c", "empty"])
    page = page_of(audit, tmp_path)
    assert page.h1.text == "Some groups need a correction of their own"
    assert page.header.p.text.split(". ")[1] == audit.summary.split(". ")[1]
    assert "GroupSplines" not in page.text
    assert f"{datetime.date.today()} by torchmc {torchmc.__version__}" in page.dl.text
    table = [[cell.text for cell in row.select("th, td")] for row in page.select("tbody tr")]
    assert [table[index][0] for index in (0, 1, -1)] == ["Everyone", "off", "empty"]
    fields = ("mean_score", "observed_rate", "ece", "smece", "noise_floor")
    numbers = [f"{getattr(audit, field)[0]:.3f}" for field in fields]
    assert table[1][2:8] == [f"{audit.count[0]:,}", *numbers]
    assert table[1][-1] == (
        "too high" if audit.mean_score[0] > audit.observed_rate[0] else "too low"
    )
    assert len(page.select("figure")) == 4  # everyone and the three groups with rows
    assert "nan" not in str(page.body).lower()

    band, dot = (float(part["style"][6:-1]) for part in page.select("tbody tr")[1].select("i, b"))
    assert dot / band == pytest.approx(float(audit.smece[0] / audit.noise_ceiling[0]), rel=0.02)


def test_a_group_that_the_verdict_names_leads_even_if_it_is_not_flagged(tmp_path):
    audit = audited()
    assert audit.flagged[0]
    named = dataclasses.replace(
        audit,
        culprits=[audit.culprits[0]._replace(name=audit.names[2])],
        flagged=audit.flagged.index_fill(0, audit.count.new_tensor(2), False),
    )
    assert page_of(named, tmp_path).select("tbody th")[1].text == audit.names[2]


def test_a_diagram_traces_the_audit_s_curve(tmp_path):
    audit = audited()
    path = page_of(audit, tmp_path).select_one("#g1 .curve")["d"]
    x, y = np.array(re.findall(r"-?\d+", path), dtype=int).reshape(-1, 2).cumsum(0).T / 200
    assert len(x) > 30
    expected = np.interp(x, audit.reliability.mesh, audit.reliability.rate[0])
    np.testing.assert_allclose(1 - y, expected, atol=0.01)


def test_names_stay_text_and_the_page_loads_nothing(tmp_path):
    page = page_of(audited(6, group_names=AWKWARD), tmp_path)
    assert {cell.text for cell in page.select("tbody th")} == {"Everyone", *AWKWARD}
    assert not page.select("script, img, link, [src], [onerror]")
    assert all(tag["href"].startswith("#") for tag in page.select("[href]"))


def test_names_stay_text_in_tensorboard_s_markdown():
    audit = audited(7, group_names=[*AWKWARD, "two\nlines"])
    page = BeautifulSoup(markdown_to_safe_html(report.to_markdown(audit)), "html.parser")
    assert {row.td.text for row in page.select("tbody tr")} == {"Everyone", *AWKWARD, "two lines"}
    assert {len(row.select("td")) for row in page.select("tbody tr")} == {10}
    assert not page.select("script, img, a, code, em")


def test_200_groups_make_a_small_page_and_more_get_no_more_diagrams(tmp_path, monkeypatch):
    audit = audited(200)
    assert len(page_of(audit, tmp_path).select("figure")) == 200
    assert (tmp_path / "audit.html").stat().st_size < 350_000
    monkeypatch.setattr(report, "MAX_DIAGRAMS", 9)
    page = page_of(audit, tmp_path)
    assert (len(page.select("figure")), len(page.select("tbody tr"))) == (10, 201)
    assert "The 190 groups" in page.text


@pytest.mark.parametrize("soft", [False, True])
def test_hard_scores_and_soft_labels_give_a_whole_page(tmp_path, soft):
    _, truth, target, groups = simulated()
    scores = target.clamp(1e-7, 1 - 1e-7) if soft else target
    audit = torchmc.audit(scores, truth if soft else target, groups, top_label=True)
    page = page_of(audit, tmp_path)
    assert "nan" not in str(page.body).lower()
    assert all(path["d"] for path in page.select(".curve"))
    assert "Top-label confidence" in page.text
