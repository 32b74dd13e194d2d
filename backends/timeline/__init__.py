"""Says where the time of a job's start went, for `knobs run --summary` and `--trace`."""

JOB_FOLDER = "KNOBS_JOB_FOLDER"
"""The variable that names the folder in which all processes of a job keep its timeline and its counts."""

FILE = "timeline-v1"
"""The timeline's name in that folder."""
