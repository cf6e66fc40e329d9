"""The HTTP server, authentication, body limits and the OpenAPI document."""
