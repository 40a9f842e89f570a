"""Fine-tunes GPT-2 on the lines of a text file, and exports a folder that `from_pretrained` loads.

python examples/finetune_gpt2.py notes.txt --strategy fsdp --devices 2
python examples/finetune_gpt2.py notes.txt --strategy deepspeed_stage_3 --devices 2 --epochs 2 --resume last
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import charset_normalizer
import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from accelerator_connector import ConfigurationError, Trainer, TrainModule, seed_everything

IGNORED = -100
LARGEST_FILE_MB = 200  # each rank holds all of the tokens
CONNECTOR_FLAGS = ("strategy", "devices", "accelerator", "num_nodes", "precision")


class LanguageModel(TrainModule):
    def __init__(self, network, learning_rate):
        super().__init__()
        self.network, self.learning_rate = network, learning_rate

    def training_step(self, batch, batch_idx):
        tokens, targets = batch
        # The padding is on the right, where causal attention never looks.
        logits = self.network(input_ids=tokens, use_cache=False).logits
        loss = cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED)
        count = (targets != IGNORED).sum()
        self.log("loss", loss, batch_size=count)
        # With a weight, every token counts the same, however the lines fall on ranks and batches.
        return {"loss": loss, "weight": count}

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.learning_rate)


def read_lines(path):
    if not path.is_file():
        raise ConfigurationError(f"There is no text file at {path}.", "Check the path.")
    if path.stat().st_size > LARGEST_FILE_MB * 1e6:
        raise ConfigurationError(f"{path} is larger than {LARGEST_FILE_MB} MB.", "Stream it from an IterableDataset.")
    text = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    lines = [line.strip() for line in str(text or "").splitlines() if line.strip()]
    if not lines:
        raise ConfigurationError(f"{path} holds no text that can be read.", "Save it as UTF-8, a passage a line.")
    return lines


def passages(lines, tokenizer, length):
    """Each line's tokens, cut so that every token is a target once."""
    end = [tokenizer.eos_token_id]
    encoded = (end + tokens + end for tokens in tokenizer(lines, add_special_tokens=False, verbose=False).input_ids)
    return [
        torch.tensor(line[start : start + length + 1]) for line in encoded for start in range(0, len(line) - 1, length)
    ]


def pad(batch):
    padded = partial(pad_sequence, batch_first=True)
    return padded([one[:-1] for one in batch]), padded([one[1:] for one in batch], padding_value=IGNORED)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a text file, a passage a line")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--output", type=Path, default="finetuned", help="gets the model, its logs and checkpoints")
    parser.add_argument("--resume", help="a checkpoint from any strategy, or 'last'")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--max-steps", type=int, default=-1)
    parser.add_argument("--global-batch-size", type=int, default=16, help="passages in a step, over all ranks")
    parser.add_argument("--batch-size", type=int, default=2, help="passages that a rank takes at once")
    parser.add_argument("--length", type=int, default=128, help="the most tokens in a passage")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--no-dropout", action="store_true", help="makes runs at other world sizes comparable")
    for flag in CONNECTOR_FLAGS:
        parser.add_argument("--" + flag.replace("_", "-"))
    return parser.parse_args()


def load(name):
    try:
        return AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name).train()
    except (OSError, ValueError) as error:
        raise ConfigurationError(f"--model {name} cannot be loaded: {error}", "Check the name or folder.") from None


def main():
    arguments = parse_arguments()
    trainer = Trainer(
        max_epochs=arguments.epochs,
        max_steps=arguments.max_steps,
        global_batch_size=arguments.global_batch_size,
        gradient_clip_val=1.0,
        log_every_n_steps=1,
        default_root_dir=arguments.output,
        **{flag: value for flag in CONNECTOR_FLAGS if (value := getattr(arguments, flag)) is not None},
    )
    lines = read_lines(arguments.text.expanduser())
    seed_everything(0)
    tokenizer, network = load(arguments.model)
    if not 0 < arguments.length <= (longest := network.config.max_position_embeddings):
        raise ConfigurationError(f"--length {arguments.length} does not suit the model.", f"Use 1 to {longest}.")
    for layer in network.modules():
        if arguments.no_dropout and isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0

    data = passages(lines, tokenizer, arguments.length)
    loader = DataLoader(data, batch_size=arguments.batch_size, shuffle=True, collate_fn=pad)
    trainer.fit(LanguageModel(network, arguments.learning_rate), loader, ckpt_path=arguments.resume)

    # After fit, the model is a plain one with the trained weights, whatever the strategy.
    if trainer.is_global_zero:
        network.save_pretrained(trainer.default_root_dir)
        tokenizer.save_pretrained(trainer.default_root_dir)
        print(f"saved {trainer.default_root_dir}; the losses are in {trainer.log_dir}/metrics.csv")


if __name__ == "__main__":
    try:
        main()
    except ConfigurationError as refusal:
        print(f"error: {refusal}", file=sys.stderr)
        sys.exit(2)
