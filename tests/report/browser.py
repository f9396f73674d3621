"""Chromium, which .ci/run installs."""

import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

from slow_tests import report_missing

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@asynccontextmanager
async def chromium():
    if not (path := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        report_missing("Chromium on the PATH")
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=path, args=OFFLINE) as browser,
    ):
        yield browser
