import time

started = time.time()  # the budget covers the imports too

import signal
import sys

from bench.on_gpu.command import main

signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it ends its workers
sys.exit(main(sys.argv[1:], started))
