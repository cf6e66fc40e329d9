"""The protocol between the coordinator and a worker: messages, layouts and failures."""
