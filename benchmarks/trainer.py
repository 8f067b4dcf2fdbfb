"""Transformers' `Trainer` on batches of varying length, with the model in eager and under `torch.compile`."""

import copy
import itertools
import tempfile
import time

import torch
import transformers

from benchmarks.timing import check_agreement, print_heading, print_means, print_row

_VOCABULARY, _BATCH, _STEPS, _ROUNDS = 8192, 8, 8, 3
_LENGTHS = (32, 129)
_SIZES = {"vocab_size": _VOCABULARY, "hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
_CONFIGS = {
    "Llama": {"intermediate_size": 704, "num_key_value_heads": 2},
    "GPT2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 1, "eos_token_id": 2},
    "Mixtral": {"intermediate_size": 256, "num_key_value_heads": 2, "num_local_experts": 8},
}


def _collate(rows):
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": tokens.where(tokens != 0, -100)}


class _Clock(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.start = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.seconds = time.perf_counter() - self.start


def _epoch(model, rows):
    """Its seconds, and each step's loss."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=_BATCH,
            num_train_epochs=1,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        clock = _Clock()
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, data_collator=_collate, callbacks=[clock])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return clock.seconds, torch.tensor([each["loss"] for each in trainer.state.log_history if "loss" in each])


def run(_names=()):
    columns = ("Model", "Eager (ms a step)", "Compiled (ms a step)", "First epoch, with its compile (s)")
    print_heading("Transformers' Trainer", *columns, "Against eager")
    ratios = {}
    for family, sizes in _CONFIGS.items():
        torch.manual_seed(0)
        torch.compiler.reset()
        lengths = torch.randint(*_LENGTHS, (_BATCH * _STEPS,)).tolist()
        rows = [torch.randint(1, _VOCABULARY, (length,)) for length in lengths]
        config = getattr(transformers, f"{family}Config")(**_SIZES, **sizes, use_cache=False)
        eager = transformers.AutoModelForCausalLM.from_config(config)
        eager.loss_type = "ForCausalLM"
        compiled = copy.deepcopy(eager)
        compiled.compile(backend="torchlower", dynamic=True)
        (_, expected), (first, losses) = _epoch(eager, rows), _epoch(compiled, rows)
        check_agreement(losses, expected)
        times = [_epoch(model, rows)[0] / _STEPS for _, model in itertools.product(range(_ROUNDS), (eager, compiled))]
        theirs, ours = min(times[::2]), min(times[1::2])
        ratios[family] = theirs / ours
        print_row(family, f"{1000 * theirs:.0f}", f"{1000 * ours:.0f}", f"{first:.0f}", f"{theirs / ours:.2f}x")
    print_means("Geometric mean", len(columns), [[ratio] for ratio in ratios.values()])
    return ratios


if __name__ == "__main__":
    run()
