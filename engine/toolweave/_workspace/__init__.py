"""The workspace tools: files inside one folder, and a shell if the host allows one."""
