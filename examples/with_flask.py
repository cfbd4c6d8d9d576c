"""A Flask application whose tasks run in its context, and under a lock. It needs Flask."""

from typing import Any

import stage
from celery import Celery, Task
from flask import Flask, current_app

from celery_dlock import SingletonTask

web = Flask("with_flask")
web.config["SHOP_NAME"] = "Corner Shop"


class FlaskTask(Task):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with web.app_context():
            return self.run(*args, **kwargs)


app = Celery(web.name, task_cls=FlaskTask)
app.add_defaults(stage.settings)


@app.task(base=SingletonTask)
def export(month: str) -> str:
    with stage.using(month, "export"):
        stage.pause("export")
    return f"{month} of {current_app.config['SHOP_NAME']}"


@web.post("/exports/<month>")
def start_export(month: str) -> tuple[str, int]:
    return export.delay(month).id, 202


@web.get("/results/<task_id>")
def show_result(task_id: str) -> str:
    result = app.AsyncResult(task_id)
    return f"{result.state}: {result.result}"


def main() -> None:
    with stage.Stage("with_flask:app") as cluster:
        cluster.start_workers("A", "B")
        browser = web.test_client()
        first = browser.post("/exports/May").text
        stage.started("May")
        second = browser.post("/exports/May").text
        stage.finish(app.AsyncResult(second))
        stage.resume("export")
        stage.finish(app.AsyncResult(first))

        print("First click: ", browser.get(f"/results/{first}").text)
        print("Second click:", browser.get(f"/results/{second}").text)
        stage.refuse_overlaps()


if __name__ == "__main__":
    main()
