"""examples/finetune.py, on a tiny Llama and on the real SmolLM2, against a plain PyTorch loop."""

import csv
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from accelerator_connector import ConfigurationError, launch
from tests.processes import ROOT

pytestmark = pytest.mark.preload("transformers")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
SCRIPT = ROOT / "examples" / "finetune.py"
WORDS = "the café’s rank sums its own gradient and then waits for all others".split()  # noqa: RUF001, SIM905
LINES = [" ".join(WORDS[(line + word) % len(WORDS)] for word in range(1 + line * 5 % 13)) for line in range(11)]
CHATS = [
    [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    for question, answer in zip(reversed(LINES), LINES, strict=True)
]
RECORDS = [{"messages": chat} for chat in CHATS]
TEMPLATE = (
    "{% for one in messages %}{{ one.role }} {{ one.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
STEP_SIZE, EPOCHS = 4, 2


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(SCRIPT))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder, vocabulary = tmp_path_factory.mktemp("tiny"), ["<end>", "user", "assistant", *WORDS]
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, "<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": len(vocabulary), "bos_token_id": 0, "eos_token_id": 0, "tie_word_embeddings": True}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, **tokens, num_key_value_heads=2, initializer_range=0.2)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return transformers.AutoTokenizer.from_pretrained(tiny)


def json_lines(records, line_end="\n"):
    return line_end.join(json.dumps(record, ensure_ascii=False) for record in records)


def finetune(model, output, options, strategy="single_device", devices=1):
    """Runs the script as `accelerator-connector run` would, and returns the losses by step."""
    Path("chats.jsonl").write_text(json_lines(RECORDS), encoding="utf-8")
    settings = f"--global-batch-size {STEP_SIZE} --epochs {EPOCHS} --accelerator cpu --strategy {strategy} {options}"
    words = [str(SCRIPT), "chats.jsonl", "--model", model, "--output", output, *settings.split()]

    def run_script():
        with mock.patch.object(sys, "argv", words):
            assert runpy.run_path(str(SCRIPT))["main"]() == 0

    run_script() if strategy == "single_device" else launch(run_script, devices=devices)
    logs = sorted(Path(output).glob("runs/*/metrics.csv"))
    return [float(row["loss"]) for log in logs for row in csv.DictReader(log.read_text().splitlines()) if row["loss"]]


def load(folder, trains=False):
    if Path(folder, "adapter_config.json").exists():
        return peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32, is_trainable=trains)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def train_plainly(start, learning_rate, steps=None):
    """Each chat alone and unpadded, summed over the tokens of a step's answers."""
    tokenizer, network = transformers.AutoTokenizer.from_pretrained(start), load(start, trains=True)
    optimizer = torch.optim.AdamW([one for one in network.parameters() if one.requires_grad], lr=learning_rate)
    order = torch.Generator().manual_seed(0)
    loader = torch.utils.data.DataLoader(CHATS, STEP_SIZE, shuffle=True, collate_fn=list, generator=order)
    losses = []
    for batch in [batch for _ in range(EPOCHS) for batch in loader][:steps]:
        total = count = 0
        for chat in batch:
            asked = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True).input_ids)
            tokens = tokenizer.apply_chat_template(chat, return_tensors="pt").input_ids
            logits = network(input_ids=tokens).logits[0, asked - 1 : -1]
            total += torch.nn.functional.cross_entropy(logits, tokens[0, asked:], reduction="sum")
            count += len(logits)
        (loss := total / count).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, network


def logits_of(network, folder):
    tokens = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(CHATS[2], return_tensors="pt")
    with torch.no_grad():
        return network(input_ids=tokens.input_ids).logits


def first_weights(model, lora):
    """A folder with what training starts from. Adapters are drawn at random, so a run without steps exports them."""
    if lora:
        finetune(model, "start", f"--lora {lora} --learning-rate 0 --max-steps 1")
    return "start" if lora else model


@pytest.mark.slow
@pytest.mark.parametrize("lora", [0, 2])
@pytest.mark.parametrize(
    "strategy", ["fsdp", pytest.param("deepspeed_stage_3", marks=pytest.mark.backend("deepspeed"))]
)
def test_a_run_that_is_resumed_on_other_ranks_exports_what_plain_pytorch_trains(tiny, strategy, lora, capfd):
    losses, network = train_plainly(first_weights(tiny, lora), 1e-2)
    options = f"--lora {lora} --learning-rate 1e-2"
    assert len(finetune(tiny, "out", f"{options} --max-steps 2 --prompt rank", strategy, devices=2)) == 2
    capfd.readouterr()
    assert finetune(tiny, "out", f"{options} --resume last --prompt rank") == pytest.approx(losses, abs=1e-4)
    assert Path("out/adapter_config.json").exists() == bool(lora)
    torch.testing.assert_close(logits_of(load("out"), "out"), logits_of(network, tiny), atol=1e-3, rtol=0)
    answer = network.generate(input_ids=torch.tensor([[1, 5, 0, 2]]), max_new_tokens=32)[0, 4:]
    assert transformers.AutoTokenizer.from_pretrained(tiny).decode(answer, True) in capfd.readouterr().out.splitlines()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_smollm2_follows_plain_pytorch_under_fsdp():
    """Downloads the model, 270 MB."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    losses, network = train_plainly(name, 5e-5, steps=2)
    assert finetune(name, "out", "--max-steps 2", "fsdp", devices=2) == pytest.approx(losses, abs=1e-3)
    torch.testing.assert_close(logits_of(load("out"), "out"), logits_of(network, name), atol=1e-2, rtol=0)


SAVED_AS = {
    "lines": json_lines(RECORDS),
    "windows": json_lines(RECORDS, " \r\n\r\n") + "\r\n",
    "old mac": json_lines(RECORDS, "\r"),
    "array": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "indented": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_gives_the_same_records_however_it_was_saved(example, encoding):
    for form, text in SAVED_AS.items():
        for path in map(Path, ("data.jsonl", "data.jsonl.txt")):
            path.write_bytes(text.encode(encoding))
            assert [record for _, record in example["read_records"](path)] == RECORDS, form
    Path("notes.txt").write_bytes("\r\n\r\n".join(LINES).encode(encoding))
    assert [record["text"] for _, record in example["read_records"](Path("notes.txt"))] == LINES


def turns(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": one} for index, one in enumerate(contents)]


@pytest.mark.parametrize(
    ("record", "learnt"),
    [
        ({"text": "the rank sums its own gradient"}, "the rank sums its own gradient <end>"),
        ({"Prompt": "the rank", "completion": " sums", "messages": None}, "sums <end>"),
        (
            {"messages": turns("the", "rank sums", "its", [{"type": "text", "text": "own"}])},
            "rank sums <end> own <end>",
        ),
        ({"messages": [*turns("the"), {**turns("", "rank")[1], "weight": 0}, *turns("its", "own")]}, "own <end>"),
        ({"id": 7, "prompt": "the", "system": "", "tools": [], "messages": turns("the", "own")}, "own <end>"),
        ({"prompt": turns("the", "rank", "sums"), "completion": turns("", "own")[1:]}, "own <end>"),
    ],
)
def test_each_token_of_an_answer_is_a_target_once_and_no_other(example, tokenizer, record, learnt):
    Path("data.jsonl").write_text(json.dumps(record))
    samples = example["read_samples"](Path("data.jsonl"), tokenizer, 3)
    targets = torch.cat([targets for _, targets in samples])
    assert tokenizer.convert_ids_to_tokens(targets[targets >= 0].tolist()) == learnt.split()
    assert all(len(tokens) <= 3 and (targets >= 0).any() for tokens, targets in samples)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "the rank"', "not JSON"),
        ("{'text': 'the'}", "not JSON"),
        ('"the rank"', "not an object"),
        ('{"question": "the"}', "only the fields ['question']"),
        ('{"completion": "the"}', "'prompt' is null"),
        ('{"text": " "}', "'text' is empty"),
        ('{"text": "\\ud83d"}', "surrogates"),
        ('{"messages": [{"role": "bot", "content": "the"}]}', "role 'bot'"),
        ('{"messages": [{"role": "user", "content": "the"}]}', "no answer"),
        ('{"prompt": "the", "text": "rank"}', "'prompt' would be left out"),
        ('{"prompt": "the", "completion": "own", "text": "rank"}', "'text' would be left out"),
        (json.dumps({"system": "sums", **RECORDS[0]}), "'system' would be left out"),
        (json.dumps({"prompt": turns("the"), "completion": turns("", "own")[1:], "tools": [{}]}), "'tools' would"),
        (json.dumps({"messages": [{"role": "assistant", "content": "", "tool_calls": [{}]}]}), "'tool_calls' would"),
        (json.dumps({"messages": [{"role": "assistant", "content": "the", "weight": 0.5}]}), "neither 0 nor 1"),
        (json.dumps({"messages": turns("the", "")}), "is empty"),
    ],
)
def test_a_bad_line_is_named(example, tokenizer, line, cause):
    Path("data.jsonl").write_text(f'{{"text": "the\u2028rank"}}\n\n{line}\n{{"text": "the"}}\n', encoding="utf-8")
    with pytest.raises(ConfigurationError, match=r"data\.jsonl, line 3: ") as refusal:
        example["read_samples"](Path("data.jsonl"), tokenizer, 8)
    assert cause in refusal.value.problem


@pytest.mark.parametrize(
    ("rest", "encoding", "word"),
    [("café", "cp1252", "café"), ("你好", "cp1252", "café"), ("the", "cp1251", "привет")],
)
def test_a_line_in_another_encoding_is_named(example, rest, encoding, word):
    Path("notes.txt").write_bytes(f"{rest}\r\n".encode() * 20 + word.encode(encoding))
    with pytest.raises(ConfigurationError, match="line 21: the byte"):
        example["read_records"](Path("notes.txt"))


@pytest.mark.slow
def test_only_a_resumed_run_replaces_an_export_and_it_takes_a_new_learning_rate(tiny):
    finetune(tiny, "out", "--max-steps 1 --learning-rate 1e-2")
    finetune(tiny, "other", "--max-steps 1")
    [other], files = Path("other").rglob("checkpoint.json"), sorted(Path("out").rglob("*"))
    for options in ("", "--lora 2", "--lora 2 --resume last", f"--resume {other.parent}"):
        with pytest.raises(ConfigurationError, match="already has a model"):
            finetune(tiny, "out", options)
    assert sorted(Path("out").rglob("*")) == files
    finetune(tiny, "out", "--max-steps 2 --resume last")
    expected = logits_of(train_plainly(tiny, 1e-2, steps=2)[1], tiny)
    finetune(tiny, "out", "--max-steps 3 --resume last --learning-rate 0")
    torch.testing.assert_close(logits_of(load("out"), "out"), expected, atol=1e-3, rtol=0)


def test_a_missing_empty_or_huge_file_is_refused(example):
    Path("empty.jsonl").write_text(" \n")
    with open("huge.jsonl", "wb") as huge:
        huge.truncate(201_000_000)
    for name, cause in {"absent.jsonl": "no file", "empty.jsonl": "holds no text", "huge.jsonl": "200 MB"}.items():
        with pytest.raises(ConfigurationError, match=cause):
            example["read_records"](Path(name))
