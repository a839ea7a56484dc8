"""The plugin in SGLang's processes. It does nothing until `mx-plugins sync --sglang` calls it."""
