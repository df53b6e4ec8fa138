"""Ray's own `ray up` and autoscalers, on machines that only note the commands that they are given."""

import copy
import json
import os
import shutil
import subprocess
import time
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from ray.autoscaler._private import commands, providers
from ray.autoscaler._private.autoscaler import StandardAutoscaler
from ray.autoscaler._private.load_metrics import LoadMetrics
from ray.autoscaler._private.local.node_provider import LocalNodeProvider
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.autoscaler.node_provider import NodeProvider
from ray.autoscaler.v2.autoscaler import Autoscaler
from ray.autoscaler.v2.instance_manager.config import FileConfigReader
from ray.core.generated import autoscaler_pb2, gcs_pb2

HEAD = "10.0.0.1"


class Cloud(NodeProvider):
    """A machine's id is its address."""

    def __init__(self):
        super().__init__({}, "kvrelay")
        self._tags, self._numbers = {}, count(1)

    def create_node(self, node_config, tags, count):
        for _ in range(count):
            self._tags[f"10.0.0.{next(self._numbers)}"] = dict(tags)

    def non_terminated_nodes(self, tag_filters):
        return [node for node, tags in list(self._tags.items()) if tag_filters.items() <= tags.items()]

    def node_tags(self, node_id):
        return self._tags[node_id]

    def set_node_tags(self, node_id, tags):
        self._tags[node_id] |= tags

    def is_running(self, node_id):
        return True

    def is_terminated(self, node_id):
        return False

    def internal_ip(self, node_id):
        return node_id

    external_ip = internal_ip


class Launch:
    """Runs `ray up`, with `folder` as every machine's home. It changes the environment, so patch that."""

    def __init__(self, cluster, folder):
        self._folder, self._cloud = folder, Cloud()
        self.starts = {}  # By address: the arguments of its `ray start`, and their environment.
        self._config = prepare_config(copy.deepcopy(cluster))
        validate_config(self._config)
        os.environ.update(HOME=str(folder), RAY_AUTH_TOKEN="token")
        os.environ.pop("RAY_UP_enable_autoscaler_v2", None)
        for path in ".config/kvrelay/secrets.env", ".ssh/id_ed25519", "dist/kvrelay.whl":
            (folder / path).parent.mkdir(parents=True)
            (folder / path).touch()
        self._config["file_mounts"]["~/kvrelay/dist"] = str(folder / "dist")
        with mock.patch.object(commands, "load_or_create_cluster_token", return_value="token"):  # Ray would keep it.
            commands.get_or_create_head_node(
                self._config, "", False, False, True, None, _provider=self._provider("own")
            )

    def autoscale(self, groups, machines):
        """Runs the autoscaler that the head's `ray start` chooses, until it has started that many, or time is up."""
        provider = self._provider("head")
        key = (json.dumps(self._config["provider"], sort_keys=True), self._config["cluster_name"])
        with mock.patch.dict(providers._provider_instances, {key: provider}):
            is_v2 = self.starts[HEAD].env.get("RAY_enable_autoscaler_v2") == "1"
            step = (self._second if is_v2 else self._first)(self._folder / "ray_bootstrap_config.yaml", groups)
            deadline = time.monotonic() + 30
            while (len(self.starts) <= machines or self._is_launching(provider)) and time.monotonic() < deadline:
                step()
                time.sleep(0.05)

    def _is_launching(self, provider):
        return not self.starts.keys() >= set(provider.non_terminated_nodes({}))

    def _first(self, file, groups):
        pending = [
            gcs_pb2.PlacementGroupTableData(strategy=strategy, bundles=[{"unit_resources": it} for it in bundles])
            for bundles, strategy in groups
        ]
        load = LoadMetrics()
        autoscaler = StandardAutoscaler(str(file), load, None, update_interval_s=0, max_failures=0)

        def step():
            for address in list(self.starts):
                load.update(address, address.encode(), {"CPU": 8}, {"CPU": 8}, 0, pending_placement_groups=pending)
            autoscaler.update()

        return step

    def _second(self, file, groups):
        reply = autoscaler_pb2.GetClusterResourceStateReply()
        state, env = reply.cluster_resource_state, self.starts[HEAD].env
        resources = {"CPU": 8, "node:__internal_head__": 1}
        state.node_states.add(
            node_id=b"head",
            instance_id=env["RAY_CLOUD_INSTANCE_ID"],
            ray_node_type_name=env["RAY_NODE_TYPE_NAME"],
            status="RUNNING",
            total_resources=resources,
            available_resources=resources,
        )
        for number, (bundles, strategy) in enumerate(groups):
            together = [{"affinity": {"label_name": f"_PG_{number}"}}] if strategy == "STRICT_PACK" else []
            requests = [{"resources_bundle": it, "placement_constraints": together} for it in bundles]
            state.pending_gang_resource_requests.add(requests=requests)
        gcs = SimpleNamespace(address=f"{HEAD}:6379", get_cluster_resource_state=reply.SerializeToString)
        autoscaler = Autoscaler("session", FileConfigReader(str(file)), gcs)

        def step():
            assert autoscaler.update_autoscaling_state() is not None

        return step

    def _provider(self, machine):
        os.environ["RAY_TMPDIR"] = str(self._folder / machine)  # The local provider's state is on each machine.
        settings = self._config["provider"]
        provider = LocalNodeProvider(settings, "kvrelay") if settings["type"] == "local" else self._cloud
        provider.get_command_runner = lambda _, address, *__: SimpleNamespace(
            run=lambda command, environment_variables=None, **_: self._run(address, command, environment_variables),
            run_rsync_up=self._copy if address == HEAD else lambda *_, **__: None,
            run_init=lambda **_: False,
        )
        return provider

    def _copy(self, source, target, options):
        target = Path(target).expanduser()
        target.parent.mkdir(exist_ok=True)
        (shutil.copytree if Path(source).is_dir() else shutil.copy)(source, target)

    def _run(self, address, command, variables):
        if "ray start" not in command:
            return
        env = {name: str(value) for name, value in (variables or {}).items()}
        env["SSH_CONNECTION"] = f"10.0.9.9 50000 {address} 22"
        script = f'ray() {{ echo "$@"; env; }}; {command}'
        arguments, *lines = subprocess.check_output(["bash", "-c", script], env=env, text=True).splitlines()
        self.starts[address] = SimpleNamespace(arguments=arguments.split(), env=dict(it.split("=", 1) for it in lines))
