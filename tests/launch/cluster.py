"""A real Slurm of three nodes, each a host of `hosts.py`."""

import os
import shutil
import stat
import subprocess
import tempfile
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.launch.hosts import network_of
from tests.launch.processes import MARK, marked, wait_until

NODES = ("n1", "n2", "n3")
SETTINGS = """\
ClusterName=local
SlurmctldHost=login({controller})
SlurmctldPort=16817
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
TaskProlog={folder}/prolog
GresTypes=gpu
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
NodeName=n[1-3] CPUs=4 RealMemory=4000 {gres}
PartitionName=main Nodes=ALL Default=YES State=UP PriorityTier=1 GraceTime=120
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2 PreemptMode=OFF
"""
PROLOG = """\
#!/bin/sh
echo "$SLURM_JOB_ID $SLURMD_NODENAME ${{TANDEM_HEAD-none}} ${{CUDA_VISIBLE_DEVICES-unset}}" >> {folder}/tasks
"""


class Cluster:
    def __init__(self, folder, login):
        self.folder = folder
        self.enter = login.enter
        self.mark = uuid.uuid4().hex
        dropped = ("SLURM_", "GLOO_", "NCCL_", "CUDA_")
        self.variables = {key: value for key, value in os.environ.items() if not key.startswith(dropped)}
        self.variables["SLURM_CONF"] = str(folder / "slurm.conf")

    def gpus_seen(self, job):
        """CUDA_VISIBLE_DEVICES in each of a job's `tandem train` steps, by node."""
        tasks = (line.split() for line in (self.folder / "tasks").read_text().splitlines())
        return {node: visible for number, node, head, visible in tasks if number == job and head != "none"}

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
def running_cluster(gpus=0):
    """Each node has so many stand-in GPUs: device files that Slurm hands out, with nothing behind them."""
    for program in ("ip", "nsenter", "munged", "slurmctld", "slurmd", "sbatch"):
        assert shutil.which(program), f"{program} is missing: apt-get install slurm-wlm munge iproute2"
    with ExitStack() as undo:
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory()))  # short enough for a socket's path
        folder.chmod(0o755)
        login, *hosts = undo.enter_context(network_of("login", *NODES))
        cluster = Cluster(folder, login)
        settings = SETTINGS.format(folder=folder, controller=login.address, gres=f"Gres=gpu:{gpus}" if gpus else "")
        (folder / "slurm.conf").write_text(settings)
        (folder / "prolog").write_text(PROLOG.format(folder=folder))
        (folder / "prolog").chmod(0o755)
        for index in range(gpus):
            os.mknod(folder / f"gpu{index}", stat.S_IFCHR, os.makedev(0, index + 1))  # no driver has that major number
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{gpus - 1}]\n" if gpus else "")
        cluster.run("mungekey", "--create", f"--keyfile={folder}/munge.key")

        def start(*command, on=login):
            log = undo.enter_context((folder / "daemons.log").open("a"))
            daemon = subprocess.Popen([*on.enter, *command], env=cluster.variables, stdout=log, stderr=log)
            undo.callback(daemon.wait)
            undo.callback(daemon.terminate)

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "--foreground", f"--socket={folder}/munge.sock", "--origin=127.0.0.1", *files)
        assert wait_until((folder / "munge.sock").exists, 60), (folder / "daemons.log").read_text()
        start("slurmctld", "-D", "-c")
        for host in hosts:
            (folder / host.name).mkdir()
            start("slurmd", "-D", "-N", host.name, on=host)
        idle = ("sinfo", "--noheader", "--partition=main", "--states=idle", "--responding", "--format=%D")
        assert wait_until(lambda: cluster.run(*idle, check=False).stdout == "3\n"), (folder / "daemons.log").read_text()
        try:
            yield cluster
        finally:
            cluster.run("scancel", "--user=root", check=False)
            wait_until(cluster.is_empty, 60)
            for process in marked(cluster.mark):
                process.kill()
