"""HTTP clients with the same operations as a Catalog."""

from zerobit_service.client.async_client import AsyncClient
from zerobit_service.client.client import Client

__all__ = ["AsyncClient", "Client"]
