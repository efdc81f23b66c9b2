"""The callback that lets a restarted job go on where it was."""

import os
from typing import Any

from kps.checkpoint.backup import Backup
from kps.checkpoint.files import CheckpointDirectory
from kps.frontends.keras import internals
from kps.frontends.keras.run import LoopCallback, Run
from kps.frontends.keras.weights_file import KerasWeightsFile
from kps.frontends.tensorflow import gfile
from kps.storage.directory import open_storage


class BackupAndRestore(LoopCallback):
    """Saves weights, optimizer state and position, and resumes from them in the next `fit`.

    Rank 0 writes. The job may resume with any number of workers, and one that has the files is
    enough. On SIGTERM the job saves and exits with status 143. Pass it on every worker, and give
    each `fit` of a script its own directory.

    `fit` raises a `kps.ConfigError` if another job is using the directory, if the checkpoint is of
    another model, or if three saves in a row or the last one fail. A save fails if the weights
    are not finite.

    Args:
        backup_dir: A path, or a URL such as `s3://bucket/run`.
        save_freq: `"epoch"`, or a number of batches.
        delete_checkpoint: Remove the checkpoints when `fit` has ended, as Keras's callback does.
    """

    resumes = True

    def __init__(
        self,
        backup_dir: str | os.PathLike[str],
        save_freq: str | int = "epoch",
        *,
        delete_checkpoint: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(backup_dir, str | os.PathLike) or not os.fspath(backup_dir).strip():
            raise ValueError(f"backup_dir must be a path or a URL, but is {backup_dir!r}.")
        if save_freq != "epoch" and (type(save_freq) is not int or save_freq < 1):
            raise ValueError(
                f"save_freq must be 'epoch' or a positive number of batches, but is {save_freq!r}."
            )
        self.backup_dir, self.save_freq = os.fspath(backup_dir), save_freq
        self.delete_checkpoint = delete_checkpoint
        self._note_batches(0)

    def configure(self, run: Run) -> None:
        if not run.trains:
            return
        self._note_batches(0)
        run.backup = Backup(
            CheckpointDirectory(self.backup_dir, open_storage(self.backup_dir, gfile.open_url)),
            run.replica,
            run.callbacks,
            KerasWeightsFile(run.replica, run.callbacks),
            each_epoch=self.save_freq == "epoch",
            deletes=self.delete_checkpoint,
        )

    def on_train_begin(self, logs: Any = None) -> None:
        if not self.run:
            raise TypeError("kps.callbacks.BackupAndRestore works only in a worker's model.fit.")

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if isinstance(self.save_freq, int) and self.run:
            seen = internals.batches_since_saving(self) + self.model.steps_per_execution
            is_due = seen >= self.save_freq
            if is_due and (self.model.stop_training or self.run.protocol.save()):
                seen = 0
            self._note_batches(seen)

    def _note_batches(self, count: int) -> None:
        """Keeps the count where `ModelCheckpoint` does, so that both saves are foreseen alike."""
        setattr(self, internals.batches_since_saving.name, count)
