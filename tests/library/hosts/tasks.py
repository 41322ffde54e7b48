"""The same work as Celery tasks, with a broker and results that are plain files."""

import os

import app
from celery import Celery

FOLDER = os.getcwd()
celery = Celery(broker="filesystem://", backend=f"file://{FOLDER}")
celery.conf.broker_transport_options = {
    "data_folder_in": f"{FOLDER}/queue",
    "data_folder_out": f"{FOLDER}/queue",
    "polling_interval": 0.05,
}
wait, publish = (celery.task(each, name=each.__name__) for each in (app.wait, app.publish))
