"""A real Slurm of three nodes, in a network namespace that has nothing but loopback."""

import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.launch.processes import MARK, marked, wait_until

SETTINGS = """\
ClusterName=local
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
MessageTimeout=60
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n[1-3] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17001-17003] CPUs=4 RealMemory=4000
PartitionName=main Nodes=ALL Default=YES State=UP PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2 PreemptMode=OFF
"""


class Cluster:
    def __init__(self, folder, name):
        self.enter, self.mark = ["nsenter", f"--net=/run/netns/{name}"], name
        self.variables = {key: value for key, value in os.environ.items() if not key.startswith("SLURM_")}
        self.variables |= {"SLURM_CONF": str(folder / "slurm.conf"), "GLOO_SOCKET_IFNAME": "lo"}

    def run(self, *command, check=True, **variables):
        environment = {**self.variables, **variables, MARK: self.mark}  # which every process of a job inherits
        done = subprocess.run([*self.enter, *map(str, command)], env=environment, capture_output=True, text=True)
        assert done.returncode == 0 or not check, done.stderr
        return done

    def job(self, number):
        words = self.run("scontrol", "show", "job", number).stdout.split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def is_empty(self):
        return not self.run("squeue", "--noheader").stdout and not marked(self.mark)


@contextmanager
def running_cluster():
    name = f"tandem-{uuid.uuid4().hex[:8]}"
    for program in ("ip", "nsenter", "munged", "slurmctld", "slurmd", "sbatch"):
        assert shutil.which(program), f"{program} is missing: apt-get install slurm-wlm munge iproute2"
    with ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory()))  # short enough for a socket's path
        folder.chmod(0o755)
        subprocess.run(["ip", "netns", "add", name], check=True)
        undo.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
        cluster = Cluster(folder, name)
        cluster.run("ip", "link", "set", "lo", "up")
        cluster.run("ip", "addr", "add", "127.0.0.2/8", "dev", "lo")  # or getaddrinfo finds no usable address
        (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder))
        cluster.run("mungekey", "--create", f"--keyfile={folder}/munge.key")

        def start(*command):
            log = undo.enter_context((folder / "daemons.log").open("a"))
            daemon = subprocess.Popen([*cluster.enter, *command], env=cluster.variables, stdout=log, stderr=log)
            undo.callback(daemon.wait)
            undo.callback(daemon.terminate)

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "--foreground", f"--socket={folder}/munge.sock", "--origin=127.0.0.1", *files)
        assert wait_until((folder / "munge.sock").exists, 60), (folder / "daemons.log").read_text()
        start("slurmctld", "-D", "-c")
        for node in ("n1", "n2", "n3"):
            (folder / node).mkdir()
            start("slurmd", "-D", "-N", node)
        idle = ("sinfo", "--noheader", "--partition=main", "--states=idle", "--responding", "--format=%D")
        assert wait_until(lambda: cluster.run(*idle, check=False).stdout == "3\n"), (folder / "daemons.log").read_text()
        try:
            yield cluster
        finally:
            cluster.run("scancel", "--user=root", check=False)
            wait_until(cluster.is_empty, 60)
            for process in marked(name):
                process.kill()
