"""LangChain's tools as ours."""
