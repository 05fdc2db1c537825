"""Log the report, tables and images as MLflow artifacts. MLflow has no histograms."""

import json
import re
from typing import override

from lightning_mcdu.record import Record
from lightning_mcdu.reporting.dashboards.base import Dashboard, Pictures, build_json_table, get_rankings

_TABLES_TAG = "mlflow.loggedArtifacts"


class MLflowDashboard(Dashboard):
    """The logger's ``experiment`` is an ``MlflowClient``."""

    @override
    def write(self, key: str, record: Record, report: str, step: int) -> None:
        client, run_id = self.logger.experiment, self.logger.run_id
        directory = self._get_artifact_path(key)
        client.log_text(run_id, f"{report}\n", f"{directory}/report/step_{step:09}.txt")
        for name, index in get_rankings(record).items():
            client.log_dict(run_id, build_json_table(record, index), f"{directory}/{name}.json")
            self._register_table(f"{directory}/{name}.json")

    @override
    def write_pictures(self, key: str, pictures: Pictures, step: int) -> None:
        for name, pixels in pictures.items():
            path = f"{self._get_artifact_path(key)}/picture/{name}"
            self.logger.experiment.log_image(self.logger.run_id, pixels, key=path, step=step, synchronous=True)

    def _get_artifact_path(self, key: str) -> str:
        """Clean the logger's prefix as it does for scalars, and of any ".." that would leave the run."""
        return re.sub(r"[^\w/. -]|(?<=\.)\.", "", self.prefix + key, flags=re.ASCII)

    def _register_table(self, path: str) -> None:
        """Tag the artifact ``path`` so that MLflow shows and loads it as a table.

        ``log_table`` does that too, but it appends: it would download all earlier rows at each validation, and read
        ids such as "007" back as numbers.
        """
        if path not in self._registered:
            client, run_id = self.logger.experiment, self.logger.run_id
            tables = json.loads(client.get_run(run_id).data.tags.get(_TABLES_TAG, "[]"))
            if (table := {"path": path, "type": "table"}) not in tables:
                client.set_tag(run_id, _TABLES_TAG, json.dumps([*tables, table]))
            self._registered.add(path)
