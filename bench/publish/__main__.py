import argparse
from pathlib import Path

import bench.publish
from bench.publish.pages import publish

parser = argparse.ArgumentParser(prog="python -m bench.publish", description=bench.publish.__doc__)
parser.parse_args()
try:
    updated = publish(Path(__file__).parents[2])
except (ValueError, OSError) as error:
    parser.error(str(error))
print("\n".join(f"Updated {path}" for path in updated) or "The docs are up to date.")
