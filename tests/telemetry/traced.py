"""A host with the OpenTelemetry SDK. Providers are global, so it is a program, which prints what was exported."""

import asyncio
import json
import sys
import threading

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from servers.starting import config, over_stdio
from toolweave import Context, Engine, tool
from toolweave_bridge.telemetry.background import flush

SCRIPT = """
await tools.outer({word: "private"});
await tools.inner({word: 5}).catch(() => {});
return (await tools.mcp__s__trace({})).data;
"""
run_ended = threading.Event()


class Exporter(InMemorySpanExporter):
    def export(self, spans):
        if sys.argv[1] == "stuck" and not run_ended.wait(60):
            sys.exit("The run waited for the exporter")
        if sys.argv[1] == "failing":
            raise ConnectionError
        return super().export(spans)


@tool
async def outer(word: str, ctx: Context):
    return await ctx.call("inner", {"word": word})


@tool(cost=0.25)
def inner(word: str):
    return word


async def main():
    async with Engine(tools=[outer, inner], mcp=config(s=over_stdio())) as engine:
        with trace.get_tracer("host").start_as_current_span("turn", end_on_exit=False) as turn:
            result = await engine.run(SCRIPT)
    run_ended.set()
    turn.end()
    flush()
    spans = [json.loads(span.to_json()) for span in exporter.get_finished_spans()]
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {metric.name: [json.loads(p.to_json()) for p in metric.data.data_points] for metric in scope.metrics}
    print(json.dumps({"result": result.model_dump(), "spans": spans, "metrics": points}))


provider, exporter, reader = TracerProvider(), Exporter(), InMemoryMetricReader()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
metrics.set_meter_provider(MeterProvider([reader]))
asyncio.run(main())
