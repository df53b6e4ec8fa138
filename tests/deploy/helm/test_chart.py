"""What the chart renders. tests/slow has it against a Kubernetes API server, and on Ray."""

import json
import re
import tomllib
from base64 import b64decode
from pathlib import Path

import pytest
import yaml

from kvrelay.core.config import ServeConfig
from kvrelay.core.config_checks import check_planner
from kvrelay.core.config_sources import load_config
from kvrelay.core.ports import IDLE_TIMEOUT_S
from kvrelay.frontend.http.api_keys import ApiKeys
from tests.deploy import chart_schema
from tests.deploy.support import kuberay
from tests.deploy.support.chart import CHART, FULL, SHARED, Refused, Release, needs_helm

ROOT = CHART.parents[2]


@pytest.fixture(scope="module")
def default():
    return Release("--set", "model=org/model")


@pytest.fixture(scope="module")
def full():
    return Release("-f", FULL)


def config_of(release):
    config = ServeConfig(**{key.replace("-", "_"): value for key, value in release.args.items()})
    check_planner(config)
    return config


def gpus(release):
    """For each group that has any: its pods, and the GPUs in each."""
    limits = {name: release.container(name)["resources"]["limits"].get("nvidia.com/gpu") for name in release.groups}
    return {name: (release.groups[name]["replicas"], count) for name, count in limits.items() if count}


def mounted_keys(release):
    """The Secret and the entry behind the file that the frontends are told to read."""
    file, pod = Path(config_of(release).api_key_file), release.groups["frontend"]["template"]["spec"]
    (mount,) = [it for it in release.container("frontend")["volumeMounts"] if it["mountPath"] == str(file.parent)]
    (source,) = [volume["secret"] for volume in pod["volumes"] if volume["name"] == mount["name"]]
    (item,) = source["items"]
    assert item["path"] == file.name
    return source["secretName"], item["key"]


def test_the_schema_is_in_step_with_the_settings():
    written = (CHART / "values.schema.json").read_text()
    assert written == chart_schema.as_text(), "Run: python -m tests.deploy.chart_schema"


def test_the_chart_names_the_versions_that_the_image_has():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    ray = yaml.safe_load((CHART / "values.yaml").read_text())["ray"]["version"]
    assert f"ray=={ray}" in (ROOT / "constraints.txt").read_text().split()


@needs_helm
class TestRendering:
    def test_a_model_is_enough(self, default):
        config = config_of(default)
        assert (config.model, config.device, config.log_format) == ("org/model", "cuda", "json")
        assert config.placement_timeout_s >= 600
        assert gpus(default) == {"prefill": (1, 1), "decode": (1, 1)}
        for role in ("prefill", "decode", "frontend"):
            assert default.groups[role]["labels"] == getattr(config, f"{role}_labels")
        plain = ServeConfig(model="m")
        assert (config.name, config.prefill, config.decode) == (plain.name, plain.prefill, plain.decode)
        assert config.drain_timeout_s == plain.drain_timeout_s

    def test_a_config_file_means_the_same_as_values(self, tmp_path, full):
        settings = {k: v for k, v in yaml.safe_load(FULL.read_text()).items() if k not in chart_schema.SECTIONS}
        (file := tmp_path / "kvrelay.yaml").write_text(yaml.safe_dump(settings))
        laptop = load_config({}, {}, file)
        fields = laptop.model_fields_set - {"host", "port"}
        assert config_of(full).model_dump(include=fields) == laptop.model_dump(include=fields)
        assert full.specs("Service")["llm"]["ports"][0]["port"] == laptop.port
        assert full.serve_config["applications"][0]["name"] == laptop.name

    def test_set_takes_fractions_and_zero(self):
        config = config_of(Release("--set", "model=m,gpu-memory-utilization=0.8,prefill=0,drain-timeout-s=0"))
        assert (config.gpu_memory_utilization, config.prefill, config.drain_timeout_s) == (0.8, 0, 0)

    def test_pods_have_the_devices_of_their_workers(self, full):
        assert gpus(full) == {"prefill": (2, 4), "decode": (3, 4)}
        assert gpus(Release("-f", SHARED)) == {"shared": (1, 8)}
        values = {"model": "m", "tensor-parallel-size": 2, "decode-tensor-parallel-size": 16}
        assert gpus(Release(values=values | {"pods": {"decode": {"devices": 8}}})) == {
            "prefill": (1, 2),
            "decode": (2, 8),
        }

    def test_a_shared_pod_takes_either_role(self):
        release = Release("--set", "model=m,topology=shared,decode=2")
        assert gpus(release) == {"shared": (2, 2)}
        assert release.args["prefill-labels"] == release.args["decode-labels"] == release.groups["shared"]["labels"]

    @pytest.mark.parametrize("values", [{"engine": "sim"}, {"device": "cpu"}])
    def test_workers_with_no_gpu_still_get_a_pod_each(self, values):
        release = Release(values={"model": "m", **values})
        assert gpus(release) == {}
        offered = json.loads(release.groups["decode"]["rayStartParams"]["resources"].strip("'"))
        assert offered == config_of(release).decode_resources != {}

    @pytest.mark.parametrize("topology", ["separate", "shared"])
    def test_new_settings_do_not_start_a_second_cluster(self, topology):
        def hashed(**values):
            return kuberay.compared(Release(values={"model": "m", "topology": topology, **values}).cluster)

        assert hashed() == hashed(model="other", prefill=0, decode=7, frontends=5, planner=True, max_devices=9)

    @pytest.mark.parametrize(
        "values", ["api-key=new", "api-key={a,b}", "no-api-key=true", "secrets.apiKey.enabled=false"]
    )
    def test_nor_do_new_keys(self, default, values):
        assert Release("--set", f"model=org/model,{values}").cluster == default.cluster

    @pytest.mark.parametrize("group", ["all", "head", "decode"])
    def test_kuberay_notices_a_new_toleration(self, default, group):
        release = Release("--set", f"model=org/model,pods.{group}.tolerations[0].operator=Exists")
        assert kuberay.compared(release.cluster) != kuberay.compared(default.cluster)

    def test_the_chart_can_set_no_other_field_that_kuberay_overlooks(self):
        assert set(chart_schema.POD) & set(kuberay.OVERLOOKED_IN_PODS) == {"tolerations"}

    def test_downtime_is_allowed_only_when_asked_for(self, default):
        assert "allow-downtime" not in default.args
        release = Release("--set", "model=org/model,allow-downtime=true")
        assert (release.args, release.cluster) == (default.args | {"allow-downtime": True}, default.cluster)

    def test_rays_autoscaler_reads_the_groups(self, full):
        from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

        cluster = {"metadata": {"name": "llm", "namespace": "default"}, "spec": full.cluster}
        decode = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]["decode"]
        assert (decode["resources"]["GPU"], decode["labels"]) == (4, full.args["decode-labels"])
        assert decode["min_workers"] == 0

    @pytest.mark.parametrize("keys", ["# sesame 1", ["# sesame 1", "sesame,2"], '["# sesame 1", "sesame,2"]'])
    def test_keys_are_only_in_the_secret_where_kvrelay_gets_each_and_prometheus_one(self, keys, tmp_path):
        values = {"model": "m", "api-key": keys, "monitoring": {"scrape": True}}
        release = Release(values=values | {"served-model-name": ["a", "b"], "model-aliases": ["Opus", "*"]})
        assert "sesame" not in release.text
        assert config_of(release).model_names == ["a", "b", "Opus", "*"]
        name, entry = mounted_keys(release)
        secret = {key: b64decode(it).decode() for key, it in release.objects["Secret", name]["data"].items()}
        (file := tmp_path / "keys").write_text(secret[entry])
        known = ApiKeys(ServeConfig(model="m", api_key_file=str(file)))
        assert known.owner(b"# sesame 1") and bool(known.owner(b"sesame,2")) == (keys != "# sesame 1")
        assert secret[release.specs("ScrapeConfig")["llm"]["authorization"]["credentials"]["key"]] == "# sesame 1"

        own = Release(values=values | {"api-key": None, "secrets": {"apiKey": {"name": "s", "scrapeKey": "one"}}})
        assert own.specs("ScrapeConfig")["llm"]["authorization"]["credentials"] == {"name": "s", "key": "one"}

    @pytest.mark.parametrize("keys", ["[]", "[1]", '[""]', ["a", " "]])
    def test_keys_that_the_frontends_would_refuse_are_refused(self, keys):
        with pytest.raises(Refused, match="api-key should be"):
            Release(values={"model": "m", "api-key": keys})

    def test_serve_keeps_idle_connections_as_long_as_the_direct_frontends(self, default):
        for config in default.serve_config, yaml.safe_load((ROOT / "deploy/ray/serve.yaml").read_text()):
            assert config["http_options"]["keep_alive_timeout_s"] == IDLE_TIMEOUT_S

    @pytest.mark.parametrize("value", ["no-api-key=true", "secrets.apiKey.enabled=false"])
    def test_with_no_key_none_is_asked_for(self, value):
        release = Release("--set", f"model=m,monitoring.scrape=true,allowed-hosts={{a.example,b}},{value}")
        assert not config_of(release).has_api_key
        assert "authorization" not in release.specs("ScrapeConfig")["llm"]
        assert (config_of(release).no_api_key, config_of(release).allowed_hosts) == (True, "a.example,b")

    def test_existing_secrets_replace_the_generated_one(self, full):
        assert "Secret" not in {kind for kind, _ in full.objects}
        assert full.cluster["authOptions"] == {"mode": "token", "secretName": "ray"}
        assert full.env("decode")["HF_TOKEN"] == {"secretKeyRef": {"name": "hub", "key": "token"}}
        assert mounted_keys(full) == ("keys", "inference")

    def test_every_pod_has_the_fast_path_time_to_drain_and_no_service_variables(self, full):
        for name, group in full.groups.items():
            env, pod = full.env(name), group["template"]["spec"]
            assert env["RAY_SERVE_THROUGHPUT_OPTIMIZED"] == env["RAY_SERVE_ENABLE_HA_PROXY"] == "1"
            assert (env["RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S"], env["RAY_worker_niceness"]) == ("3600", "0")
            assert 120.5 < int(env["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]) < pod["terminationGracePeriodSeconds"]
            assert pod["enableServiceLinks"] is False

    def test_a_groups_values_go_over_those_for_all_pods(self, full):
        assert (full.env("prefill")["UCX_TLS"], full.env("decode")["UCX_TLS"]) == ("rc,cuda_copy,cuda_ipc", "all")
        assert full.env("head")["LARGE"] == "33554432"
        tolerations = full.groups["decode"]["template"]["spec"]["tolerations"]
        assert [one["key"] for one in tolerations] == ["nvidia.com/gpu", "dedicated"]
        assert full.container("head")["resources"]["requests"] == {"cpu": 1, "memory": "4Gi"}
        assert full.container("prefill")["resources"]["limits"]["memory"] == "200Gi"
        assert full.container("decode")["livenessProbe"] == {"tcpSocket": {"port": 52365}}

    def test_with_redis_a_new_head_has_the_old_ones_address_even_before_it_is_ready(self, full):
        assert full.groups["head"]["headService"] == {"spec": {"publishNotReadyAddresses": True}}

    def test_only_worker_pods_get_rdma(self, full):
        for name in full.groups:
            container, is_worker = full.container(name), name in ("prefill", "decode")
            assert ("rdma/hca_shared_devices_a" in container["resources"]["limits"]) == is_worker
            assert (container["securityContext"]["capabilities"].get("add") == ["IPC_LOCK"]) == is_worker

    def test_clients_reach_only_frontends_that_can_generate(self, default):
        service = default.specs("Service")["llm"]
        assert default.selected(service["selector"]) == {"frontend"}
        assert not service.get("publishNotReadyAddresses")

    def test_a_draining_frontend_pod_leaves_the_service_well_before_serve_ends_its_haproxy(self, default):
        from ray.serve._private.constants import PROXY_MIN_DRAINING_PERIOD_S

        probe = default.container("frontend")["readinessProbe"]
        assert probe["periodSeconds"] * probe["failureThreshold"] <= PROXY_MIN_DRAINING_PERIOD_S / 2

    def test_only_the_api_and_the_operators_port_are_open_to_other_pods(self, default):
        policies = default.specs("NetworkPolicy")
        internal = policies.pop("llm-internal")
        assert default.selected(internal["podSelector"]["matchLabels"]) == default.groups.keys()
        assert internal["ingress"] == [{"from": [{"podSelector": internal["podSelector"]}]}]
        doors = {
            (*default.selected(policy["podSelector"]["matchLabels"]), port["port"], "from" in rule)
            for policy in policies.values()
            for rule in policy["ingress"]
            for port in rule["ports"]
        }
        assert doors == {("frontend", 8000, False), ("head", 8000, False), ("head", 8265, True)}

    def test_budgets_allow_one_eviction_even_from_the_planners_smallest_pools(self, full):
        budgets = {name: spec["minAvailable"] for name, spec in full.specs("PodDisruptionBudget").items()}
        assert budgets == {"llm-head": 1, "llm-frontend": 2, "llm-prefill": 1, "llm-decode": 2}

    def test_prometheus_gets_one_target_with_the_key_and_the_shipped_files(self, full):
        scrape = full.specs("ScrapeConfig")["llm"]
        assert [static["targets"] for static in scrape["staticConfigs"]] == [["llm-status.default.svc:80"]]
        assert scrape["authorization"]["credentials"] == {"name": "keys", "key": "inference"}
        assert full.selected(full.specs("Service")["llm-status"]["selector"]) == {"head"}
        assert full.specs("PrometheusRule")["llm"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
        (dashboard,) = full.objects["ConfigMap", "llm-dashboard"]["data"].values()
        assert dashboard == (CHART / "files/dashboard.json").read_text()

    @pytest.mark.parametrize(
        ("values", "message"),
        [
            ("model=", "No model was given"),
            ("decode=0", "decode"),
            ("prefill=-1", "prefill"),
            ("max-modle-len=9", "max-modle-len"),
            ("max_model_len=1", "max_model_len"),
            ("max-model-len=9,max_model_len=9", "given twice"),
            ("router=fastest", "router"),
            ("revision=110", "revision"),
            ("gpu-memory-utilization=1.5", "gpu-memory-utilization"),
            ("host=127.0.0.1", "host can only be"),
            ("port=0", "cannot be 0"),
            ("ray-address=auto", "ray-address cannot be set"),
            ("decode-labels.a=b", "decode-labels cannot be set"),
            ("max-devices=4", "without planner"),
            ("planner=true,tensor-parallel-size=2,max-devices=3", "start with 4 device(s)"),
            ("planner=true,min-prefill=2", "less than min-prefill"),
            ("topology=nvlink", "topology"),
            ("pods.shared.devices=8", "pods.shared has no effect"),
            ("topology=shared,tensor-parallel-size=4,pods.shared.devices=2", "worker needs 4"),
            ("tensor-parallel-size=2,pods.decode.devices=3", "leaves devices idle"),
            ("pods.head.devices=1", "devices"),
            ("pods.decode.nodeSelecter.a=b", "nodeSelecter"),
            ("pods.decode.resources.limits.memory=lots", "memory"),
            (r"pods.decode.resources.limits.nvidia\.com/gpu=2", "Use `devices`"),
            ("pods.all.env.KVRELAY_DECODE=3", "Give it as a value"),
            ("api-key=k,secrets.apiKey.name=keys", "not both"),
            ("api-key-file=/keys", "api-key-file cannot be set"),
            ("allow-downtime=perhaps", "allow-downtime"),
            ("ray.autoscalerMemory=64Mi", "autoscalerMemory"),
            ("api-key=k,no-api-key=true", "Give no-api-key, or a key"),
            ("api-key=k,secrets.apiKey.enabled=false", "enabled is false"),
            ("modelCache.size=1Ti,modelCache.volume.hostPath.path=/m", "not both"),
            ("ingress.enabled=true", "ingress.host"),
            ("networkPolicy.operator=null", "operator"),
        ],
    )
    def test_bad_values_are_refused_by_name(self, values, message):
        with pytest.raises(Refused, match=re.escape(message)):
            Release("--set", "model=m", "--set", values)

    @pytest.mark.parametrize("name", ["x" * 48, "70b"])
    def test_a_name_that_kuberay_would_refuse_is_refused(self, name):
        with pytest.raises(Refused, match="at most 47"):
            Release("--set", "model=m", name=name)
