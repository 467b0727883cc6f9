"""Build the simulated driver into a directory, and print the environment variables that select it, as JSON.

python -m tests.simulated_gpu DIRECTORY
"""

import json
import sys
from pathlib import Path

from tests.simulated_gpu import build_driver

print(json.dumps(build_driver(Path(sys.argv[1]))))
