"""Keeps a Loader's position in step with a Trainer's epochs, optimizer steps and checkpoints."""

import json
import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from feeder._client.position import LoaderPosition
from feeder._client.saved_state import encode_state
from feeder._core.errors import MismatchError
from feeder._transformers.inputs import LoaderInputs

log = logging.getLogger("feeder")

STATE_FILE = "loader_state.json"  # in users' checkpoints, so the name must never change


class TrainingRun:
    """The data of one call of `train`. Iterating over it gives the rest of the current epoch.

    The Trainer derives its epoch and batch from its count of optimizer steps, which is wrong once
    the number of ranks has changed. Here they come from the Loader's position.

    Attributes:
        first_epoch: the epoch in which this run starts.
        rows: how many rows this rank has read in this run.
    """

    def __init__(
        self,
        inputs: LoaderInputs,
        args: TrainingArguments,
        checkpoint: str | None,
        get_global_step: Callable[[], int],
    ) -> None:
        self.inputs = inputs
        self.rows = 0
        self._loader = loader = inputs.loader
        self._args = args
        self._get_global_step = get_global_step
        self._first_step = 0
        if checkpoint is None:
            # This warns if it discards a state that the user has loaded.
            loader.load_state_dict(encode_state(loader._position().start_of(0)))
        else:
            self._resume(Path(checkpoint))
        # Positions are kept here too, because a callback that peeks at a batch moves the Loader.
        self._read_to = self._trained_to = loader._position()
        self._reading_for = self._first_step  # the global step when a batch was last read
        self.first_epoch = self._read_to.epoch

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            if (step := self._get_global_step()) != self._reading_for:
                self._reading_for, self._trained_to = step, self._read_to
            self._read_to = self._loader._position()
            self.rows += len(batch.ids)
            yield self.inputs.convert(batch)

    def count_total(self) -> tuple[int, int]:
        """Return the numbers of epochs and of optimizer steps at which training will end."""
        per_epoch = self.count_updates(len(self._loader))
        # The global step at which the first epoch would have begun under the present layout.
        begun = self._first_step + self.count_updates(self._loader._steps_left()) - per_epoch
        if self._args.max_steps > 0:
            epochs = self.first_epoch + math.ceil((self._args.max_steps - begun) / per_epoch)
            return epochs, self._args.max_steps
        steps = math.ceil(self._args.num_train_epochs * per_epoch)
        return math.ceil(self._args.num_train_epochs), steps + begun - self.first_epoch * per_epoch

    def count_updates(self, batches: int) -> int:
        return math.ceil(batches / self._args.gradient_accumulation_steps)

    def begin_epoch(self, epoch: int) -> tuple[int, int]:
        """Move the Loader to an epoch. Return how many of its batches are done and are left."""
        loader, position = self._loader, self._current(self._read_to)
        if position.epoch != epoch or not position.done:
            position = loader._position().start_of(epoch)
        loader._get_tracker()._move_to(position)
        self._read_to = position
        left = loader._steps_left()
        # The Trainer can only begin at a whole optimizer step. This is exact unless the layout or
        # the accumulation has changed, and then it affects only the fraction of the logged epoch.
        updates = self.count_updates(max(len(loader) - left, 0))
        return updates * self._args.gradient_accumulation_steps, left

    def save(self, checkpoint: Path) -> None:
        """Save the position after the last optimizer step, without batches read for the next."""
        has_stepped = self._get_global_step() != self._reading_for
        position = self._current(self._read_to if has_stepped else self._trained_to)
        checkpoint.mkdir(parents=True, exist_ok=True)
        (checkpoint / STATE_FILE).write_text(json.dumps(encode_state(position)), encoding="utf-8")

    def _current(self, position: LoaderPosition) -> LoaderPosition:
        """Prefer the Loader's own position if it is at the same batch, since it knows a refresh."""
        own = self._loader._position()
        return own if own.is_at(position) else position

    def _resume(self, checkpoint: Path) -> None:
        saved = TrainerState.load_from_json(str(checkpoint / TRAINER_STATE_NAME))
        self._first_step, epoch = saved.global_step, int(saved.epoch or 0)
        file = checkpoint / STATE_FILE
        if file.exists() and not self._args.ignore_data_skip:
            try:
                self._loader.load_state_dict(json.loads(file.read_text(encoding="utf-8")))
            except (MismatchError, json.JSONDecodeError) as error:
                raise MismatchError(
                    f"Cannot resume from {file}: {str(error).rstrip('.')}. To skip that file and "
                    f"start epoch {epoch} again, set ignore_data_skip=True."
                ) from None
            return
        if not self._args.ignore_data_skip:
            log.warning(
                "%s has no %s, so the clips that were trained on are unknown. Training continues "
                "from the start of epoch %d.",
                *(checkpoint, STATE_FILE, epoch),
            )
        self._loader._get_tracker()._move_to(self._loader._position().start_of(epoch))
