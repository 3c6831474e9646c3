"""A Snakemake logger plugin that writes job events as JSON lines, for `fundusflow.runtime.engine`.

Snakemake finds a plugin by the name of its top-level package, and imports it on every start.
"""

import json
from dataclasses import dataclass, field
from logging import LogRecord

from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent
from snakemake_interface_logger_plugins.settings import LogHandlerSettingsBase

# The attributes that are written for each event.
EVENT_FIELDS = {
    LogEvent.RUN_INFO: ("stats",),
    LogEvent.JOB_INFO: ("jobid", "rule_name", "wildcards"),
    LogEvent.JOB_ERROR: ("jobid",),
}


@dataclass
class LogHandlerSettings(LogHandlerSettingsBase):
    """The plugin's command-line options."""

    path: str = field(default="", metadata={"help": "The file to append job events to."})


class LogHandler(LogHandlerBase):
    """Appends each job event to a file. It has its own filter, so `--quiet` drops none."""

    settings: LogHandlerSettings
    writes_to_stream = writes_to_file = needs_rulegraph = False
    has_filter = has_formatter = True

    def emit(self, record: LogRecord) -> None:
        event = vars(record).get("event")
        if event in EVENT_FIELDS:
            values = {name: vars(record).get(name) for name in EVENT_FIELDS[event]}
            with open(self.settings.path, "a", encoding="utf-8") as file:
                print(json.dumps({"event": event.value, **values}), file=file)
