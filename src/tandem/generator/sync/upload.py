"""Weights in the bodies of requests, which need no shared folder and no other port."""

from operator import methodcaller

from tandem import tensor_format
from tandem.generator.engines.base import Version
from tandem.generator.remote.fleet import Fleet
from tandem.generator.sync.weights import Weights


class Upload:
    def __init__(self, fleet: Fleet, weights: Weights) -> None:
        self.fleet, self.weights = fleet, weights

    def send(self, version: Version) -> None:
        for bucket in self.weights.buckets("cpu"):
            self.fleet.on_all(methodcaller("upload", tensor_format.encode(bucket)))

    def close(self) -> None:
        """It keeps nothing."""
