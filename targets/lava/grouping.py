"""Chooses the layers that share a stock process.

The simulator spends an operating-system process on each group of neurons and each connection, and a connection
carries both its groups whole at every step. So sharing saves processes, but wastes copying.
"""

from dataclasses import dataclass, field

from hcompile.targets.lava.bundle.network import Layer, Network
from hcompile.targets.lava.bundle.wiring import blocks_into

# The time of a step, in units of one neuron's message copied into a connection.
PROCESS_COST = 400_000
TARGET_COST = 2
SMALL = 4096  # neurons; such layers share a group without a search

Links = dict["Cluster", set[object]]  # what tells the connections apart, by the cluster at their other end


@dataclass(eq=False)
class Cluster:
    traits: object
    layers: list[Layer] = field(default_factory=list)
    size: int = 0
    sources: Links = field(default_factory=dict)
    targets: Links = field(default_factory=dict)


def assign_groups(network: Network) -> None:
    """Merge clusters, smallest first, for as long as that shortens a step."""
    clusters = _first_clusters(network)
    while True:
        count = len(clusters)
        for cluster in sorted(clusters, key=lambda each: each.size):
            alike = (other for other in clusters if other.traits == cluster.traits and other is not cluster)
            savings = {other: _cost([cluster], [other]) - _cost([cluster, other]) for other in alike}
            if savings and savings[best := max(savings, key=savings.__getitem__)] > 0:
                _absorb(best, cluster)
                clusters.remove(cluster)
        if len(clusters) == count:
            break
    for number, cluster in enumerate(clusters):
        for layer in cluster.layers:
            layer.group = number


def _first_clusters(network: Network) -> list[Cluster]:
    clusters: dict[object, Cluster] = {}
    homes: dict[Layer, Cluster] = {}
    for layer in network.layers:
        traits = layer.name or (layer.kind, layer.one_bit)
        home = homes[layer] = clusters.setdefault(
            traits if layer.name or layer.size < SMALL else layer, Cluster(traits)
        )
        home.layers.append(layer)
        home.size += layer.size
        for block in blocks_into(layer):
            _link(homes[block.source], home, {(block.dendrite, block.exponent, block.sign)})
    return list(clusters.values())


def _link(source: Cluster, target: Cluster, kinds: set[object]) -> None:
    source.targets[target] = target.sources[source] = target.sources.get(source, set()) | kinds


def _cost(*groups: list[Cluster]) -> int:
    """Of these groups and of the connections that touch them."""
    joined = {cluster: group[0] for group in groups for cluster in group}
    sizes = {group[0]: sum(cluster.size for cluster in group) for group in groups}
    links: dict[tuple[Cluster, Cluster], set[object]] = {}
    for cluster, home in joined.items():
        ends = [((joined.get(other, other), home), kinds) for other, kinds in cluster.sources.items()]
        ends += [((home, other), kinds) for other, kinds in cluster.targets.items() if other not in joined]
        for pair, kinds in ends:
            links[pair] = links[pair] | kinds if pair in links else kinds
    cost = PROCESS_COST * len(groups)
    for (source, target), kinds in links.items():
        cost += len(kinds) * (
            PROCESS_COST + sizes.get(source, source.size) + TARGET_COST * sizes.get(target, target.size)
        )
    return cost


def _absorb(kept: Cluster, gone: Cluster) -> None:
    kept.layers += gone.layers
    kept.size += gone.size
    links = [(x, gone, kinds) for x, kinds in gone.sources.items()]
    links += [(gone, x, kinds) for x, kinds in gone.targets.items() if x is not gone]
    for source, target, kinds in links:
        del source.targets[target], target.sources[source]
        _link(kept if source is gone else source, kept if target is gone else target, kinds)
