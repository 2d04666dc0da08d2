"""Prove by inference that a model works: python adapters/check.py MODEL_DIR"""

import sys

from chunk_trl.cli import main

if __name__ == "__main__":
    sys.exit(main(["check", *sys.argv[1:]]))
