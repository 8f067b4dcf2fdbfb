"""Builds MiniLM, with its pooling, for `embed.py`: python examples/minilm/build.py out/minilm"""

import sys

import torch
from transformers import AutoModel, AutoTokenizer

import torchlower

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class Embedder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(NAME).eval()

    def forward(self, input_ids, attention_mask):
        states = self.encoder(input_ids, attention_mask).last_hidden_state
        return torch.nn.functional.normalize((states * attention_mask[..., None]).sum(1))


def build(folder):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    texts = tokenizer(["An example.", "A longer example."], padding=True, return_tensors="pt")
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    examples = texts["input_ids"], texts["attention_mask"]
    folder = torchlower.build(Embedder(), examples, folder, dynamic_shapes=(sizes, sizes), name="minilm")
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))


if __name__ == "__main__":
    build(sys.argv[1])
