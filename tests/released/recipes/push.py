"""Merge if needed, check, and upload: python adapters/push.py DIR REPO_ID"""

import sys

from chunk_trl.cli import main

if __name__ == "__main__":
    sys.exit(main(["push", *sys.argv[1:]]))
