"""The ranking in `explain` and its page, and the decision path that leads to it."""

import json
import re
from pathlib import Path

import pytest

from tests.cli import test_explain
from tests.cli.test_explain_memory import ATTACK, Page

explain = test_explain.explain

JOB = ("--model", "8B", "--machine", "cuda=8,device=H100", "--num-nodes", "4", "--precision", "bf16")


def steps(path):
    """The page's decision path: each table with the outcome that it shows."""
    return dict(re.findall(r'<span class="stage">(\w+)</span><div><b>(.*?)</b>', Path(path).read_text()))


def test_text_json_and_page_show_the_same_ranking(explain):
    words = (*JOB, "--batch", "1x1024", "--accumulate-grad-batches", "8")
    text = " ".join(explain(*words, "--html", "plan.html").out.split())
    layouts = json.loads(explain(*words, "--json").out)["ranking"]["layouts"]
    (own,) = (row for row in layouts if row["planned"])
    assert own["allowed"] and not layouts[0]["allowed"]
    for row, mark in ((layouts[0], "advice"), (own, "plan")):
        speed, error = f"{float(format(row['tokens_per_second'], '.3g')):,.0f}", f"{row['error']:.0%}"
        memory = f"{row['memory'] / 1e9:.3g} GB"
        assert f"{speed} +/-{error} {memory} {mark} {row['flags']}" in text
        assert f"{row['flags']} {mark} {speed} \u00b1{error} {memory}" in Page("plan.html").text.replace("( ", "(")
    assert "The network is unknown" in text and "The network is unknown" in Page("plan.html").text


@pytest.mark.parametrize("batch", [(), ("--batch", "1x1024")])
def test_the_decision_path_names_no_value_that_the_plan_lacks(explain, batch):
    text = " ".join(explain(*JOB, *batch, "--model", "8B", "--html", "plan.html").out.split())
    path = steps("plan.html")
    assert (path["strategy"], path["precision"], path["layout"]) == ("auto", "bf16-mixed", "32 ranks")
    assert "DDP communicates least" not in text
    assert (
        ("fsdp" in path["speed"].lower()) if batch else (path["memory"], path["speed"]) == ("ddp_sharded", "as planned")
    )


def test_a_plan_that_stays_with_ddp_says_so(explain):
    explain("--model", "100M", "--machine", "cuda=8,memory=80GB", "--html", "plan.html")
    assert steps("plan.html")["strategy"] == "ddp"
    assert "Add it to --machine, as in device=H100" in Page("plan.html").text


def test_a_refusal_comes_with_the_layouts_that_would_fit(explain):
    words = (*JOB, "--batch", "1x98304")
    out, err = explain(*words, "--html", "plan.html", status=2)
    assert "Layouts that fit" in out and "tensor_parallel=" in out and "No strategy that auto chooses from" in err
    assert "tensor_parallel=" in Page("plan.html").text
    assert (steps("plan.html")["strategy"], steps("plan.html")["memory"]) == ("auto", "refused")
    assert json.loads(explain(*words, "--json", status=2).out)["ranking"]["layouts"]
    assert "tensor_parallel" in explain(*words, "--global-batch-size", "32").out.partition("Why")[0]


def test_a_devices_name_stays_text_in_the_page(explain):
    explain("--model", "1B", "--batch", "1x64", "--machine", f"cuda=2,device={ATTACK}", "--html", "plan.html")
    assert "script" not in Page("plan.html").tags and "no figures for" in Page("plan.html").text
