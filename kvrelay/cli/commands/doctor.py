"""`kvrelay doctor`: runs diagnostics on the running cluster, or else on a trial cluster with a tiny random model."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rich.table import Table
from rich.text import Text

from kvrelay.benchmarks.harness.random_model import TINY_LLAMA, write_checkpoint
from kvrelay.cli.commands.find_cluster import find_controller, not_found
from kvrelay.cli.flags.admin_settings import ClusterChoice
from kvrelay.cli.terminal.progress import Progress
from kvrelay.cli.terminal.results import plain_console
from kvrelay.cli.terminal.safe_text import one_line
from kvrelay.cli.terminal.signals import StopSignals
from kvrelay.core.config import ServeConfig, flag_name
from kvrelay.core.config_sources import load_config
from kvrelay.core.errors import StartupError
from kvrelay.core.ports import held_port
from kvrelay.core.protocol.membership import Member, Membership
from kvrelay.core.vllm.arguments import flags_in
from kvrelay.core.vllm_settings import field_for
from kvrelay.deploy.admin import outcome
from kvrelay.deploy.cluster import open_cluster
from kvrelay.deploy.launch.launch_config import prepare
from kvrelay.deploy.runtime.diagnostics import PACKAGES, SLOW_KERNELS, VLLM_PACKAGES

Facts = Mapping[str, dict[str, str] | str]  # By rank (w0, w0.1, ...): its diagnostics, or why it gave none.

# Small weights, and blocks of 2 MiB in 16 bits, as an 8B model's are: a link's speed depends on their size.
_TRIAL_MODEL = TINY_LLAMA | {
    "num_hidden_layers": 32,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
_TRIAL = {
    "load_format": "dummy",
    "ingress": "direct",
    "port": 0,
    "kv_blocks": 64,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
}
_BATCH_LIMITS = {"max_num_seqs", "max_num_batched_tokens"}  # vLLM checks one against the other.
_ONLY_MLX5 = "Its wheel brings only mlx5's. With no other card, KV blocks cross between nodes by TCP."
_LEAST_SHARED_MIB = 1024  # Each of vLLM's queues between ranks takes up to 240 MiB. Docker's default is 64.
_COLOURS = {"ok": "green", "note": "yellow", "FAIL": "bold red"}


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "FAIL"]
    subject: str
    text: str


def run_doctor(choice: ClusterChoice, trial_flags: Mapping[str, Any]) -> int:
    with Progress() as progress:
        membership, facts = _diagnose_running(choice, trial_flags) or _diagnose_trial(choice, trial_flags, progress)
    found = list(findings(membership, facts))
    table = Table(box=None, show_header=False, pad_edge=False)
    for verdict, subject, text in found:
        table.add_row(Text(verdict, _COLOURS[verdict]), Text(one_line(subject)), Text(one_line(text)))
    console, failures = plain_console(stderr=False), sum(finding.verdict == "FAIL" for finding in found)
    console.print(table)
    console.print(f"{failures} check(s) failed." if failures else "No check failed.")
    return int(failures > 0)


def findings(membership: Membership, facts: Facts) -> Iterator[Finding]:
    answers = {name: answer for name, answer in facts.items() if isinstance(answer, dict)}
    with_vllm = {name: answer for name, answer in answers.items() if "vllm problem" in answer}
    yield from _version_findings(["python", *PACKAGES], answers)
    yield from _version_findings(VLLM_PACKAGES, with_vllm)
    for worker in membership.workers:
        for name in [it for it in facts if it.partition(".")[0] == worker.id] or [worker.id]:
            if name in answers:
                yield from _rank_findings(name, worker, answers[name])
            else:
                yield Finding("FAIL", name, f"Not examined: {facts.get(name) or f'it is {worker.state}'}.")
    if membership.warning and not any(link.problem for link in membership.links):
        yield Finding("FAIL", "cluster", membership.warning)
    if with_vllm:
        yield from _vllm_findings(membership, with_vllm)
    if membership.links or not with_vllm:
        yield from _link_findings(membership, answers)


def _version_findings(packages: list[str], answers: Mapping[str, dict[str, str]]) -> Iterator[Finding]:
    for package in packages:
        users: dict[str, list[str]] = {}
        for name, answer in answers.items():
            users.setdefault(answer.get(package, "not installed"), []).append(name)
        if len(users) > 1:
            yield Finding("FAIL", package, "; ".join(f"{it} on {', '.join(names)}" for it, names in users.items()))
        elif users:
            yield Finding("note" if "not installed" in users else "ok", package, *users)


def _rank_findings(name: str, worker: Member, facts: dict[str, str]) -> Iterator[Finding]:
    place = f"{facts.get('node', worker.node)}: {facts.get('device', worker.device)}"
    visible = f"; sees GPUs {facts['visible gpus']}" if facts["visible gpus"] else ""
    text = f"{worker.role} on {place} ({facts['hardware']}), {facts['dtype']}{visible}"
    yield Finding("ok", name, text)
    if (kernels := facts.get("kernels")) == SLOW_KERNELS:
        yield Finding("note", name, f"Kernels: {kernels}. With GCC on its node, it would build faster ones.")
    elif kernels:
        yield Finding("ok", name, f"Kernels: {kernels}")
    if int(facts["niceness"]) > 0:
        yield Finding("note", name, f"Its niceness is {facts['niceness']}. Start Ray with RAY_worker_niceness=0.")
    if missed := facts.get("rdma missed"):
        yield Finding("note", name, f"NIXL has no driver for the RDMA card(s) {missed}. {_ONLY_MLX5}")


def _vllm_findings(membership: Membership, answers: Mapping[str, dict[str, str]]) -> Iterator[Finding]:
    """Each is given once for a node, however many ranks it has."""
    workers = {worker.id: worker for worker in membership.workers}
    ranks = [(worker, facts) for name, facts in answers.items() if (worker := workers.get(name.partition(".")[0]))]
    placed = [(facts.get("node", worker.node), facts) for worker, facts in ranks]
    on_gpus = any(worker.device.startswith("cuda") for worker, _ in ranks)
    needs_rdma = on_gpus and len({node for node, _ in placed}) > 1
    yield from dict.fromkeys(it for node, facts in placed for it in _vllm_node_findings(node, facts, needs_rdma))
    yield Finding("note", "links", "vLLM's are not measured. A reply's transfer_ms says how long its hand-off took.")


def _vllm_node_findings(node: str, facts: dict[str, str], needs_rdma: bool) -> Iterator[Finding]:
    if problem := facts["vllm problem"]:
        yield Finding("FAIL", node, f"A worker could not start here again. {problem}")
    if cache := facts["unwritable cache"]:
        yield Finding("FAIL", node, f"vLLM cannot write to {cache}. Set HOME or VLLM_CACHE_ROOT where Ray starts.")
    if missed := facts["compilers missed"]:
        yield Finding("note", node, f"It has no {missed}, and vLLM compiles some models' kernels as it starts.")
    if (mib := int(facts.get("shared memory mib", _LEAST_SHARED_MIB))) < _LEAST_SHARED_MIB:
        yield Finding("note", node, f"/dev/shm has {mib} MiB, too little for several ranks. Give it 2 GiB a GPU.")
    if needs_rdma and not facts["rdma"]:
        yield Finding("note", node, "It has no RDMA device in /dev/infiniband, so it reaches other nodes by TCP.")
    elif needs_rdma and facts["memlock"] != "unlimited":
        yield Finding("note", node, f"It may lock {facts['memlock']}. RDMA needs IPC_LOCK, or `ulimit -l unlimited`.")


def _link_findings(membership: Membership, facts: Mapping[str, dict[str, str]]) -> Iterator[Finding]:
    workers = {worker.id: worker for worker in membership.workers}
    links = [link for link in membership.links if {link.source, link.target} <= workers.keys()]  # One may have left.
    for link in links:
        source, target = workers[link.source], workers[link.target]
        apart = source.node != target.node
        subject = f"{link.source} to {link.target}"
        text = f"{link.transport}, {link.gb_per_s:.2f} GB/s, {'between nodes' if apart else 'within a node'}"
        if not link.problem:
            yield Finding("ok", subject, text)
            continue
        matters = membership.unfit or target.device.startswith("cuda") or not link.gb_per_s
        yield Finding("FAIL" if matters else "note", subject, f"{text}. The link {link.problem}.")
        if matters and link.transport == "nixl" and (own := facts.get(link.target)):
            advice = _advice(own, facts.get(link.source, {}), apart=apart)
            yield Finding("note", subject, f"{advice} UCX has {own['ucx'] or 'no settings'}.")
    if not links:
        yield Finding("note", "links", "None was measured. That takes a prefill and a decode worker that hand KV over.")


def _advice(facts: dict[str, str], source: dict[str, str], *, apart: bool) -> str:
    if not apart:
        return "CUDA IPC needs both workers in one container or PID namespace, and peer access between their GPUs."
    for end, its in ("reader", facts), ("source", source):
        if missed := its.get("rdma missed"):
            return f"NIXL has no driver for the {end}'s {missed}. Use mlx5 cards, or put both roles on one node."
    if not facts["rdma"]:
        return "The reader has no RDMA device in /dev/infiniband. Give it one, or put both roles on one node."
    return f"The reader has {facts['rdma']}, and may lock {facts['memlock']}. RDMA needs IPC_LOCK and GPUDirect."


def _diagnose_running(choice: ClusterChoice, trial_flags: Mapping[str, Any]) -> tuple[Membership, Facts] | None:
    with find_controller(choice) as controller:
        if controller is None:
            if choice.port or choice.url:
                raise not_found(choice)
            return None
        if given := [name for name, value in trial_flags.items() if value is not None]:
            raise StartupError(f"{flag_name(given[0])} is for a trial, and a cluster is running. Use another --name.")
        return _diagnose(controller)


def _diagnose_trial(choice: ClusterChoice, flags: Mapping[str, Any], progress: Progress) -> tuple[Membership, Facts]:
    progress.show(f"No cluster named {choice.name!r} is running, so a trial one starts")
    with StopSignals() as signals, tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        write_checkpoint(Path(folder), _TRIAL_MODEL)
        own = {"model": folder, "ray_address": choice.ray_address, "name": f"doctor-{choice.name}"[:63]}
        trial = _trial_settings(load_config({**flags, **own}, {}))
        launch = prepare(stack.enter_context(held_port(load_config({**flags, **trial, **own}, {})))).shipping()
        cluster = stack.enter_context(open_cluster(launch, progress.console.print, signals.interruptible))
        signals.interruptible(partial(cluster.start, progress.show))
        return signals.interruptible(partial(_diagnose, cluster.controller))


def _trial_settings(config: ServeConfig) -> dict[str, Any]:
    """Without the limits that the user has given among vLLM's flags, since those may not be given twice."""
    given = {field_for(name) for name in flags_in(config.vllm_args_of("prefill") + config.vllm_args_of("decode"))}
    if given & _BATCH_LIMITS:
        given |= _BATCH_LIMITS
    return {field: value for field, value in _TRIAL.items() if field == "load_format" or field not in given}


def _diagnose(controller: Any) -> tuple[Membership, Facts]:
    membership, facts = outcome(controller, controller.diagnose.remote(), lambda _: None)
    return membership, facts
