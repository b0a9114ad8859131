"""The gateway: the HTTP API of the controller, and the queue of the requests for models that are not running."""
