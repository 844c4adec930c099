"""What `tandem train` does on a node of a cluster."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack

from tandem.config.schema import Config
from tandem.launch.cluster.head import Head
from tandem.launch.cluster.member import Member
from tandem.launch.cluster.membership import Membership
from tandem.launch.launcher import no_launcher
from tandem.monitor.status_lines import StatusLines
from tandem.system import interrupts


def take_part(
    membership: Membership, model_digests: Mapping[str, str], run_the_loop: Callable[[Config, Head], None]
) -> None:
    """On the head, gather the nodes and run the loop. On another node, work for the head until its run ends."""
    if membership.is_spare:
        return
    with no_launcher():
        if membership.rank:
            with StatusLines(stderr=False):
                Member(membership, model_digests).run()
            return
        head = Head(membership, model_digests)
        with interrupts.caught(), ExitStack() as cleanup:
            cleanup.callback(head.wait_for_nodes_to_leave)
            cleanup.push(lambda _, error, __: head.end(error))
            with StatusLines(stderr=False):
                head.gather(cleanup)
            run_the_loop(head.config, head)
