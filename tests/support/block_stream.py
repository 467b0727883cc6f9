"""Run `runtime.stream` with a `BlockCounter` for every camera that sets its own `model`."""

from runtime import stream
from runtime.common.cli import run_command
from runtime.pipeline import counter_pool
from tests.support.sites import BlockCounter

if __name__ == "__main__":
    counter_pool.load_counter = lambda key: BlockCounter()
    run_command(stream.main)
