"""Decodes an OTLP request with the official types, which refuse any field that they lack."""

import json
import sys
from pathlib import Path

from google.protobuf import json_format
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest


def main() -> None:
    request = ExportLogsServiceRequest()
    json_format.Parse(Path(sys.argv[1]).read_bytes(), request)
    for resource in request.resource_logs:
        for scope in resource.scope_logs:
            for record in scope.log_records:
                attributes = [*resource.resource.attributes, *record.attributes]
                decoded = {
                    "time": record.time_unix_nano,
                    "severity": record.severity_number,
                    "name": record.event_name,
                    "attributes": {each.key: each.value.string_value for each in attributes},
                    "body": json.loads(record.body.string_value),
                }
                print(json.dumps(decoded))


if __name__ == "__main__":
    main()
