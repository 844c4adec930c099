"""Weights in the bodies of requests, which need no shared folder and no other port."""

from operator import methodcaller

from tandem.servers.clients.base import Version
from tandem.servers.fleet import Fleet
from tandem.servers.weights.weights import Weights
from tandem.trainer import tensor_format


class Upload:
    def __init__(self, fleet: Fleet, weights: Weights) -> None:
        self.fleet, self.weights = fleet, weights

    def send(self, version: Version) -> None:
        for bucket in self.weights.buckets("cpu"):
            self.fleet.on_all(methodcaller("upload", tensor_format.encode(bucket)))

    def close(self) -> None:
        """It keeps nothing."""
