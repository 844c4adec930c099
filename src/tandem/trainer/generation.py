"""The built-in engine on the ranks of a trainer, with the trainer's weights or a copy in its own layout."""

from tandem.config.trainer import TrainerLayout
from tandem.engine.completion import Stops
from tandem.engine.engine import engine_for
from tandem.engine.parallel import RankEngine
from tandem.model import loading
from tandem.model.build import check_tensor_plan, trial_model
from tandem.model.parallel_policy import ParallelPolicy
from tandem.model.policy import Policy
from tandem.model.sharding.limits import check_tensor_degree
from tandem.model.storage import Storage
from tandem.ranks import channel
from tandem.ranks.mesh import mesh_of
from tandem.trainer.worker import Worker

KEY = "generator.parallel.tensor"


class SharedEngine(RankEngine):
    """One rank's part of an engine beside the trainer. A copy of the weights exists only while it generates."""

    def __init__(self, worker: Worker) -> None:
        config = worker.config
        trained = worker.policy
        degree = config.generator.parallel.tensor
        with channel.agreed():
            check_tensor_degree(KEY, degree, config.model.name, trained.model.config)
        mesh = mesh_of(TrainerLayout(replicas=trained.mesh.ranks // degree, tensor=degree))
        if degree not in (1, trained.mesh.tensor.size):
            trial = loading.prepare(trial_model(trained.sharded.skeleton, trained.sharded.whole))
            check_tensor_plan(KEY, config.model.name, trial, trained.backend, mesh)

        self._trained = trained
        self._borrows = trained.mesh.shard.size == 1 and trained.mesh.tensor.size == degree
        self._weights = trained.sharded if self._borrows else trained.sharded.empty_copy(mesh)
        self._copy_weights()
        policy = (
            Policy(self._weights.model, trained.backend)
            if degree == 1
            else ParallelPolicy(self._weights, trained.backend)
        )
        policy.vision = trained.vision  # so that generation and training share each image's features
        worker.counted_policies.append(policy)
        super().__init__(engine_for(policy, Stops(frozenset(), None), config.generator), mesh)
        self.clear()

    def wake(self) -> None:
        self._copy_weights()
        super().wake()

    def clear(self, spare_bytes: float = 0) -> None:
        # Graphs would outlive a copy's weights. With collectives, they could also outlive a script's own process group.
        super().clear(spare_bytes if self._borrows and self.mesh.tensor.size == 1 else 0)
        if not self._borrows:
            self._weights.empty()

    def _copy_weights(self) -> None:
        if not self._borrows:
            self._trained.backend.kernels.release_memory()
            self._weights.fill(self._trained.sharded.whole, Storage(rounded_to=self._trained.backend.dtype))
