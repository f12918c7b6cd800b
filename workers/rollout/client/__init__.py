"""The worker's side of vLLM and SGLang: it starts the engine's process, and sends it requests and weights."""
