"""Speed and quality of torchmc beside its peers. Run the modules with ``python -m``."""
