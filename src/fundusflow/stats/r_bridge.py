"""Call R functions on data frames. Users' text is passed only as data, never as code."""

import os
import sys
from functools import cache
from pathlib import Path

import pandas as pd

# Use this environment's R and packages, whatever the user's shell configures.
os.environ["R_HOME"] = str(Path(sys.prefix, "lib", "R"))
os.environ["R_LIBS_USER"] = str(Path(sys.prefix, "lib", "R", "library"))
os.environ.update(R_LIBS="", R_PROFILE_USER=os.devnull, R_ENVIRON_USER=os.devnull)

from rpy2 import robjects
from rpy2.robjects import pandas2ri


@cache
def _source_script(script_path: Path) -> robjects.Environment:
    environment = robjects.r["new.env"]()
    robjects.r["sys.source"](str(script_path), envir=environment)
    return environment


def call_r_function(
    script_path: Path, function_name: str, *arguments: object
) -> dict[str, pd.DataFrame]:
    """Call a function of the R script at `script_path` that returns a named list of data frames."""
    converter = robjects.default_converter + pandas2ri.converter
    with converter.context():
        r_arguments = [converter.py2rpy(argument) for argument in arguments]
    result = _source_script(script_path)[function_name](*r_arguments)
    r_frames = list(zip(result.names, result, strict=True))
    with converter.context():
        return {name: converter.rpy2py(frame).reset_index(drop=True) for name, frame in r_frames}
