"""The same as `angaug train`. With no arguments it runs the demo."""

import sys

from angaug.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
