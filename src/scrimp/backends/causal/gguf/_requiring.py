"""The package that the export needs, and its error for what the format cannot hold."""

from typing import Any

from scrimp.errors import InputError


def gguf_package() -> Any:
    try:
        import gguf
    except ImportError:
        raise InputError(
            "A GGUF export needs the gguf package. Install scrimp's export extra: scrimp[export]"
        ) from None
    return gguf


def unsupported(feature: str) -> InputError:
    return InputError(
        f"A GGUF export cannot hold {feature}. Export with --format huggingface instead."
    )
