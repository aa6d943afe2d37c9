"""The process of one job in a sweep. It reads its config from stdin, and writes its outcome to a file."""

import importlib
import json
import sys
from pathlib import Path

from trainer.commands.cli import exit_on_user_error
from trainer.errors import first_line
from trainer.reporting.files import write_json


def main() -> None:
    job, outcome_path = json.load(sys.stdin), Path(sys.argv[1])
    with exit_on_user_error():
        try:
            summary = importlib.import_module(f"trainer.commands.{job['command']}").main(job["values"])
        except (Exception, KeyboardInterrupt) as error:
            status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            outcome = {"status": status, "error": first_line(error)}
            write_json(outcome_path, outcome)
            if not (summary_path := outcome_path.with_name("summary.json")).exists():
                write_json(summary_path, outcome)
            raise
        write_json(outcome_path, summary)


if __name__ == "__main__":
    main()
