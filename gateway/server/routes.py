"""Every route."""

from gateway import console
from gateway.access.report import UsageQuery
from gateway.api import admin, anthropic, easydel, openapi, responses, status, tokenize, usage
from gateway.api.encoders import classify, embeddings, rerank
from gateway.api.openai import chat, completions, models
from gateway.api.route import Route

ROUTES: list[Route] = [
    Route("POST", "/v1/chat/completions", chat.chat_completions, chat.ChatRequest),
    Route("POST", "/v1/completions", completions.completions, completions.CompletionRequest),
    Route("POST", "/v1/responses", responses.create, responses.ResponseRequest),
    Route("GET", "/v1/responses/{id}", responses.retrieve),
    Route("DELETE", "/v1/responses/{id}", responses.delete),
    Route("POST", "/v1/messages", anthropic.create, anthropic.MessagesRequest, error_body=anthropic.error_body),
    Route(
        "POST", "/v1/messages/count_tokens", anthropic.count, anthropic.CountRequest, error_body=anthropic.error_body
    ),
    Route("POST", "/chat", easydel.converse, easydel.HistoryRequest),
    Route("POST", "/instruct", easydel.instruct, easydel.InstructRequest),
    Route("POST", "/v1/embeddings", embeddings.embeddings, embeddings.EmbeddingRequest),
    Route("POST", "/v1/rerank", rerank.rerank, rerank.RerankRequest),
    Route("POST", "/v2/rerank", rerank.rerank, rerank.RerankRequest),
    Route("POST", "/classify", classify.classify, classify.ClassifyRequest),
    Route("POST", "/tokenize", tokenize.tokenize, tokenize.TokenizeRequest),
    Route("POST", "/detokenize", tokenize.detokenize, tokenize.DetokenizeRequest),
    Route("GET", "/tokenizer_info", tokenize.tokenizer_info),
    Route("GET", "/tokenizer_info/{name:path}", tokenize.tokenizer_info),
    Route("GET", "/v1/models", models.list_models),
    Route("GET", "/v1/models/{name:path}", models.get_model),
    Route("GET", "/v1/usage", usage.own, query=UsageQuery),
    Route("GET", "/health", status.health, access="open"),
    Route("GET", "/ready", status.ready, access="open"),
    Route("GET", "/status", status.status),
    Route("GET", "/metrics", status.metrics),
    Route("GET", "/", console.static, access="open"),
    Route("GET", "/console/{name}", console.static, access="open"),
    Route("GET", "/gradio_chat", console.gradio_chat, access="open"),
    Route("POST", "/admin/reload", admin.reload, admin.ReloadRequest, access="admin", default_body=b"{}"),
    Route("GET", "/admin/usage", usage.everyone, access="admin", query=UsageQuery),
    Route("GET", "/openapi.json", openapi.describing(lambda: ROUTES)),
]
