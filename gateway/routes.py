"""Every route."""

from gateway import console
from gateway.api import admin, chat, classify, completions, embeddings, models, rerank, status
from gateway.api.http import Route

ROUTES = [
    Route("POST", "/v1/chat/completions", chat.chat_completions, chat.ChatRequest),
    Route("POST", "/v1/completions", completions.completions, completions.CompletionRequest),
    Route("POST", "/v1/embeddings", embeddings.embeddings),
    Route("POST", "/v1/rerank", rerank.rerank),
    Route("POST", "/v2/rerank", rerank.rerank),
    Route("POST", "/classify", classify.classify),
    Route("GET", "/v1/models", models.list_models),
    Route("GET", "/v1/models/{name:path}", models.get_model),
    Route("GET", "/health", status.health, access="open"),
    Route("GET", "/ready", status.ready, access="open"),
    Route("GET", "/status", status.status),
    Route("GET", "/metrics", status.metrics),
    *admin.ROUTES,
    *console.ROUTES,
]
