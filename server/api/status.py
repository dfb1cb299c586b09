"""Routes about the server itself."""

import time

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from paceline import __version__
from paceline.engine.protocol import ResetPrefixCache
from paceline.server.replies import Json, JsonReply
from paceline.server.sampling import ModelRequest
from paceline.server.service import Service, Serving

router = APIRouter()
STARTED = int(time.time())


@router.get("/health")
@router.get("/ping")
@router.head("/health", include_in_schema=False)
async def health() -> Response:
    """200 while requests are taken; 503 while draining, or after the engine has failed."""
    return JsonReply({"status": "ok"})


@router.get("/version")
async def version() -> Response:
    return JsonReply({"version": __version__})


@router.get("/load")
async def load(service: Serving) -> Response:
    return JsonReply({"server_load": service.engine.load})


@router.get("/metrics", response_class=Response)
async def metrics(service: Serving) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(service: Serving) -> Response:
    service.engine.send(ResetPrefixCache())
    return JsonReply({"success": True})


@router.get("/v1/models")
async def models(service: Serving) -> Response:
    return JsonReply({"object": "list", "data": [_card(name, service) for name in service.settings.model_names]})


@router.get("/v1/models/{name:path}")
async def model(name: str, service: Serving) -> Response:
    default = service.model_name(ModelRequest(model=name))
    return JsonReply(_card(name or default, service))


def _card(name: str, service: Service) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": STARTED,
        "owned_by": "paceline",
        "root": service.settings.engine.model,
        "max_model_len": service.ready.max_model_len,
    }
