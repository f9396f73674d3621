"""The side of the sandbox that runs in the supervisor and its workers. Only this side loads wasmtime."""
