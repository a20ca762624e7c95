"""The names of the files in a job's folder. A path is made only of these, ids and numbers."""

JOB_ID = "j[0-9a-f]{10}"
"""A pattern."""

SPEC_NAME = "spec.json"
CHANGES_NAME = "changes.json"
STATUS_NAME = "status.json"
ORIGIN_NAME = "origin.json"
UNTRUSTED_NAME = "untrusted"
"""While an imported job has this file, none of its code runs."""
RECEIPTS_NAME = ".levelfleet-download"
CODE_NAME = "code.zip"
DIFF_NAME = "code.diff"
VERSIONS_NAME = "versions.json"
POLICY_NAME = "policy.safetensors"
SOLUTION_NAME = "solution.json"
METRICS_NAME = "metrics.jsonl"
SUMMARY_NAME = "summary.json"
TRIALS_NAME = "trials.json"
BEST_SPEC_NAME = "best.yaml"
SUBMITTED_NAME = "submitted.json"
"""The spec of a job before it took a search's values."""
COMPARISON_NAME = "comparison.json"
EPISODES_NAME = "episodes.parquet"
EPISODES_CSV_NAME = "episodes.csv"
SCORES_NAMES = (SUMMARY_NAME, EPISODES_NAME, EPISODES_CSV_NAME)
EXPERIENCE_FOLDER = "checkpoints/experience"
INPUTS_FOLDER = "inputs"
LEVELS_FOLDER = "levels"
REPLAYS_FOLDER = "replays"
REWOUND_FOLDER = "rewound"
TENSORBOARD_FOLDER = "tensorboard"
VIDEOS_FOLDER = "videos"
INPUTS_INDEX = "index.json"
"""In an inputs folder: a list of the other files' names."""
KEEP_CHOICES = ("milestones", "last", "none")
"""Which checkpoints pruning keeps. The first is the default."""


def task_folder_name(level: int | None) -> str:
    """Relative to the job's folder; empty, or ending in a slash."""
    return "" if level is None else f"{LEVELS_FOLDER}/{level}/"


def experience_name(number: int) -> str:
    """Relative to the task's folder."""
    return f"{EXPERIENCE_FOLDER}/part-{number:06}.safetensors"


def inputs_folder(source: str) -> str:
    """Where a job's folder holds the files that it takes from another job, or from an upload."""
    return f"{INPUTS_FOLDER}/{source.replace(':', '-')}"
