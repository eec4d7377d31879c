"""The routes that need the administrator's key."""

from gateway.api.http import Route

ROUTES: list[Route] = []
