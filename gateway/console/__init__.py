"""The web console."""

from gateway.api.http import Route

ROUTES: list[Route] = []
