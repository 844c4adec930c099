"""The callbacks through which the loop reports its events. The progress display and the trackers are callbacks too."""

from collections.abc import Sequence

from tandem.types import Group, Metrics, TrainerState


class Callback:
    """Receives the events of a run. Override the methods that you need.

    Set `state.should_stop` to end the run early; its model is still saved.
    """

    def on_start(self, state: TrainerState) -> None:
        """Before the first evaluation and the first step."""

    def on_update(self, state: TrainerState, metrics: Metrics) -> None:
        """After each optimizer update."""

    def on_step(self, state: TrainerState, metrics: Metrics, groups: list[Group]) -> None:
        """After each step, with its metrics and its samples."""

    def on_eval(self, state: TrainerState, metrics: Metrics, groups: list[Group]) -> None:
        """After each evaluation, with its metrics and its samples."""

    def on_end(self, state: TrainerState) -> None:
        """After the last step and evaluation, before the model is saved."""


class Callbacks(Callback):
    """Passes each event on to several callbacks, in order."""

    def __init__(self, members: Sequence[Callback]) -> None:
        self.members = members

    def on_start(self, state: TrainerState) -> None:
        for member in self.members:
            member.on_start(state)

    def on_update(self, state: TrainerState, metrics: Metrics) -> None:
        for member in self.members:
            member.on_update(state, metrics)

    def on_step(self, state: TrainerState, metrics: Metrics, groups: list[Group]) -> None:
        for member in self.members:
            member.on_step(state, metrics, groups)

    def on_eval(self, state: TrainerState, metrics: Metrics, groups: list[Group]) -> None:
        for member in self.members:
            member.on_eval(state, metrics, groups)

    def on_end(self, state: TrainerState) -> None:
        for member in self.members:
            member.on_end(state)
