from typing import Annotated, Any

from pydantic import Field

from levelfleet.spec.parts import PartSpec, SmallBatchSize
from levelfleet.spec.values import FieldProblem, Real, Whole, one_of


class ClusteringSpec(PartSpec):
    """Short clips should fall into evenly filled clusters, and predict their neighbours."""

    implementation = "levelfleet.algorithms.parts.clustering.part:Clustering"
    fixed = ("window", "mixing", "prototypes")
    is_always_listed = True

    window: Annotated[Whole, Field(ge=1, le=64)] = 1
    """How many steps a clip has. It lies within one episode."""
    mixing: Annotated[str, one_of("actions", "convolution")] = "actions"
    """Whether a clip's features are scaled and shifted by its actions, or convolved over time."""
    prototypes: Annotated[Whole, Field(ge=2, le=4096)] = 200
    """How many clusters there are."""
    temperature: Annotated[Real, Field(ge=0.01)] = 0.1
    """Divides the similarities between clips and prototypes."""
    iterations: Annotated[Whole, Field(ge=1, le=100)] = 3
    """Rounds of Sinkhorn's algorithm, which spreads the clips evenly over the clusters."""
    predict: Annotated[str, one_of("nothing", "nearest", "next_cluster")] = "nothing"
    """What else a clip learns to predict: the nearest clips, or clips of the nearest clusters."""
    neighbours: Annotated[Whole, Field(ge=1, le=64)] = 3
    """How many clips each one predicts."""
    clips: SmallBatchSize = 128
    """How many clips are drawn for each optimiser step."""

    @property
    def unused(self) -> dict[str, str]:
        return {"neighbours": "predict is nothing"} if self.predict == "nothing" else {}

    def check_job(self, job: Any) -> None:
        if self.window > (rollout := job.algorithm.rollout):
            raise FieldProblem("algorithm.clustering.window", f"must fit a rollout of {rollout}")
