"""Runs the built-in `judge` in a run, and stops the run if the judge stays down."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

from tandem.errors import TandemError
from tandem.rewards.batch import ScoringBatch
from tandem.rewards.llm_judge import FAULTS_KEYWORD, parse_template
from tandem.rewards.outcome import MetricLog, Outcome
from tandem.rewards.signature import Signature

logger = logging.getLogger(__name__)


class JudgeRunner:
    """Calls `judge` with its options, and counts the batches in a row for which it gave no score."""

    def __init__(self, function: partial[Any], key: str) -> None:
        """`key` is the reward's place in the config, for messages."""
        self._function = function
        self._key = key
        self._failed_batches = 0
        self._has_warned = False
        named = parse_template(function.keywords["prompt_template"]).columns
        columns = tuple(name.partition(".")[0] for name in named if name not in ("prompt", "completion"))
        # The options are bound, so they are not passed again. The columns are checked against the data.
        self.signature = replace(Signature.of(function), required=columns)

    def score(self, batch: ScoringBatch) -> Outcome:
        """Score the batch. The judge's errors are not a row's fault, so they are raised as they are."""
        outcome = Outcome()
        faults: list[str] = []
        call = batch.as_call(self.signature, {FAULTS_KEYWORD: faults, "log_metric": MetricLog(outcome)})
        outcome.accept(self._function(**call.keywords), len(batch))
        has_failed = len(faults) == len(batch)
        self._failed_batches = self._failed_batches + 1 if has_failed else 0
        if self._failed_batches >= self._function.keywords["max_failed_batches"]:
            raise TandemError(
                f"{self._key}: the judge has given no score for {self._failed_batches} batch(es) in a row "
                f"({faults[-1]}). Check the endpoint and the reward's args, and run the same command again."
            )
        if has_failed or (faults and not self._has_warned):
            self._has_warned = True
            logger.warning(f"{self._key}: {len(faults)} of {len(batch)} samples got no score ({faults[-1]}).")
        return outcome

    def close(self) -> None:
        """It holds nothing between batches."""
