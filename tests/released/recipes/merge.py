"""Merge an adapter into its base: python adapters/merge.py ADAPTER_DIR OUT_DIR"""

import sys

from chunk_trl.cli import main

if __name__ == "__main__":
    sys.exit(main(["merge", *sys.argv[1:]]))
