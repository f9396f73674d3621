"""The worker pool, the wire protocol and the VM. Knows named requests and JSON bytes, not tools."""
