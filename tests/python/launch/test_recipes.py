"""The recipes of docs/clusters.md, as they stand there, under stand-ins for their schedulers."""

import collections
import contextlib
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import jobs
from ranks import in_soak, wait_until
from training import STEPS, train

PAGE = Path(__file__).parents[3] / "docs" / "clusters.md"

STAND_INS = {
    # Hands its arguments to the test, which forks the launcher, and exits with that one's status.
    "instep": """
        mkfifo "$CALLS/$$.status"
        printf '%s\\n' "$@" > "$CALLS/$$.part" && mv "$CALLS/$$.part" "$CALLS/$$.arguments"
        read -r status < "$CALLS/$$.status"
        exit "$status"
    """,
    # One task on each node. Its status is the highest of theirs.
    "srun": """
        for _ in $(seq "$SLURM_JOB_NUM_NODES"); do "$@" & tasks="$tasks $!"; done
        highest=0
        for task in $tasks; do wait "$task"; highest=$(($? > highest ? $? : highest)); done
        exit "$highest"
    """,
    "scontrol": """
        case "$*" in
            "show hostnames $SLURM_JOB_NODELIST") echo "$SLURM_JOB_NODELIST" | tr , '\\n' ;;
            "requeue $SLURM_JOB_ID") touch "$CALLS/requeued" ;;
            *) exit 1 ;;
        esac
    """,
}


def recipe(language):
    (text,) = re.findall(rf"^```{language}\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    return text


def script(strikes):
    """With dropout, so that the weights also show a wrong position or rank."""

    def on_step(run, job):
        jobs.note("step", step=run.step, rank=dist.get_rank())
        if dist.get_rank() == 0 and run.step in strikes and jobs.is_first(run.step):
            jobs.note("due", step=run.step)
            wait_until((jobs.current.folder / f"struck {run.step}").exists)

    def body(job, x, y, step):
        job.optimizer.zero_grad()
        (job.ddp(torch.nn.functional.dropout(x, 0.2)) - y).square().mean().backward()
        job.optimizer.step()

    return lambda: jobs.note("weights", bits=bits_of(train(body, on_step, checkpoint="out")))


def bits_of(state):
    return {name: repr(torch.as_tensor(value).tolist()) for name, value in state.items()}


class Cluster:
    """Runs shell commands. Each ``instep run`` in them becomes a launcher of ``job``.

    ``strikes`` maps a step to a function of the cluster, which is called when that step begins.
    """

    def __init__(self, job, strikes):
        self.job, self.strikes, self.calls = job, dict(strikes), job.folder / "calls"
        self.launchers = {}  # the running ones' numbers and processes, by their stand-in's pid
        self.names = {}  # what the cluster's DNS would resolve
        self._shells, self._hosts = [], 0
        for folder in ("calls", "bin", "shared"):
            (job.folder / folder).mkdir()
        for name, text in STAND_INS.items():
            (job.folder / "bin" / name).write_text(f"#!/bin/sh{text}")
            (job.folder / "bin" / name).chmod(0o755)

    def start(self, command, **variables):
        path = f"{self.job.folder / 'bin'}:{os.environ['PATH']}"
        environment = {"PATH": path, "CALLS": str(self.calls), **variables}
        self._shells.append(subprocess.Popen(command, env=environment, start_new_session=True))
        return self._shells[-1]

    def close(self):
        for shell in self._shells:
            if shell.poll() is None:
                os.killpg(shell.pid, signal.SIGKILL)
            shell.wait(10)

    def tick(self):
        for call in self.calls.glob("*.arguments"):
            command, *options, name = (self.names.get(w, w) for w in call.read_text().splitlines())
            assert (command, Path(name).name) == ("run", "train.py")
            call.unlink()
            launcher = self.job.add_host(*options, enter=self._enter)
            self.launchers[int(call.stem)] = self._hosts, launcher
            self._hosts += 1
        for pid, (_, launcher) in list(self.launchers.items()):
            if (status := launcher.exitcode) is not None:
                del self.launchers[pid]
                (self.calls / f"{pid}.status").write_text(
                    f"{128 - status if status < 0 else status}\n"
                )
        for step in self.strikes.keys() & {entry["step"] for entry in self.job.notes("due")}:
            self.strikes.pop(step)(self)
            (self.job.folder / f"struck {step}").touch()

    def _enter(self):
        os.chdir(self.job.folder / "shared")

    def await_any(self, shells):
        wait_until(lambda: self.tick() or any(shell.poll() is not None for shell in shells), 120)

    def weights(self):
        first, *others = (entry["bits"] for entry in self.job.notes("weights"))
        assert all(other == first for other in others)
        return first

    def steps(self):
        """Those that rank 0 has begun."""
        return [entry["step"] for entry in self.job.notes("step") if entry["rank"] == 0]


@contextlib.contextmanager
def cluster_for(folder, strikes, own_script=None):
    with (
        jobs.Job(folder, own_script or script(strikes)) as job,
        contextlib.closing(Cluster(job, strikes)) as cluster,
    ):
        yield cluster


# Slurm.


def sbatch_options():
    return dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", recipe("bash"), re.MULTILINE))


def free_job_id():
    """One from which the recipe makes a port that is free."""
    for number in range(os.getpid(), os.getpid() + 100):
        with contextlib.suppress(OSError), socket.create_server(("", 20000 + number % 10000)):
            return number
    pytest.fail("no port is free")


def sbatch(cluster, nodes):
    """Returns the batch script's status from each time that it ran."""
    assert sbatch_options()["ntasks-per-node"] == "1"
    variables = {"SLURM_JOB_ID": str(free_job_id()), "SLURM_JOB_NUM_NODES": str(nodes)}
    variables["SLURM_JOB_NODELIST"] = ",".join(["localhost"] * nodes)
    statuses, requeued = [], cluster.calls / "requeued"
    for _ in range(5):
        shell = cluster.start(["bash", "-c", recipe("bash")], **variables)
        cluster.await_any([shell])
        statuses.append(shell.returncode)
        if not (requeued.exists() and "requeue" in sbatch_options()):
            break
        requeued.unlink()
    return statuses


def warn_of_time_limit(cluster):
    """Only the tasks get the signal, and must pass it on."""
    name, _, seconds = sbatch_options()["signal"].partition("@")
    assert int(seconds) > int(re.findall(r"--grace-period (\d+)", recipe("bash"))[0])
    for _, launcher in cluster.launchers.values():
        os.kill(launcher.pid, signal.Signals[f"SIG{name}"])


def preempt(cluster):
    """Where Slurm tracks processes by their parents, every process of the step gets SIGTERM."""
    for host, _ in cluster.launchers.values():
        cluster.job.signal_host(host, signal.SIGTERM)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The weights on that many hosts."""
    found = {}

    def weights(hosts):
        if hosts not in found:
            with cluster_for(tmp_path_factory.mktemp("undisturbed"), {}) as cluster:
                assert sbatch(cluster, hosts) == [0]
                found[hosts] = cluster.weights()
        return found[hosts]

    return weights


@pytest.mark.parametrize("nodes", [in_soak(1), int(sbatch_options()["nodes"])])
def test_the_slurm_job_requeues_itself_and_ends_with_the_same_bits(nodes, undisturbed, tmp_path):
    with cluster_for(tmp_path, {3: warn_of_time_limit, 10: preempt}) as cluster:
        assert sbatch(cluster, nodes) == [143, 143, 0]
    assert cluster.steps() == list(range(STEPS))
    assert cluster.weights() == undisturbed(nodes)


def test_a_slurm_job_that_fails_is_not_requeued(tmp_path):
    with cluster_for(tmp_path, {}, lambda: train(lambda *_: 1 / 0, checkpoint="out")) as cluster:
        assert sbatch(cluster, 1) == [1]
    assert "ZeroDivisionError" in cluster.job.output()


# Kubernetes.


class Kubernetes:
    """The Job controller and the kubelets. A failed pod is replaced with no delay."""

    def __init__(self):
        yaml = pytest.importorskip("yaml")  # which the frameworks bring
        self.objects = {found["kind"]: found for found in yaml.safe_load_all(recipe("yaml"))}
        self.spec = self.objects["Job"]["spec"]
        self.pod = self.spec["template"]["spec"]
        (self.container,) = self.pod["containers"]
        self.failures = collections.Counter()  # that count against the limit, by index
        self.statuses = []
        self._pods, self._evicted = {}, set()

    def name_of_pod(self, index):
        name, service = self.objects["Job"]["metadata"]["name"], self.objects["Service"]
        assert self.spec["completionMode"] == "Indexed" and service["spec"]["clusterIP"] == "None"
        assert service["spec"]["selector"] == {"batch.kubernetes.io/job-name": name}
        assert service["metadata"]["name"] == self.pod["subdomain"]
        return f"{name}-{index}.{self.pod['subdomain']}"

    def run(self, cluster):
        """Until every index has succeeded."""
        cluster.names[f"{self.name_of_pod(0)}:29400"] = f"127.0.0.1:{jobs.free_port()}"
        command = self.container["command"] + self.container["args"]
        left = set(range(self.spec["completions"]))
        while left:
            for index in sorted(left - self._pods.keys())[: self.spec["parallelism"]]:
                self._pods[index] = cluster.start(command, JOB_COMPLETION_INDEX=str(index))
            cluster.await_any(self._pods.values())
            for index, pod in list(self._pods.items()):
                if pod.returncode is not None:
                    del self._pods[index]
                    self.statuses.append(pod.returncode)
                    left -= {index} if pod.returncode == 0 else set()
                    self.failures[index] += pod.returncode != 0 and not self._is_ignored(pod)
                    assert self.failures[index] <= self.spec["backoffLimitPerIndex"]

    def _is_ignored(self, pod):
        for rule in self.spec["podFailurePolicy"]["rules"]:
            conditions = [condition["type"] for condition in rule.get("onPodConditions", ())]
            is_disrupted = "DisruptionTarget" in conditions and pod in self._evicted
            if is_disrupted or pod.returncode in rule.get("onExitCodes", {}).get("values", ()):
                return rule["action"] == "Ignore"
        return False

    def _first_process(self, cluster, index):
        """Only that gets the kubelet's SIGTERM, and a shell would not pass it on."""
        assert self._pods[index].pid in cluster.launchers, "the launcher is not PID 1"
        return cluster.launchers[self._pods[index].pid]

    def evict(self, cluster, index):
        self._evicted.add(self._pods[index])
        os.kill(self._first_process(cluster, index)[1].pid, signal.SIGTERM)

    def kill(self, cluster, index):
        cluster.job.signal_host(self._first_process(cluster, index)[0], signal.SIGKILL)


def test_the_kubernetes_job_loses_no_step_to_evictions_and_counts_no_failure(undisturbed, tmp_path):
    kubernetes = Kubernetes()
    strikes = {3: lambda c: kubernetes.evict(c, 1), 10: lambda c: kubernetes.evict(c, 0)}
    with cluster_for(tmp_path, strikes) as cluster:
        kubernetes.run(cluster)
    assert kubernetes.statuses == [143, 143, 143, 143, 0, 0]
    assert kubernetes.failures.total() == 0
    assert cluster.steps() == list(range(STEPS))
    assert cluster.weights() == undisturbed(2)


def test_the_kubernetes_job_ends_with_the_same_bits_after_pods_are_killed(undisturbed, tmp_path):
    kubernetes = Kubernetes()
    strikes = {3: lambda c: kubernetes.kill(c, 1), 10: lambda c: kubernetes.kill(c, 0)}
    with cluster_for(tmp_path, strikes) as cluster:
        kubernetes.run(cluster)
    assert kubernetes.statuses.count(137) == 2
    assert cluster.steps().count(0) == 1
    assert cluster.weights() == undisturbed(2)


def test_a_pod_works_on_the_checkpoint_volume_and_has_time_to_save():
    kubernetes = Kubernetes()
    pod, container = kubernetes.pod, kubernetes.container
    mounts = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
    (volume,) = (v for v in pod["volumes"] if v["name"] == mounts[container["workingDir"]])
    claim = kubernetes.objects["PersistentVolumeClaim"]["metadata"]["name"]
    assert volume["persistentVolumeClaim"] == {"claimName": claim}
    (grace_period,) = re.findall(r"--grace-period (\d+)", container["args"][0])
    assert pod["terminationGracePeriodSeconds"] > int(grace_period)
