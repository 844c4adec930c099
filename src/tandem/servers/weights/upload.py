"""Weights in the bodies of requests, which need no shared folder and no other port."""

from operator import methodcaller

import safetensors.torch

from tandem.servers.clients.base import Version
from tandem.servers.fleet import Fleet
from tandem.servers.weights.weights import WeightBuckets


class Upload:
    def __init__(self, fleet: Fleet, weights: WeightBuckets) -> None:
        self.fleet, self.weights = fleet, weights

    def send(self, version: Version) -> None:
        for bucket in self.weights.buckets("cpu"):
            self.fleet.on_all(methodcaller("upload", safetensors.torch.save(bucket)))

    def close(self) -> None:
        """It keeps nothing."""
