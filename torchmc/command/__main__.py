"""``python -m torchmc.command``, for where the ``torchmc`` script is not on the path."""

from torchmc.command import main

if __name__ == "__main__":
    raise SystemExit(main())
