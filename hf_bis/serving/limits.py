"""What a server takes."""

from dataclasses import dataclass

API_KEY_VARIABLE = "HF_BIS_API_KEY"


@dataclass(frozen=True)
class Limits:
    """Past these, a request is refused at once.

    Attributes:
        body_mib: The size of a request.
        images: In one request.
        candidates: In one request.
        queue: Requests that are being received, waiting or being scored.
    """

    body_mib: int = 64
    images: int = 16
    candidates: int = 256
    queue: int = 256
