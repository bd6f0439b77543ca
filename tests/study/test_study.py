"""The studies' tables and stored results. Their runs take hours, and are not repeated here."""

import json
import math
import re
import shutil

import pytest

from benchmarks.checkable.__main__ import worked
from benchmarks.study.page import judge_at, publish
from benchmarks.study.runs import HERE


def test_the_judge_is_read_at_a_kl_and_never_extrapolated():
    result = {"kl": range(20), "judge": [0.2 * x for x in range(20)]}
    assert judge_at(result, 10.5) == pytest.approx(2.1)
    assert math.isnan(judge_at(result, 30))


def test_the_pages_tables_are_those_of_the_stored_results(tmp_path):
    shutil.copytree(HERE / "results", tmp_path / "results")
    text = (HERE / "README.md").read_text()
    blank, count = re.subn(r"(?s)(?<= -->\n)\n\|.*?(?=<!-- end)", "", text)
    (page := tmp_path / "README.md").write_text(blank)
    publish(tmp_path)
    assert (count, page.read_text()) == (2, text)


def test_every_stored_result_names_its_exact_commit():
    codes = {x: json.loads(x.read_text())["code"] for x in HERE.parent.glob("*/results/*.json")}
    assert codes
    assert {x: y for x, y in codes.items() if not re.fullmatch("[0-9a-f]{7,}", y)} == {}


def test_a_worked_example_is_right():
    assert worked("72 - 85 - 30") == ("72 - 85 = -13\n-13 - 30 = -43", "-43")
