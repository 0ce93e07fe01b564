"""Runs the CLI for `python -m zerobit_service`."""

from zerobit_service.cli import main

if __name__ == "__main__":
    main()
