"""`explain --model` and `--html`."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from torch import nn

from accelerator_connector import Machine, ModelSize, estimate_memory
from accelerator_connector.cli.page import write_page
from accelerator_connector.planning import workload_of
from accelerator_connector.selection.explanation.chart import Chart
from accelerator_connector.selection.resolver import resolve_with_objects
from tests.cli import test_explain
from tests.processes import python
from tests.selection.situations import Injected

explain = test_explain.explain

CLUSTER = ("--machine", "cuda=8,memory=80GB", "--num-nodes", "2")
GPT2 = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
ATTACK = '</style></title>"><script>alert(1)</script>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.words = set(), set(), []
        self.feed(Path(path).read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.words).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.words.append(data)


def bars(out):
    found = re.findall(
        r"^  (\w+) +([PGO+.][PGO+> ]*\|[PGO+> ]*?) +([\d.]+ .B) +(fits|tight|too big)", out, re.MULTILINE
    )
    return {name: (drawn, size, fit) for name, drawn, size, fit in found}


def test_each_strategy_has_a_bar_against_the_limit(explain):
    out = explain("--model", "7B", *CLUSTER).out
    drawn = bars(out)
    assert list(drawn)[:4] == ["ddp", "ddp_sharded", "fsdp_hybrid", "ddp_fully_sharded"]
    assert "deepspeed_stage_3" in drawn
    assert drawn["ddp"][1:] == ("168 GB", "too big")
    assert drawn["ddp"][0].endswith(">")
    before_limit = drawn["ddp_sharded"][0].partition("|")[0]
    assert len(before_limit.rstrip()) == pytest.approx(len(before_limit) * 35 / 80, abs=1)
    assert re.findall(r"^  (\w+) .*<- plan$", out, re.MULTILINE) == ["ddp_sharded"]
    assert max(map(len, out.splitlines())) <= 100


def test_a_strategy_that_the_precision_rules_out_has_no_bar(explain):
    offloads = {
        mode: "deepspeed_stage_3_offload"
        in bars(explain("--model", "7B", "--machine", "cuda=8,memory=80GB", "--precision", mode).out)
        for mode in ("bf16-mixed", "bf16-true")
    }
    assert offloads == {"bf16-mixed": True, "bf16-true": False}


def test_json_has_the_estimates(explain):
    printed = json.loads(explain("--model", "7 billion", "--optimizer", "SGD", "--json", *CLUSTER).out)["memory"]
    assert printed["limit"] == 80e9
    expected = estimate_memory(ModelSize("7B"), "fsdp_hybrid", 16, optimizer="sgd", num_nodes=2)
    assert printed["strategies"]["fsdp_hybrid"]["peak"] == expected.peak


def test_a_refusal_comes_with_its_chart(explain):
    out, err = explain("--model", "70B", *CLUSTER, "--html", "plan.html", status=2)
    assert bars(out)["ddp_fully_sharded"][2] == "too big"
    assert "Use num_nodes=3" in err
    assert all(words in Page("plan.html").text for words in ("Refused", "Use num_nodes=3", "too big"))
    printed = json.loads(explain("--model", "70B", *CLUSTER, "--json", status=2).out)
    assert printed["refusal"]["changes"] == {"num_nodes": 3}
    assert printed["memory"]["strategies"]["ddp_fully_sharded"]["fit"] == "too big"


def test_why_not_knows_about_memory(explain):
    assert "It would run if named, but may not fit" in explain("--model", "7B", *CLUSTER, "--why-not", "ddp").out
    assert "by row shard-states" in explain("--model", "7B", *CLUSTER, "--why-not", "fsdp").out


def test_the_page_has_the_path_the_ranks_and_the_chart_and_needs_nothing_else(explain):
    explain("--model", "7B", *CLUSTER, "--html", "plan.html")
    page = Page("plan.html")
    for words in ("ddp_sharded plan 35 GB fits", "memory ddp_sharded shard-states", "node 1 8 cuda:0 9 cuda:1"):
        assert words in page.text
    assert page.attributes <= {"lang", "charset", "http-equiv", "content", "name", "class", "style", "title", "colspan"}
    assert not re.search(r"url\(|@import", page.text)


def test_the_page_shows_the_groups(explain):
    explain(*CLUSTER, "--tensor-parallel", "4", "--html", "plan.html")
    assert "tensor [0-3] [4-7] and 2 more" in Page("plan.html").text


def test_the_page_stays_small_for_many_ranks(explain):
    explain("--machine", "cuda=1024", "--num-nodes", "100000", "--html", "plan.html")
    assert "99,997 more nodes" in Page("plan.html").text
    assert Path("plan.html").stat().st_size < 20_000


def test_users_text_stays_text_in_the_page(explain):
    explain("--strategy", ATTACK, "--html", "refused.html", status=2)
    model = type(ATTACK, (nn.Linear,), {})(2, 2)
    workload, machine = workload_of(model, None, None), Machine(cuda=2, device_memory=10)
    with pytest.warns(UserWarning, match="more than the device's"):
        plan = resolve_with_objects({"strategy": Injected("ddp", options={"note": ATTACK})}, {}, machine, workload).plan
    write_page("plan.html", plan, Chart.of(workload.first_planner, plan.memory), None, None, [(ATTACK, [ATTACK])])
    assert Page("refused.html").text.count(ATTACK) == 1
    # The chart's title, the option, the warning, and the further block's heading and line.
    assert Page("plan.html").text.count(ATTACK) == 5
    assert "script" not in Page("refused.html").tags | Page("plan.html").tags


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--model", "14GB"], "is in bytes"),
        (["--model", "0B"], "not a whole number"),
        (["--model", "./absent"], "no size, no file or folder"),
        (["--model", "7B", "--batch", "4"], "as in --batch 4x2048"),
        (["--model", "7B", "--sbatch", "job.sh"], "--model does not work with --sbatch"),
        (["--optimizer", "sgd"], "no model"),
        (["--lora"], "no model"),
        (["--model", "7B", "--lora", "0"], "not a rank"),
        (["--html", "absent/plan.html"], "cannot be written"),
    ],
)
def test_bad_options_are_refused(explain, words, message):
    assert message in explain(*words, status=2).err


def test_a_size_is_explained_without_torch():
    words = ("explain", "--model", "7B", *CLUSTER, "--html", "plan.html")
    result = python("-X", "importtime", "-m", "accelerator_connector", *words)
    assert not {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()} & {"torch", "numpy", "rich"}


def config_folder(text, encoding="utf-8"):
    Path("model").mkdir(exist_ok=True)
    Path("model/config.json").write_bytes(text.encode(encoding))
    return "model"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hugging_face_folder_needs_only_its_config(explain, encoding):
    text = json.dumps({**GPT2, "dtype": "bfloat16", "attn_implementation": "flash_attention_2"}, indent=2).replace(
        "\n", "\r\n"
    )
    printed = json.loads(explain("--model", config_folder(text, encoding), "--json", *CLUSTER).out)["memory"]
    # GPT-2's published count, with its tied head counted once.
    assert printed["strategies"]["ddp"]["parameters"] == 4 * 124_439_808


def test_a_name_fetches_only_the_config(explain, mocker):
    config = f"{config_folder(json.dumps(GPT2))}/config.json"
    download = mocker.patch("huggingface_hub.hf_hub_download", return_value=config)
    assert "GPT2LMHeadModel (124.4M parameters)" in explain("--model", "openai-community/gpt2", *CLUSTER).out
    download.assert_called_once_with("openai-community/gpt2", "config.json")


def test_a_batch_of_tokens_adds_activations(explain):
    folder = config_folder(json.dumps({**GPT2, "n_layer": 1}))
    printed = json.loads(explain("--model", folder, "--batch", "4 x 512", "--json", "--machine", "cuda=1").out)
    logits = 4 * 512 * 50257 * 4
    assert 2 * logits < printed["memory"]["strategies"]["single_device"]["activations"] < 3 * logits


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is not JSON"),
        pytest.param('{"n_embd": ' + "9" * 5000 + "}", "is not JSON", id="endless-number"),
        ("[]", "has no model_type"),
        ('{"model_type": "LAMA"}', "Did you mean 'llama'"),
        ('{"model_type": "mine", "auto_map": {"AutoConfig": "code.Mine"}}', "own code is never run"),
        ('{"model_type": "gpt2", "n_layer": 1000000000}', "over the limit of 2,000 layers"),
        ('{"model_type": "gpt2", "n_embd": 7}', "No model can be built"),
    ],
)
def test_a_bad_config_is_refused(explain, text, message):
    assert message in explain("--model", config_folder(text), status=2).err
