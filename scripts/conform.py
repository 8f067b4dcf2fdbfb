"""`torchlower conform`, with the engines "upstream" and "stock-iree", which run Linalg text as its users would."""

from scripts import stock_iree, upstream_mlir  # noqa: F401  (they register the engines)
from torchlower.cli.conform import conform

if __name__ == "__main__":
    conform()
