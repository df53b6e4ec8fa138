"""What KubeRay 1.7's operator makes of a RayService's cluster, as read in its common/pod.go and utils/util.go.

It covers the fields that the chart can render.
"""

import copy
import math

from ray.autoscaler._private.kuberay.utils import parse_quantity

CLUSTER, NAMESPACE = "llm-test", "default"
HEAD_SERVICE = f"{CLUSTER}-head-svc.{NAMESPACE}.svc.cluster.local"
OVERLOOKED_IN_PODS = ("tolerations", "schedulingGates")
_SHELL = ["/bin/bash", "-c", "--"]


def compared(cluster):
    """The part of `rayClusterConfig` that it hashes. A change starts a second cluster, and no other reaches a pod."""
    cluster = copy.deepcopy(cluster)
    cluster.pop("upgradeStrategy", None)
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        for field in ("replicas", "minReplicas", "maxReplicas", "scaleStrategy"):
            group.pop(field, None)
        for field in OVERLOOKED_IN_PODS:
            group["template"]["spec"].pop(field, None)
    return cluster


def ray_container(release, group, pod_name):
    """Its command, and its variables. One from a Secret is left as a reference."""
    cluster, container = release.cluster, release.container(group)
    head = "127.0.0.1" if group == "head" else HEAD_SERVICE
    start = _ray_start(release, group)
    defaults = _token(cluster) | {
        "RAY_PORT": "6379",
        "RAY_ADDRESS": f"{head}:6379",
        "RAY_timeout_ms_task_wait_for_death_info": "0",
        "RAY_gcs_server_request_timeout_seconds": "5",
        "RAY_SERVE_KV_TIMEOUT_S": "5",
        "RAY_USAGE_STATS_KUBERAY_IN_USE": "1",
        "RAY_DASHBOARD_ENABLE_K8S_DISK_USAGE": "1",
    }
    fixed = {
        "RAY_CLUSTER_NAME": CLUSTER,
        "RAY_CLUSTER_NAMESPACE": NAMESPACE,
        "RAY_CLOUD_INSTANCE_ID": pod_name,
        "RAY_NODE_TYPE_NAME": "headgroup" if group == "head" else group,
        "KUBERAY_GEN_RAY_START_CMD": start,
    }
    redis = cluster.get("gcsFaultToleranceOptions")
    if group == "head":
        fixed["RAY_enable_autoscaler_v2"] = "true"
        if redis:
            defaults["RAY_external_storage_namespace"] = redis.get("externalStorageNamespace", CLUSTER)
            fixed["RAY_REDIS_ADDRESS"] = redis["redisAddress"]
            for name, source in _redis_login(cluster).items():
                fixed[f"REDIS_{name.upper()}"] = source.get("value", source.get("valueFrom"))
    else:
        fixed |= {"FQ_RAY_IP": head, "RAY_IP": head.partition(".")[0]}
        if redis:
            defaults["RAY_gcs_rpc_server_reconnect_timeout_s"] = "600"
    command = [*_SHELL, f"ulimit -n ${{RAY_START_ULIMIT_OPEN_FILES:-65536}}; {start}"]
    if (release.groups[group]["template"]["metadata"].get("annotations") or {}).get("ray.io/overwrite-container-cmd"):
        command = [*container["command"], *container["args"]]
    return command, defaults | release.env(group) | fixed


def autoscaler_container(release, head_name):
    """The head's sidecar, in the same form."""
    options = release.cluster["autoscalerOptions"]
    start = f"ray kuberay-autoscaler --cluster-name {CLUSTER} --cluster-namespace {NAMESPACE}"
    variables = _token(release.cluster) | {
        "RAY_CLUSTER_NAME": CLUSTER,
        "RAY_CLUSTER_NAMESPACE": NAMESPACE,
        "RAY_HEAD_POD_NAME": head_name,
        "KUBERAY_CRD_VER": "v1",
        "KUBERAY_GEN_AUTOSCALER_START_CMD": start,
    }
    for variable in options["env"]:
        source = variable["valueFrom"]["resourceFieldRef"]
        section, resource = source["resource"].split(".")
        amount = parse_quantity(options["resources"][section][resource]) / parse_quantity(source["divisor"])
        variables[variable["name"]] = str(math.ceil(amount))
    return [*_SHELL, *options["args"]], variables


def _ray_start(release, group):
    spec, resources = release.groups[group], release.container(group)["resources"]
    flags = {
        "num-cpus": math.ceil(parse_quantity(resources["limits"].get("cpu", resources["requests"]["cpu"]))),
        "memory": int(parse_quantity(resources["limits"]["memory"])),
        "metrics-export-port": 8080,
        "dashboard-agent-listen-port": 52365,
    }
    if group == "head":
        switches = "--head --block --no-monitor"
        flags["dashboard-host"] = "0.0.0.0"
        flags |= {f"redis-{name}": f"$REDIS_{name.upper()}" for name in _redis_login(release.cluster)}
    else:
        switches = "--block"
        flags |= {"address": f"{HEAD_SERVICE}:6379", "labels": ",".join(map("=".join, spec["labels"].items()))}
    flags |= spec["rayStartParams"]
    return f"ray start {switches} " + " ".join(f"--{flag}={value}" for flag, value in sorted(flags.items()))


def _redis_login(cluster):
    options = cluster.get("gcsFaultToleranceOptions", {})
    return {name: options[key] for name in ("username", "password") if (key := f"redis{name.title()}") in options}


def _token(cluster):
    secret = {"name": cluster["authOptions"]["secretName"], "key": "auth_token"}
    return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": {"secretKeyRef": secret}}
