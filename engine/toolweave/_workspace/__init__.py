"""The workspace tools: files inside one folder, and a shell under its own grant."""
