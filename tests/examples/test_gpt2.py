"""examples/finetune_gpt2.py, on a tiny GPT-2 and on the real distilgpt2, against a plain PyTorch loop."""

import csv
import runpy
import sys
from pathlib import Path

import pytest
import torch

from accelerator_connector import ConfigurationError, launch
from tests.processes import ROOT

transformers = pytest.importorskip("transformers")
SCRIPT = ROOT / "examples" / "finetune_gpt2.py"
WORDS = "the café’s rank sums its own gradient and then waits for all others".split()  # noqa: RUF001, SIM905
LINES = [" ".join(WORDS[(line + word) % len(WORDS)] for word in range(1 + line * 5 % 13)) for line in range(11)]
STEP_SIZE, EPOCHS, LEARNING_RATE = 4, 2, 1e-3
SHARDED = ["ddp_sharded", "fsdp", pytest.param("deepspeed_stage_3", marks=pytest.mark.backend("deepspeed"))]


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(SCRIPT))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = tmp_path_factory.mktemp("tiny")
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(["<end>", *WORDS])}, "<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)
    sizes = {"vocab_size": len(WORDS) + 1, "n_positions": 128, "n_embd": 16, "n_layer": 2, "n_head": 2}
    torch.manual_seed(0)
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return str(folder)


def finetune(model, output, *arguments, strategy="single_device", learning_rate=LEARNING_RATE):
    """Runs the script as `accelerator-connector run` would, and returns the losses by step."""
    Path("text.txt").write_text("\n".join(LINES), encoding="utf-8")
    settings = f"--no-dropout --global-batch-size {STEP_SIZE} --epochs {EPOCHS} --learning-rate {learning_rate}"
    words = ["text.txt", "--model", model, "--output", output, "--strategy", strategy, *settings.split(), *arguments]

    def run_script():
        sys.argv = [str(SCRIPT), *words, "--accelerator", "cpu"]
        runpy.run_path(str(SCRIPT), run_name="__main__")

    arguments_before = sys.argv
    try:
        run_script() if strategy == "single_device" else launch(run_script, devices=2)
    finally:
        sys.argv = arguments_before
    logs = sorted(Path(output).glob("runs/*/metrics.csv"))
    return [float(row["loss"]) for log in logs for row in csv.DictReader(log.read_text().splitlines()) if row["loss"]]


def train_plainly(name, learning_rate=LEARNING_RATE, steps=None):
    """Each line alone and unpadded, summed over a step's tokens."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    network = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    optimizer = torch.optim.AdamW(network.parameters(), lr=learning_rate)
    end = [tokenizer.eos_token_id]
    lines = [torch.tensor([end + tokenizer(line).input_ids + end]) for line in LINES]
    loader = torch.utils.data.DataLoader(lines, STEP_SIZE, shuffle=True, collate_fn=list)
    losses = []
    for batch in [batch for _ in range(EPOCHS) for batch in loader][:steps]:
        counts = [line.shape[1] - 1 for line in batch]
        each = [network(line, labels=line).loss * count for line, count in zip(batch, counts, strict=True)]
        (loss := sum(each) / sum(counts)).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, network


def assert_exported(folder, wanted):
    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(LINES[2], return_tensors="pt").input_ids
    assert network.lm_head.weight is network.transformer.wte.weight
    torch.testing.assert_close(network(tokens).logits.softmax(-1), wanted(tokens).logits.softmax(-1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("strategy", ["single_device", *SHARDED])
@pytest.mark.slow
def test_the_loss_curve_and_the_export_are_those_of_plain_pytorch(tiny, strategy):
    losses, network = train_plainly(tiny)
    assert finetune(tiny, "out", strategy=strategy) == pytest.approx(losses, abs=1e-4)
    assert_exported("out", network)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("ddp_sharded", "fsdp"),
        pytest.param("deepspeed_stage_3", "single_device", marks=pytest.mark.backend("deepspeed")),
    ],
)
def test_a_run_resumes_under_another_strategy(tiny, first, second):
    losses, network = train_plainly(tiny)
    assert len(finetune(tiny, "out", "--max-steps", "2", strategy=first)) == 2
    assert finetune(tiny, "out", "--resume", "last", strategy=second) == pytest.approx(losses, abs=1e-4)
    assert_exported("out", network)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_distilgpt2_follows_plain_pytorch_under_fsdp():
    """Downloads the model, 350 MB."""
    name = "distilbert/distilgpt2"
    losses, network = train_plainly(name, 5e-5, steps=3)
    found = finetune(name, "out", "--max-steps", "3", strategy="fsdp", learning_rate=5e-5)
    assert found == pytest.approx(losses, abs=1e-3)
    assert_exported("out", network)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r", " \r\n\r\n"])
def test_a_file_gives_the_same_lines_however_it_was_saved(example, encoding, line_end):
    Path("text.txt").write_bytes(line_end.join(LINES).encode(encoding))
    assert example["read_lines"](Path("text.txt")) == LINES


def test_a_missing_empty_or_huge_file_is_refused(example):
    Path("empty.txt").write_text(" \n")
    with open("huge.txt", "wb") as huge:
        huge.truncate(201_000_000)
    for name, cause in {"absent.txt": "no text file", "empty.txt": "holds no text", "huge.txt": "200 MB"}.items():
        with pytest.raises(ConfigurationError, match=cause):
            example["read_lines"](Path(name))


def test_a_long_line_is_cut_with_every_token_a_target_once(example, tiny):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    parts = example["passages"]([" ".join(WORDS)], tokenizer, 5)
    assert [token for part in parts for token in part[1:].tolist()] == [*range(1, len(WORDS) + 1), 0]
    assert max(map(len, parts)) == 6
