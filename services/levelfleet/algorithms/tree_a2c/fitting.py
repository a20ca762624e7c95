"""Fits trees with scikit-learn, and copies them into a forest's arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from levelfleet.algorithms.tree_a2c.spec import TreeA2CSpec
from levelfleet.core.formats.tensors import Arrays

_NO_CHILD = -1


class Booster:
    """Fits trees to one batch, which has a row for each step, so that leaves count steps."""

    def __init__(
        self,
        spec: TreeA2CSpec,
        inputs: np.ndarray,
        rng: np.random.Generator,
        check_stop: Callable[[], None],
    ) -> None:
        self._spec, self._rng, self._check_stop = spec, rng, check_stop
        # Still pixels would use up most of a split's tries. One input must be left, though.
        varies = inputs.min(axis=0) < inputs.max(axis=0)
        self._kept = np.flatnonzero(varies) if varies.any() else np.zeros(1, np.int64)
        # As scikit-learn reads it: float32, a column at a time. So no tree needs a copy.
        self._inputs = np.asfortranarray(inputs.T[self._kept].T, np.float32)

    def fit(self, targets: np.ndarray) -> tuple[Arrays, np.ndarray]:
        """Trees for [steps, outputs], each fitted to what the others left, and their sum."""
        spec, total, trees = self._spec, np.zeros(targets.shape), []
        for _ in range(spec.trees):
            self._check_stop()
            tree = DecisionTreeRegressor(
                max_depth=spec.depth,
                min_samples_leaf=spec.min_leaf,
                max_features=spec.feature_share,
                random_state=int(self._rng.integers(2**32)),
            ).fit(self._inputs, targets - total, check_input=False)
            total += spec.shrinkage * tree.predict(self._inputs, False).reshape(targets.shape)
            trees.append(as_arrays(tree.tree_, spec.depth))
        arrays = {name: np.stack([tree[name] for tree in trees]) for name in trees[0]}
        features, leaves = self._kept[arrays["features"]], spec.shrinkage * arrays["leaves"]
        return arrays | {"features": features, "leaves": leaves}, total


def as_arrays(tree: Any, depth: int) -> Arrays:
    """Of a complete tree. A leaf that comes early is both of its own children."""
    levels = [np.zeros(1, np.int64)]
    children = np.column_stack([tree.children_left, tree.children_right])
    for _ in range(depth):
        below = children[nodes := levels[-1]]
        levels.append(np.where(below == _NO_CHILD, nodes[:, None], below).ravel())
    splits = np.concatenate(levels[:-1])
    return {
        "features": tree.feature[splits].clip(min=0),
        "thresholds": _rounded_down(tree.threshold[splits]),
        "leaves": tree.value[levels[-1], :, 0],
    }


def _rounded_down(thresholds: np.ndarray) -> np.ndarray:
    """To float32. The nearest could be the very input that lies just above a threshold."""
    nearest = thresholds.astype(np.float32)
    return np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)
