import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def traced(exporter, **environment):
    command, tests = [sys.executable, "-m", "telemetry.traced", exporter], Path(__file__).parent.parent
    return json.loads(subprocess.check_output(command, cwd=tests, env=os.environ | environment, timeout=50))


@pytest.fixture(scope="module")
def seen():
    return traced("working")


def lineage(seen, span_id):
    spans = {span["context"]["span_id"]: span for span in seen["spans"]}
    return [spans[span_id]["name"], *lineage(seen, spans[span_id]["parent_id"])] if span_id else []


def span_of(seen, tool, status="ok"):
    wanted = {"gen_ai.tool.name": tool, "toolweave.call.status": status}.items()
    [span] = [span for span in seen["spans"] if span["attributes"].items() >= wanted]
    return span


def test_spans_have_the_causal_parents(seen):
    inner = span_of(seen, "inner")
    names = [f"execute_tool {name}" for name in ("inner", "outer", "codemode")]
    assert lineage(seen, inner["context"]["span_id"]) == [*names, "turn"]
    assert inner["attributes"]["gen_ai.tool.call.id"] == seen["result"]["calls"][1]["id"]
    assert inner["attributes"]["gen_ai.operation.name"] == "execute_tool"
    assert span_of(seen, "inner", "invalid")["status"]["status_code"] == "ERROR"


def test_a_server_gets_the_context(seen):
    _, trace_id, span_id, _ = seen["result"]["value"].split("-")
    assert span_of(seen, "mcp__s__trace")["context"]["trace_id"] == f"0x{trace_id}"
    assert lineage(seen, f"0x{span_id}")[-3:] == ["execute_tool mcp__s__trace", "execute_tool codemode", "turn"]


def test_metrics_match_the_usage(seen):
    for name in ("fuel", "calls", "bytes_in", "bytes_out", "cost"):
        assert seen["metrics"][f"toolweave.usage.{name}"][0]["value"] == seen["result"]["usage"][name] > 0
    assert sum(point["count"] for point in seen["metrics"]["toolweave.call.duration"]) == 4


def test_arguments_are_left_out_unless_asked_for(seen):
    assert "private" not in json.dumps(seen["spans"])
    asked = traced("working", OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT="true")
    assert span_of(asked, "outer")["attributes"]["gen_ai.tool.call.arguments"] == '{"word":"private"}'


@pytest.mark.parametrize("exporter", ["stuck", "failing"])
def test_a_run_ends_whatever_the_exporter_does(exporter):
    assert traced(exporter)["result"]["status"] == "completed"
