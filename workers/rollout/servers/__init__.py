"""The code that runs inside vLLM's or SGLang's process, possibly in another Python environment."""
