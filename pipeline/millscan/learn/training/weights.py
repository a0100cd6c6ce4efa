"""Resolution of pretrained weights, from a local file or Hugging Face."""

from pathlib import Path

from millscan.core.errors import ConfigError


def resolve_weights_path(source: str, fallback_hint: str) -> Path:
    """Return the local path of a safetensors file, downloading it if necessary.

    Args:
        source: The path of an existing file, or else a Hugging Face model name (`owner/name`).
        fallback_hint: The last clause of the download error: how to proceed without the weights.

    Raises:
        ConfigError: `source` is a missing file, or the download failed.
    """
    if Path(source).is_file():
        return Path(source)
    if source.endswith(".safetensors") or source.count("/") != 1:
        raise ConfigError(f"--weights: there is no file {source}.")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source, "model.safetensors"))
    except Exception as error:  # huggingface_hub propagates any exception from its HTTP client
        raise ConfigError(
            f"The weights {source} cannot be fetched from Hugging Face ({type(error).__name__}). "
            "Copy that model's model.safetensors to this machine and pass it with --weights, "
            f"{fallback_hint}."
        ) from error
