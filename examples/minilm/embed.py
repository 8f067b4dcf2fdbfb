"""Embeds sentences with what `build.py` wrote, where there is no PyTorch:

python -m venv small && small/bin/pip install numpy "tokenizers<1"
PYTHONPATH=out/minilm small/bin/python examples/minilm/embed.py "A dog barks." "A puppy yaps." "Rates rose."
"""

import sys
from pathlib import Path

import minilm
from tokenizers import Tokenizer

model = minilm.load()
tokenizer = Tokenizer.from_file(str(Path(minilm.__file__).with_name("tokenizer.json")))
tokenizer.enable_padding()
tokenizer.enable_truncation(256)


def embed(sentences):
    """A row of length 1 for each."""
    texts = tokenizer.encode_batch(sentences)
    return model([text.ids for text in texts], [text.attention_mask for text in texts])


if __name__ == "__main__":
    vectors = embed(sys.argv[1:])
    for sentence, similarity in zip(sys.argv[1:], vectors @ vectors[0], strict=True):
        print(f"{similarity:.5f}  {sentence}")
