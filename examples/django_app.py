"""A Django application in which a script's writes are part of the view's transaction. It has no sign-in.

pip install django
python examples/django_app.py runserver
curl localhost:8000/runs --data-urlencode 'code=return tools.transfer({source: 1, target: 2, cents: 500})'
"""

import sys
from typing import Annotated

import django
from django.conf import settings
from django.core.management import execute_from_command_line
from django.core.wsgi import get_wsgi_application
from django.db import connection, models, transaction
from django.http import HttpRequest, JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST
from pydantic import Field

from toolweave import BlockingEngine, Limits, ToolError, tool

# IMMEDIATE has each transaction wait for the one before it, where SQLite would otherwise fail one of them.
SQLITE = {"ENGINE": "django.db.backends.sqlite3", "NAME": "bank.db", "OPTIONS": {"transaction_mode": "IMMEDIATE"}}
settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["localhost", "127.0.0.1"], DATABASES={"default": SQLITE})
django.setup()


class Account(models.Model):
    """An account, which cannot be overdrawn."""

    cents = models.PositiveIntegerField()

    class Meta:
        """A model outside an installed app must name one."""

        app_label = "bank"


@tool(read_only=True)
def accounts() -> list[Account]:
    """List the accounts, each with its id and cents."""
    return list(Account.objects.order_by("id"))


@tool
def transfer(source: int, target: int, cents: Annotated[int, Field(gt=0)]) -> None:
    """Move money from one account to another."""
    # A savepoint, so that a script that catches this call's error goes on with none of it done.
    with transaction.atomic():
        for account, change in ((target, cents), (source, -cents)):
            if not Account.objects.filter(id=account).update(cents=models.F("cents") + change):
                raise ToolError(f"There is no account {account}")


def to_json(account: Account) -> dict[str, int]:
    """Give the fields that scripts may see."""
    return {"id": account.pk, "cents": account.cents}


# One for the whole process. It opens on first use, so a server may fork its workers after importing this.
engine = BlockingEngine(tools=[accounts, transfer], encoder=to_json, mask_errors=True, limits=Limits(timeout=4))


@require_POST
@transaction.atomic
def run_script(request: HttpRequest) -> JsonResponse:
    """Run a model's script, and keep its writes only if it completes."""
    result = engine.run(request.POST.get("code", ""))
    if result.error:
        transaction.set_rollback(True)
        # Not `result.text`, which would tell the model that the finished writes stand.
        return JsonResponse({"text": f"{result.error.message}\nAll of the script's writes were undone."}, status=422)
    return JsonResponse({"text": result.text, "value": result.value})


urlpatterns = [path("runs", run_script)]
application = get_wsgi_application()

if __name__ == "__main__":
    if not connection.introspection.table_names():
        with connection.schema_editor() as editor:
            editor.create_model(Account)
        Account.objects.bulk_create([Account(cents=1000), Account(cents=0)])
    execute_from_command_line(sys.argv)
