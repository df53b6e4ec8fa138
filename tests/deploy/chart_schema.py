"""The chart's values.schema.json. `python -m tests.deploy.chart_schema` writes it, as after a change to ServeConfig.

Users keep their values files, so a key here may gain forms but never lose one.
"""

import json

from kvrelay.core.config import VLLM_ARGS_FIELDS, ServeConfig
from tests.support.paths import ROOT

CHART = ROOT / "deploy/helm/kvrelay"

TEXT, SWITCH, OBJECT = {"type": "string"}, {"type": "boolean"}, {"type": "object"}
NAME = {"type": "string", "minLength": 1}
OBJECTS = {"type": "array", "items": OBJECT}
TEXTS = {"type": "object", "additionalProperties": TEXT}
QUANTITY = r"[0-9]+(\.[0-9]+)?([KMGTP]i|[mkMGTP])?"


def section(**properties):
    return {"type": "object", "additionalProperties": False, "properties": properties}


def whole(minimum):
    return {"type": "integer", "minimum": minimum}


AMOUNTS = OBJECT | {"additionalProperties": {"type": ["number", "string"], "minimum": 0, "pattern": f"^{QUANTITY}$"}}
# What is passed on unchanged is left to the API server, which knows its fields.
POD = {
    **dict.fromkeys(["labels", "annotations", "nodeSelector"], TEXTS),
    **dict.fromkeys(["volumes", "volumeMounts", "tolerations", "topologySpreadConstraints"], OBJECTS),
    **dict.fromkeys(["priorityClassName", "runtimeClassName", "schedulerName", "serviceAccountName"], NAME),
    **dict.fromkeys(["affinity", "podSecurityContext", "securityContext", "readinessProbe", "livenessProbe"], OBJECT),
    "env": OBJECT | {"additionalProperties": {"type": ["string", "integer", "boolean", "object"]}},
    "resources": section(requests=AMOUNTS, limits=AMOUNTS),
    "sharedMemory": TEXT | {"pattern": f"^{QUANTITY}$"},
}
SECTIONS = {
    "global": OBJECT,  # Helm adds it to a subchart's values.
    "allow-downtime": SWITCH,
    "tenants": {"type": ["object", "string", "null"]},  # The templates check it, as Helm's messages would quote keys.
    "image": section(
        repository=NAME,
        tag=TEXT,
        pullPolicy={"enum": ["Always", "IfNotPresent", "Never"]},
        pullSecrets={"type": "array", "items": NAME},
    ),
    "topology": {"enum": ["separate", "shared"]},
    "gpuResource": NAME,
    "rdma": section(resource=TEXT, count=whole(1)),
    "pods": section(
        **{group: {"$ref": "#/definitions/pod"} for group in ("all", "head", "frontend")},
        **{group: {"$ref": "#/definitions/workerPod"} for group in ("prefill", "decode", "shared")},
    ),
    "modelCache": section(
        size=TEXT | {"pattern": f"^({QUANTITY})?$"}, storageClassName=TEXT, volume=OBJECT | {"maxProperties": 1}
    ),
    "kvDisk": section(volume=OBJECT | {"maxProperties": 1, "additionalProperties": OBJECT}),
    "adapters": section(volume=OBJECT | {"maxProperties": 1, "additionalProperties": OBJECT}),
    "secrets": section(
        apiKey=section(enabled=SWITCH, name=TEXT, key=NAME, scrapeKey=TEXT),
        tenants=section(name=TEXT, key=NAME),
        hubToken=section(name=TEXT, key=NAME),
        rayToken=section(name=TEXT),
    ),
    "service": section(type={"enum": ["ClusterIP", "NodePort", "LoadBalancer"]}, annotations=TEXTS),
    "ingress": section(enabled=SWITCH, className=TEXT, host=TEXT, tlsSecretName=TEXT, annotations=TEXTS),
    # To Kubernetes, an empty list of peers means everyone.
    "networkPolicy": section(enabled=SWITCH, clients=OBJECTS, operator=OBJECTS | {"minItems": 1})
    | {"required": ["operator"]},
    "disruptionBudget": section(enabled=SWITCH, maxUnavailable=whole(0), protectHead=SWITCH),
    "monitoring": section(
        scrape=SWITCH,
        interval=TEXT | {"pattern": "^[1-9][0-9]*[sm]$"},
        alerts=SWITCH,
        labels=TEXTS,
        dashboard=SWITCH,
        dashboardLabels=TEXTS,
    ),
    "ray": section(
        version=TEXT | {"pattern": r"^[0-9]+\.[0-9]+\.[0-9]+$"},
        idleTimeoutSeconds=whole(0),
        autoscalerMemory=TEXT | {"pattern": r"^(([5-9][0-9]{2}|[1-9][0-9]{3,})Mi|[1-9][0-9]*(\.[0-9]+)?Gi)$"},
        suspend=SWITCH,
        gcsFaultTolerance=OBJECT,
    ),
}


def setting(field, schema):
    forms = schema.get("anyOf", [schema])
    rule = {key: value for key, value in forms[0].items() if key not in ("title", "default", "description")}
    types = [rule.pop("type"), *(form["type"] for form in forms[1:])]
    if "number" in types:  # `--set` passes 0.9 as text.
        units = "0?" if rule.get("maximum") == 1 else "[1-9][0-9]*" if rule.get("minimum") == 1 else "[0-9]*"
        rule["pattern"] = rf"^({units}\.[0-9]+|1\.0+)$"
        types.append("string")
    if "object" in types:  # Each has several forms, and the chart refuses some of these with the reason.
        rule, types = {}, ["object", "string", "null"]
    lists = "allowed_origins", "allowed_hosts", "model_aliases", "lora_modules", "allowed_media_domains"
    if field in (*lists, *VLLM_ARGS_FIELDS):
        types.append("array")
    if field in ("api_key", "served_model_name"):
        rule |= {"minLength": 1, "minItems": 1, "items": NAME}
    if field == "speculative_method":  # Helm reads a bare `off` as false.
        types.append("boolean")
        rule["enum"].append(False)
    if field == "model":  # The chart asks for it in plainer words.
        del rule["minLength"]
    return {"description": schema["description"], "type": types[0] if len(types) == 1 else types, **rule}


def build():
    fields = ServeConfig.model_json_schema()["properties"]
    del fields["ingress"]  # In the chart that is always Serve, and the key is Kubernetes's Ingress.
    assert not fields.keys() & SECTIONS.keys(), "A new setting has the name of one of the chart's sections."
    rules = {field: setting(field, schema) for field, schema in fields.items()}
    dashed = {field.replace("_", "-"): rule for field, rule in rules.items()}
    twins = {field: {"$ref": f"#/properties/{field.replace('_', '-')}"} for field in rules if "_" in field}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": "Written by `python -m tests.deploy.chart_schema`.",
        **section(**SECTIONS, **dashed, **twins),
        "definitions": {"pod": section(**POD), "workerPod": section(**POD, devices=whole(1))},
    }


def as_text():
    """One line for each key of the values."""
    schema, parts = build(), []
    for key, value in schema.items():
        if isinstance(value, dict):
            lines = ",\n".join(f"    {json.dumps(name)}: {json.dumps(rule)}" for name, rule in value.items())
            parts.append(f'  "{key}": {{\n{lines}\n  }}')
        else:
            parts.append(f'  "{key}": {json.dumps(value)}')
    return "{\n" + ",\n".join(parts) + "\n}\n"


if __name__ == "__main__":
    (CHART / "values.schema.json").write_text(as_text())
