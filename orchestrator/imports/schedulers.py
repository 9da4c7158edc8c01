"""Reads the topologies that Slurm, Kubernetes and AWS print."""

import graphlib
import json
import re
from typing import Any

import yaml

from orchestrator.imports.result import Unreadable, cut_short
from orchestrator.imports.text import numbered
from orchestrator.plan.host_lists import MAX_HOSTS_IN_ALL, expand
from orchestrator.topology.labels import place_in
from orchestrator.topology.layers import SWITCH, Layer

_SETTING = re.compile(r'(\w+)\s*=\s*"?([^\s"]*)')
_NO_NODES = ("", "(null)")


class _Slurm:
    """Gathers switches and blocks, and refuses those that cannot all be true."""

    def __init__(self) -> None:
        self._layer = Layer("slurm")
        self._lines: dict[tuple[str, str], int] = {}
        self._children: dict[str, list[str]] = {}
        self._names = 0

    def add(self, line: int, kind: str, name: str, nodes: str, switches: str = "") -> None:
        if (kind, name) in self._lines:
            raise _contradiction(line, f"it has the {kind} {name} twice")
        self._lines[kind, name] = line
        children = self._children[name] = self._listed(line, switches)
        if kind == SWITCH and not children and not nodes:
            raise cut_short(line, f"the switch {name} has neither nodes nor switches")
        for host in [] if children else self._listed(line, nodes):  # `scontrol` lists a spine's nodes too
            if (other := self._layer.hosts.setdefault(host, {}).setdefault(kind, name)) != name:
                raise _contradiction(line, f"the {kind} of {host} is both {other} and {name}")

    def _listed(self, line: int, text: str) -> list[str]:
        try:
            names = [] if text in _NO_NODES else expand([text])
        except ValueError as error:
            raise cut_short(line, str(error)) from None
        self._names += len(names)
        if self._names > MAX_HOSTS_IN_ALL:
            raise Unreadable(line, f"it names more than the limit of {MAX_HOSTS_IN_ALL:,} hosts and switches")
        return names

    def layer(self) -> Layer:
        self._layer.parents = {name: [] for kind, name in self._lines if kind == SWITCH}
        for name, children in self._children.items():
            for child in children:
                if child not in self._layer.parents:
                    raise cut_short(self._lines[SWITCH, name], f"the switch {child} under {name} is not in the file")
                self._layer.parents[child].append(name)
        try:
            graphlib.TopologicalSorter(self._children).prepare()
        except graphlib.CycleError as error:
            name = error.args[1][0]
            raise _contradiction(self._lines[SWITCH, name], f"the switch {name} is under itself") from None
        return self._layer


def _contradiction(line: int, what: str) -> Unreadable:
    return Unreadable(line, f"it contradicts itself, since {what}: correct it")


def slurm_conf(text: str) -> Layer:
    """`topology.conf`, or what `scontrol show topology` prints."""
    slurm, pending = _Slurm(), ""
    for number, line in numbered(text):
        pending += line.partition("#")[0].strip()
        if pending.endswith("\\"):
            pending = pending[:-1]
            continue
        settings, pending = {key.lower(): value for key, value in _SETTING.findall(pending)}, ""
        for kind in (SWITCH, "block"):
            if name := settings.get(f"{kind}name"):
                slurm.add(number, kind, name, settings.get("nodes", ""), settings.get("switches", ""))
    return slurm.layer()


def slurm_yaml(text: str) -> Layer:
    """Of several topologies of one kind, the cluster's default counts, or else the first."""
    slurm, listed = _Slurm(), _document(text)
    try:
        listed.sort(key=lambda each: str(each.get("cluster_default")).lower() != "true")
        for key, plural, kind in (
            ("tree", "switches", SWITCH),
            ("block", "blocks", "block"),
            ("ring", "rings", "ring"),
        ):
            for each in next((topology[key][plural] for topology in listed if key in topology), ()):
                slurm.add(1, kind, each[kind].strip(), each.get("nodes", "").strip(), each.get("children", "").strip())
    except (AttributeError, LookupError, TypeError):
        raise cut_short(1, "it is not laid out as Slurm's topology.yaml") from None
    return slurm.layer()


def kubernetes_table(text: str) -> Layer:
    """`kubectl get nodes --show-labels`."""
    layer = Layer("kubernetes")
    for _, line in numbered(text):
        host, labels = line.split()[0], line.split()[-1]
        layer.add_host(host, *place_in(dict(label.partition("=")[::2] for label in labels.split(","))))
    return _as_tree(layer)


def kubernetes_nodes(text: str) -> Layer:
    """`kubectl get nodes`, as JSON or YAML."""
    layer, document = Layer("kubernetes"), _document(text)
    try:
        for node in document.get("items", [document]):
            labels = {key: str(value) for key, value in node["metadata"].get("labels", {}).items()}
            layer.add_host(node["metadata"]["name"].strip(), *place_in(labels))
    except (AttributeError, LookupError, TypeError):
        raise cut_short(1, "it is not laid out as Kubernetes' list of nodes") from None
    return _as_tree(layer)


def aws_instances(text: str) -> Layer:
    """`aws ec2 describe-instance-topology`, which lists the root first. Hosts go by their instances' ids."""
    layer = Layer("aws")
    try:
        for instance in _document(text)["Instances"]:
            switches = [name.strip() for name in reversed(instance["NetworkNodes"])]
            block = instance.get("CapacityBlockId")
            others = {"capacity block": block.strip()} if block and block != "null" else {}
            layer.add_host(instance["InstanceId"].strip(), switches, others)
    except (AttributeError, LookupError, TypeError):
        raise cut_short(1, "it is not laid out as AWS's instance topology") from None
    return _as_tree(layer)


def _document(text: str) -> Any:
    try:
        return json.loads(text) if text.lstrip().startswith("{") else yaml.load(text, Loader=yaml.CBaseLoader)
    except json.JSONDecodeError as error:
        raise cut_short(error.lineno, f"its JSON ends or breaks ({error.msg})") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise cut_short(line, f"its YAML ends or breaks ({error.problem})") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise cut_short(1, "its YAML or JSON breaks") from None


def _as_tree(layer: Layer) -> Layer:
    for name, parents in layer.parents.items():
        if len(parents) > 1:
            raise _contradiction(1, f"the switch {name} is under both {parents[0]} and {parents[1]}")
    return layer
