import os
import signal

import runner


class Halt(runner.Hook):
    def on_epoch_end(self, trainer):
        if os.environ.get("HALT") == trainer.run.folder.name and trainer.counter.epoch == 1:
            os.kill(os.getppid(), signal.SIGTERM)
            while not trainer.signal:
                pass
