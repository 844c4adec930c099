"""The built-in engine for requests that come and go while it runs."""

from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass

from tandem.config.generator import GeneratorConfig
from tandem.engine.builtin import BuiltinGenerator
from tandem.engine.completion import Completion, Stops
from tandem.engine.decoder import Decoder, cache_budget, open_decoder
from tandem.engine.scheduler import Scheduler, rows_needed
from tandem.model.policy import Policy
from tandem.types import Request, Sample


@dataclass
class Order:
    request: Request
    result: Future[tuple[str | None, list[Sample]]]  # cancelled if the client goes away
    version: str | None = None

    def settle(self, outcome: list[Sample] | Exception) -> None:
        if not self.result.set_running_or_notify_cancel():
            return
        if isinstance(outcome, Exception):
            self.result.set_exception(outcome)
        else:
            self.result.set_result((self.version, outcome))


class Batcher:
    def __init__(self, policy: Policy, stops: Stops, config: GeneratorConfig) -> None:
        self.policy, self.stops, self.config = policy, stops, config
        self.waiting: deque[Order] = deque()
        self._running: list[tuple[Order, list[Completion]]] = []
        self._decoder: Decoder | None = None
        self._rows = 0

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self._running)

    def step(self) -> None:
        if not self.policy.mode.packed:  # such a model takes one group at a time
            order, generator = self.waiting[0], BuiltinGenerator(self.policy, self.stops, self.config)
            order.settle([] if order.result.cancelled() else generator.generate([order.request])[0])
            self.waiting.popleft()
            return
        self._admit()
        assert self._decoder is not None
        layout, decoding = self._scheduler.next_step()
        if layout:
            self._decoder.step(layout, decoding)
        self._deliver()

    def reset(self, error: Exception) -> None:
        """Fail every order, and drop all that was made from the present weights."""
        for order in (*self.waiting, *(order for order, _ in self._running)):
            order.settle(error)
        self.waiting.clear()
        self._running.clear()
        if self._decoder is not None:
            self._decoder.close()
        self._decoder, self._rows = None, 0

    def _admit(self) -> None:
        while self.waiting:
            request = self.waiting[0].request
            if (least := rows_needed(request, 1)) > self._rows:
                if self._running:
                    return
                self._open(least)
            group = [Completion(request, index) for index in range(request.samples)]
            self._scheduler.add([group])
            self._running.append((self.waiting.popleft(), group))

    def _open(self, least: int) -> None:
        """As in the trainer's process, a single sample may exceed the budget."""
        if self._decoder is not None:
            self._decoder.close()
        self._rows = max(least, cache_budget(self.policy, self.config))
        self._decoder = open_decoder(self.policy, self.stops, self._rows)
        self._scheduler = Scheduler([], self._rows, self.config.max_batch_size)

    def _deliver(self) -> None:
        unfinished = []
        for order, group in self._running:
            if order.result.cancelled():
                for completion in group:
                    completion.finish_reason = "length"
                self._scheduler.drop_finished()
            elif all(completion.finish_reason for completion in group):
                order.settle([completion.to_sample(0) for completion in group])
            else:
                unfinished.append((order, group))
        self._running = unfinished
