import random

from itm.graph import find_connected_components


def test_connected_components_maps_each_node_to_the_smallest_reachable_node():
    for seed in range(30):
        generator = random.Random(seed)
        edges = [(generator.randrange(30), generator.randrange(30)) for _ in range(seed)]
        expected = {node: node for edge in edges for node in edge}
        for _ in edges:
            for first, second in edges:
                expected[first] = expected[second] = min(expected[first], expected[second])
        assert find_connected_components(edges) == expected
