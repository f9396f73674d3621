"""Temporal's limit on a payload. Its SDK would retry for ever an activity whose result is over it."""

from contextlib import suppress

from temporalio.api.common.v1 import Payloads
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.converter import DataConverter
from temporalio.service import RPCError

# What fits in one gRPC message beside the rest of a request, however high the namespace's limit is.
_MAX_BYTES = (4 << 20) - (8 << 10)


async def limit_of(client: Client) -> int:
    """Give the most bytes that a result may have. A server that does not tell its limit enforces it with no retry."""
    # Earlier SDKs have no `limits`.
    with suppress(RPCError, AttributeError):
        request = DescribeNamespaceRequest(namespace=client.namespace)
        described = await client.workflow_service.describe_namespace(request)
        return min(described.namespace_info.limits.blob_size_limit_error or _MAX_BYTES, _MAX_BYTES)
    return _MAX_BYTES


async def size_of(result: object, converter: DataConverter) -> int | None:
    """Give the bytes that a result takes as it is sent, or None if only sending it would show that."""
    if getattr(converter, "external_storage", None):
        return None
    try:
        return Payloads(payloads=await converter.encode([result])).ByteSize()
    except Exception:
        # A codec may need the context that the SDK gives it. Any other fault will come again there.
        return None
