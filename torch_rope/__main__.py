import sys

from torch_rope.cli import main

if __name__ == "__main__":
    sys.exit(main())
