"""``torchmc export``."""

from argparse import Namespace

from torchmc.command.outputs import refuse_overwriting, writing
from torchmc.export import to_onnx
from torchmc.heads import load


def run(options: Namespace) -> int:
    """Write a head as an ONNX model, and say what it takes and gives."""
    refuse_overwriting([options.output], [options.head])
    head = load(options.head)
    head = head.in_float32() if options.float32 else head
    with writing(options.output):
        signature = to_onnx(head, options.output)
    print(f"Wrote {options.output}: {signature}")
    return 0
